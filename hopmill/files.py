"""Writes that leave a file whole or untouched, whenever the process or the machine dies."""

import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from hopmill.errors import InputError
from hopmill.sizes import format_bytes

TEMPORARY_SUFFIX = ".tmp"
FULL_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT}
UNWRITABLE_ERRORS = {*FULL_DISK_ERRORS, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on disk.

    Unless `durable`, the caller flushes it and its folder later, with `flush_path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A unique name lets two writers of one path run at the same time.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                flush(file)
        rename(temporary, path) if durable else temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename is None:  # A failed write does not name its file.
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def if_writable() -> Iterator[None]:
    """For optional writes: skip the rest of the block if the disk is full or read-only."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNWRITABLE_ERRORS:
            raise


def free_bytes(path: Path) -> int:
    """The free space on the disk of this path, which need not exist yet."""
    return shutil.disk_usage(_nearest(path)).free


def is_same_disk(first: Path, second: Path) -> bool:
    return _nearest(first).stat().st_dev == _nearest(second).stat().st_dev


def is_in_memory(path: Path) -> bool:
    """Whether files there take memory and not disk, as those in /tmp do on many machines."""
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    place = path.resolve()
    nearest = next((each for each in (place, *place.parents) if each in mounts), None)
    return nearest is not None and mounts[nearest] in ("tmpfs", "ramfs")


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def check_free_disk(path: Path, needed_bytes: int, work: str) -> None:
    if needed_bytes > (free := free_bytes(path)):
        raise InputError(
            f"{work} needs {format_bytes(needed_bytes)} of disk, and {path} has "
            f"{format_bytes(free)} free. Make room, or use another disk."
        )


def flush(file: BinaryIO) -> None:
    file.flush()
    _flush_descriptor(file.fileno())


def rename(source: Path, destination: Path) -> None:
    """Rename, and flush the folder so that the new name survives a power cut."""
    source.replace(destination)
    flush_path(destination.parent)


def flush_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _flush_descriptor(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's own cache, which a power cut empties.
    if full_flush := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_flush)
            return
        except OSError as error:  # Network file systems, among others, have only fsync.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def allocated_bytes(folder: Path) -> int:
    """What the files under it take on disk. Another process may be deleting them."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += 512 * Path(parent, name).lstat().st_blocks
    return total
