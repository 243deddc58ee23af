"""Unpacks a downloaded zip as plain files, all inside one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from hopmill.errors import HopmillError, InputError
from hopmill.files import check_free_disk, replacing
from hopmill.progress import progress
from hopmill.sizes import MEGABYTE
from pipeline.sources.archives import FileBytes, zip_members


def unpack(archive: Path, folder: Path) -> None:
    with _kept_if_bad(archive):
        members = zip_members(FileBytes(archive))
        for name in members:
            # A Windows path knows both kinds of slash, and drive letters.
            if (path := PureWindowsPath(name)).anchor or ".." in path.parts or not path.parts:
                raise InputError(f"{archive} has an entry, {name!r}, that would leave its folder.")
    size_bytes = sum(member.size for member in members.values())
    check_free_disk(folder, size_bytes, f"Unpacking {archive.name}")
    title, megabytes = f"unpacking {archive.name}", size_bytes // MEGABYTE + 1
    with _kept_if_bad(archive), progress(title, megabytes, "MB") as advance:
        for name, member in members.items():
            member.check()
            with member.open() as packed, replacing(folder / name) as file:
                while data := packed.read(MEGABYTE):
                    file.write(data)
                    advance(len(data) // MEGABYTE)


@contextmanager
def _kept_if_bad(archive: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        # The download may have taken hours, and the fault may lie in this machine's memory or disk.
        raise HopmillError(
            f"{error}\nThe download has been kept. Repeat the command to try to unpack it once "
            f"more. If that fails too, delete {archive}, and it will be downloaded anew."
        ) from error
