"""Writes that leave a file whole or untouched, whenever the process or the machine dies."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hopmill.errors import HopmillError
from hopmill.sizes import format_bytes

TEMPORARY_SUFFIX = ".tmp"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A unique name lets two writers of one path run at the same time.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            flush(file)
        rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def free_bytes(path: Path) -> int:
    """On the disk that holds this path, or will."""
    path = path.absolute()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def check_free_disk(path: Path, needed_bytes: int, work: str) -> None:
    if needed_bytes > (free := free_bytes(path)):
        raise HopmillError(
            f"{work} needs {format_bytes(needed_bytes)} of disk, and {path} has "
            f"{format_bytes(free)} free. Make room, or give a --root on another disk."
        )


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def rename(source: Path, destination: Path) -> None:
    """Rename, and flush the folder so that the new name survives a power cut."""
    source.replace(destination)
    folder = os.open(destination.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
