"""Whether a bundle that has been published is still whole.

Reading it all on every run would take too long. So each file's size and time are noted beside the
bundle when it is known to be sound, and only a file that has been written to since is read again.
"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from hopmill.errors import InputError
from pipeline.engine.records import read_record, write_record
from trainer.bundle import Bundle, file_crc32


class Checked(BaseModel):
    fingerprint: str
    sound: dict[str, str] = {}  # Each file's size and time.
    damaged: dict[str, str] = {}


def checked_path(bundle: Path) -> Path:
    return bundle.with_name(f".{bundle.name}.checked")


def bundle_problem(path: Path, fingerprint: str) -> str | None:
    """Why `path` is not the whole bundle with this fingerprint, or None. It reads no array."""
    if not path.exists():
        return "its bundle is missing"
    try:
        bundle = Bundle(path)
    except InputError:
        return "its bundle is damaged"
    if bundle.manifest.fingerprint != fingerprint:
        return "its bundle is from other settings or data"
    damaged = _known(bundle).damaged.items() & dict(_stamps(bundle)).items()
    return f"its bundle's {min(damaged)[0]} is damaged" if damaged else None


def recheck(path: Path, every_file: bool = False) -> list[str]:
    """Compare the files that have changed with their checksums. Returns those that are damaged."""
    try:
        bundle = Bundle(path)
    except InputError:
        return []  # That needs no reading to be seen.
    known = _known(bundle)
    found = Checked(fingerprint=bundle.manifest.fingerprint)
    for name, stamp in _stamps(bundle):
        record = bundle.manifest.files[name]
        is_sound = not every_file and known.sound.get(name) == stamp
        is_sound = is_sound or file_crc32(path / name, 0, record.size_bytes) == record.crc32
        (found.sound if is_sound else found.damaged)[name] = stamp
    if found != known:
        write_record(checked_path(path), found)
    return list(found.damaged)


def note_sound(path: Path) -> None:
    bundle = Bundle(path)
    checked = Checked(fingerprint=bundle.manifest.fingerprint, sound=dict(_stamps(bundle)))
    write_record(checked_path(path), checked)


def _known(bundle: Bundle) -> Checked:
    known = read_record(checked_path(bundle.path), Checked)
    is_its = known is not None and known.fingerprint == bundle.manifest.fingerprint
    return known if known and is_its else Checked(fingerprint="")


def _stamps(bundle: Bundle) -> Iterator[tuple[str, str]]:
    for name in bundle.manifest.files:
        status = (bundle.path / name).stat()
        yield name, f"{status.st_size} {status.st_mtime_ns}"
