"""`Bytes`, through which every raw file is read: a local file, or a zip's member at any depth.

Python's `zipfile`, which fsspec also uses, only lists the members here. Its readers inflate from
the start again after every backward seek, and cannot be copied. Ingest needs copies: to read rows
of an array that is stored by columns, it keeps one position in the stream for each column.
"""

import io
import os
import struct
import threading
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from zlib_ng import zlib_ng

from hopmill.errors import InputError
from pipeline.engine.shared import Shared

LEAST_INPUT_BYTES = 1 << 15
OUTPUT_BYTES = 1 << 20
CURSOR_BYTES = 3 * LEAST_INPUT_BYTES  # A decompressor's window, its tables, and its unused input.
MAX_CHECKPOINTS = 128
# Twice, since a member may be in an archive that is itself inside one.
INFLATING_BYTES = 2 * (MAX_CHECKPOINTS * CURSOR_BYTES + 3 * OUTPUT_BYTES)
LOCAL_HEADER = struct.Struct("<4s22xHH")
InflateError = cast(type[Exception], zlib_ng.error)  # Its type stub wrongly declares an instance.


class DamagedFileError(InputError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}. Download or copy it again, then repeat the command.")


class ChangedFileError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed while it was being read. Repeat the command.")


class Bytes(ABC):
    name: str  # For messages.
    size: int
    sequential = False  # True if it is compressed, so that a jump costs all the bytes before it.
    origin: Path | str  # What shows a change: a local file to hash, or a remote file's version.

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, which must not reach past the end."""

    def read(self, offset: int, size: int) -> bytearray:
        buffer = bytearray(max(min(size, self.size - offset), 0))
        self.read_into(offset, memoryview(buffer))
        return buffer

    def open(self, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), buffer_bytes)

    def exactly(self) -> "Bytes":
        """The same bytes, for scattered reads: nothing is fetched ahead of them."""
        return self

    def check(self) -> None:  # noqa: B027
        """Verify the checksum that its archive states, unless reading it to the end does that."""


def signature(status: os.stat_result) -> str:
    """Changes with any write to the file: a program cannot set back the ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class FileBytes(Bytes):
    """A local file. Reading fails once it has changed, so what is ingested is what was hashed."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.origin, self.name, self.size = path, str(path), status.st_size
        self._path, self._signature = path.absolute(), signature(status)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._path.open("rb") as file:
            file.seek(offset)
            is_whole = file.readinto(buffer) == len(buffer)
            if not is_whole or signature(os.fstat(file.fileno())) != self._signature:
                raise ChangedFileError(self.name)


class _Member(Bytes):
    def __init__(self, archive: Bytes, info: zipfile.ZipInfo) -> None:
        self.name, self.size = f"{archive.name}/{info.filename}", info.file_size
        self._archive, self._info, self.origin = archive, info, archive.origin
        self.sequential = archive.sequential or info.compress_type != zipfile.ZIP_STORED

    @cached_property
    def _start(self) -> int:
        """Where its data begins in the archive."""
        info = self._info
        is_encrypted = info.flag_bits & 1
        if is_encrypted or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{self.name} is encrypted, or packed by a method other than deflate. "
                "Unpack the archive, and use the folder."
            )
        header = self._archive.read(max(info.header_offset, 0), LOCAL_HEADER.size)
        if len(header) == LOCAL_HEADER.size:
            magic, name_size, extra_size = LOCAL_HEADER.unpack(header)
            start: int = info.header_offset + LOCAL_HEADER.size + name_size + extra_size
            if magic == b"PK\3\4" and start + info.compress_size <= self._archive.size:
                return start
        raise DamagedFileError(self.name, "is not where its archive's index says")

    def _compare(self, crc32: int) -> None:
        if crc32 != self._info.CRC:
            raise DamagedFileError(self.name, "is damaged: its checksum is wrong")


class _Stored(_Member):
    """A member that is not compressed."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._archive.read_into(self._start + offset, buffer)

    def check(self) -> None:
        crc32, buffer = 0, memoryview(bytearray(OUTPUT_BYTES))
        for offset in range(0, self.size, OUTPUT_BYTES):
            piece = buffer[: self.size - offset]
            self.read_into(offset, piece)
            crc32 = zlib_ng.crc32(piece, crc32)
        self._compare(crc32)


@dataclass
class _Cursor:
    inflater: Any = field(default_factory=lambda: zlib_ng.decompressobj(-zlib_ng.MAX_WBITS))
    consumed: int = 0  # In the compressed bytes.
    position: int = 0  # In the inflated bytes.
    crc32: int = 0  # Of everything before `position`, so whichever cursor ends can check it all.

    def fork(self) -> "_Cursor":
        return replace(self, inflater=self.inflater.copy())


class _Cursors:
    """The places from which one member can be inflated further."""

    def __init__(self, size: int) -> None:
        self._kept: dict[int, _Cursor] = {}  # Where each read ended, for the read that follows it.
        # Evenly spaced cursors. They make it cheap to seek back, as listing an inner zip does.
        self._checkpoints = [_Cursor()]
        self._checkpoint_bytes = max(size // MAX_CHECKPOINTS, 16 * OUTPUT_BYTES)
        self._lock = threading.Lock()

    def take(self, offset: int) -> _Cursor:
        """The cursor at this offset, or else a copy of the nearest one before it."""
        with self._lock:
            if offset in self._kept:
                return self._kept.pop(offset)
            known = (*self._kept.values(), *self._checkpoints)
            behind = (cursor for cursor in known if cursor.position <= offset)
            return max(behind, key=lambda cursor: cursor.position).fork()

    def keep(self, cursor: _Cursor) -> None:
        with self._lock:
            self._kept[cursor.position] = cursor

    def checkpoint_if_due(self, cursor: _Cursor) -> None:
        with self._lock:
            is_due = cursor.position >= self._checkpoints[-1].position + self._checkpoint_bytes
            if is_due and len(cursor.inflater.unconsumed_tail) <= LEAST_INPUT_BYTES:
                self._checkpoints.append(cursor.fork())


class _Deflated(_Member):
    """A compressed member."""

    def __init__(self, archive: Bytes, info: zipfile.ZipInfo) -> None:
        super().__init__(archive, info)
        self._cursors = Shared(_Cursors, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        cursors = self._cursors.get()
        cursor = cursors.take(offset)
        while cursor.position < offset:
            self._inflate(cursor, offset - cursor.position)
            cursors.checkpoint_if_due(cursor)
        while (filled := cursor.position - offset) < len(buffer):
            data = self._inflate(cursor, len(buffer) - filled)
            buffer[filled : filled + len(data)] = data
            cursors.checkpoint_if_due(cursor)
        if cursor.position == self.size:
            self._compare(cursor.crc32)
        else:
            cursors.keep(cursor)

    def _inflate(self, cursor: _Cursor, most: int) -> bytes:
        packed = cursor.inflater.unconsumed_tail
        if not packed:
            # A little less than should be needed, as a cursor has to keep what is left over.
            size = min(most, OUTPUT_BYTES) * 7 // 8 * self._info.compress_size // self.size
            size = min(max(size, LEAST_INPUT_BYTES), self._info.compress_size - cursor.consumed)
            packed = self._archive.read(self._start + cursor.consumed, size)
            cursor.consumed += size
        try:
            data: bytes = cursor.inflater.decompress(packed, min(most, OUTPUT_BYTES))
        except InflateError as error:
            problem = f"is damaged after byte {cursor.position:,}"
            raise DamagedFileError(self.name, problem) from error
        if not data and (not packed or cursor.inflater.eof):
            problem = f"is cut off at byte {cursor.position:,} of {self.size:,}"
            raise DamagedFileError(self.name, problem)
        cursor.position += len(data)
        cursor.crc32 = zlib_ng.crc32(data, cursor.crc32)
        return data


def zip_members(archive: Bytes) -> dict[str, Bytes]:
    try:
        with zipfile.ZipFile(archive.open()) as listing:
            infos = [info for info in listing.infolist() if not info.is_dir()]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise DamagedFileError(
            archive.name,
            f"is cut off or is no zip file: its {archive.size:,} bytes do not end in an index",
        ) from error
    return {i.filename: (_Deflated if i.compress_type else _Stored)(archive, i) for i in infos}


class _Reader(io.RawIOBase):
    """Bytes as a Python file, for the libraries that take one."""

    def __init__(self, source: Bytes) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._source.size - self._position, 0)]
        self._source.read_into(self._position, view)
        self._position += len(view)
        return len(view)
