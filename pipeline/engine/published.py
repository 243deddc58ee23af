"""Whether a bundle that has been published is still whole.

Reading it all on every run would take too long. So each file's size and time are noted beside the
bundle when it is known to be intact, and only a file that has been written to since is read again.
"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from hopmill.bundle import Bundle, Manifest, NewerBundleError, file_crc32
from hopmill.errors import InputError
from hopmill.files import if_writable
from pipeline.engine.records import read_record, write_record

ABSENT = "absent"


class Checked(BaseModel):
    fingerprint: str
    sound: dict[str, str] = {}  # The size and time of each file that was intact.
    damaged: dict[str, str] = {}


def checked_path(bundle: Path) -> Path:
    return bundle.with_name(f".{bundle.name}.checked")


def bundle_problem(path: Path, fingerprint: str) -> str | None:
    """Why `path` is not the whole bundle with this fingerprint, or None. It reads no array."""
    if not path.exists():
        return "its bundle is missing"
    try:
        manifest = Bundle(path).manifest
    except NewerBundleError:
        raise
    except InputError:
        return "its bundle is damaged"
    if manifest.fingerprint != fingerprint:
        return "its bundle is from other settings or data"
    damaged = known_damaged(path, manifest)
    return f"its bundle's {min(damaged)} is damaged" if damaged else None


def known_damaged(path: Path, manifest: Manifest) -> set[str]:
    """The files that are absent, or that failed their last check and have not changed since."""
    failed = _known(path, manifest).damaged
    return {name for name, stamp in _stamps(path, manifest) if stamp in (ABSENT, failed.get(name))}


def recheck(path: Path, manifest: Manifest, every_file: bool = False) -> list[str]:
    """Compare the files that have changed with their checksums. Returns those that fail."""
    known, found = _known(path, manifest), Checked(fingerprint=manifest.fingerprint)
    for name, stamp in _stamps(path, manifest):
        record = manifest.files[name]
        is_intact = stamp.startswith(f"{record.size_bytes} ") and (
            (not every_file and known.sound.get(name) == stamp)
            or file_crc32(path / name, 0, record.size_bytes) == record.crc32
        )
        (found.sound if is_intact else found.damaged)[name] = stamp
    if found != known:
        with if_writable():
            write_record(checked_path(path), found)
    return list(found.damaged)


def note_intact(path: Path, manifest: Manifest) -> None:
    checked = Checked(fingerprint=manifest.fingerprint, sound=dict(_stamps(path, manifest)))
    write_record(checked_path(path), checked)


def _known(path: Path, manifest: Manifest) -> Checked:
    known = read_record(checked_path(path), Checked)
    return known if known and known.fingerprint == manifest.fingerprint else Checked(fingerprint="")


def _stamps(path: Path, manifest: Manifest) -> Iterator[tuple[str, str]]:
    for name in manifest.files:
        status = (path / name).stat() if (path / name).is_file() else None
        yield name, f"{status.st_size} {status.st_mtime_ns}" if status else ABSENT
