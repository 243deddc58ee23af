"""Large reads and writes that bypass the system's file cache, on disks that are fast enough.

Most of what the pipeline writes is read once, and is far more than the cache holds. On a fast disk,
finding and clearing pages for it costs more than the transfer. On a slow one the cache wins, as it
writes in the background. So each disk is timed once, when a large file first goes to or from it.
"""

import errno
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hopmill.files import TEMPORARY_SUFFIX
from pipeline.engine.cores import waiting

HUGE_PAGE_BYTES = 1 << 21  # A buffer on such pages goes to the disk in few pieces.
# Of the memory, the offset and the length of a direct transfer. With whole pages, which are 64 KiB
# on some Arm machines, no page is written both directly and through the cache.
ALIGNMENT = max(mmap.PAGESIZE, 4096)
BUFFER_BYTES = 1 << 22
SYNCHRONOUS_BUFFER_BYTES = 1 << 20  # Each such write waits for the disk, so small ones are joined.
LEAST_BYTES, MOST_BYTES = 1 << 18, 1 << 26
FAST_BYTES_PER_S = 1e9
TIMED_WRITES = 4

among_hosts = threading.Event()  # Set in a cluster's workers.
_is_fast: dict[int, bool] = {}
_timing = threading.Lock()
_thread = threading.local()

Data = NDArray[Any] | bytes


def aligned_empty(size: int, dtype: DTypeLike, alignment: int = ALIGNMENT) -> NDArray[Any]:
    """A vector that can go to and from the disk without a copy."""
    size_bytes = size * np.dtype(dtype).itemsize
    whole = np.empty(size_bytes + alignment, np.uint8)
    return whole[-whole.ctypes.data % alignment :][:size_bytes].view(dtype)


def read_at(path: Path, offset: int, out: NDArray[Any]) -> bool:
    """Fill `out`, which is contiguous. Returns whether the file had that much."""
    wanted = _bytes_of(out)
    if _bypasses(path, len(wanted)):
        with _unless_refused(path):
            return _read_directly(path, offset, wanted)
    with path.open("rb") as file:
        file.seek(offset)
        return file.readinto(wanted.data) == len(wanted)


def _read_directly(path: Path, offset: int, wanted: NDArray[np.uint8]) -> bool:
    buffer = _buffer("reading")
    with _opened(path, os.O_RDONLY | os.O_DIRECT) as descriptor:
        while len(wanted):
            skip = offset % ALIGNMENT
            size = _aligned_bytes(wanted) if not skip else 0
            room = wanted[:size]
            if is_copied := not size:
                size = min(len(wanted), BUFFER_BYTES - skip)
                room = buffer[: -(-(skip + size) // ALIGNMENT) * ALIGNMENT]
            with waiting():
                if os.preadv(descriptor, [room.data], offset - skip) < skip + size:
                    return False
            if is_copied:
                wanted[:size] = buffer[skip : skip + size]
            wanted, offset = wanted[size:], offset + size
    return True


def write_at(
    path: Path,
    offset: int,
    size_bytes: int,
    pieces: Iterable[Data],
    has_other_writers: bool = False,
) -> None:
    """Write the pieces end to end in an existing file. They add up to `size_bytes`."""
    # Linux's NFS client widens a write to whole pages from its own cache, which can put old bytes
    # back over another host's. It never widens a synchronous write: see `nfs_can_extend_write`.
    is_synchronous = has_other_writers and among_hosts.is_set()
    descriptor = os.open(path, os.O_RDWR | os.O_DSYNC * is_synchronous)
    with os.fdopen(descriptor, "r+b", SYNCHRONOUS_BUFFER_BYTES if is_synchronous else -1) as file:
        file.seek(offset)
        if _bypasses(path, size_bytes):
            _write_directly(path, file, pieces)
        else:
            for piece in pieces:
                file.write(_bytes_of(piece).data)
        assert file.tell() == offset + size_bytes


def _write_directly(path: Path, file: BinaryIO, pieces: Iterable[Data]) -> None:
    """The ends, which fill no whole block, go through the cache."""
    buffer, filled = _buffer("writing"), 0

    def drain(data: NDArray[np.uint8]) -> None:
        position, size, written = file.tell(), len(data) - len(data) % ALIGNMENT, 0
        with _unless_refused(path), _opened(path, os.O_WRONLY | os.O_DIRECT) as direct, waiting():
            written = os.pwrite(direct, data[:size].data, position)
        file.seek(position + written)
        file.write(data[written:].data)  # After a short write, this one says why.

    for piece in pieces:
        data, head = _bytes_of(piece), -file.tell() % ALIGNMENT
        file.write(data[:head].data)
        data = data[head:]
        while not filled and (size := _aligned_bytes(data)):
            drain(data[:size])
            data = data[size:]
        while len(data):
            size = min(len(data), BUFFER_BYTES - filled)
            buffer[filled : filled + size] = data[:size]
            data, filled = data[size:], (filled + size) % BUFFER_BYTES
            if not filled:
                drain(buffer[:BUFFER_BYTES])
    drain(buffer[:filled])


def _aligned_bytes(data: NDArray[np.uint8]) -> int:
    """How much of it can be transferred where it is, with no copy."""
    size = min(len(data), MOST_BYTES)
    return 0 if data.ctypes.data % ALIGNMENT else size - size % ALIGNMENT


def _bypasses(path: Path, size_bytes: int) -> bool:
    if size_bytes < LEAST_BYTES or not hasattr(os, "O_DIRECT"):
        return False
    device = path.stat().st_dev
    with _timing:
        if device not in _is_fast:
            _is_fast[device] = _time_disk(path.parent) >= FAST_BYTES_PER_S
    return _is_fast[device]


@contextmanager
def _unless_refused(path: Path) -> Iterator[None]:
    """Where a direct transfer is refused, as for a larger alignment, the cache takes over."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _is_fast[path.stat().st_dev] = False


def _time_disk(folder: Path) -> float:
    """Bytes a second, at best. 0 where the file system has no direct transfers, or is read-only."""
    data, seconds = _buffer("reading"), []
    # Zeros would flatter a disk that compresses.
    data.view(np.uint64)[:] = np.random.PCG64(0).random_raw(BUFFER_BYTES // 8)
    try:
        with (
            tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=TEMPORARY_SUFFIX) as file,
            _opened(Path(file.name), os.O_WRONLY | os.O_DIRECT) as descriptor,
        ):
            for _ in range(TIMED_WRITES):
                started = time.perf_counter()
                os.write(descriptor, data.data)
                seconds.append(time.perf_counter() - started)
    except OSError:
        return 0
    return BUFFER_BYTES / min(seconds)


def _buffer(use: str) -> NDArray[np.uint8]:
    """This thread's. What is being written may itself be read as it goes, so there are two."""
    if not hasattr(_thread, use):
        setattr(_thread, use, aligned_empty(BUFFER_BYTES, np.uint8, HUGE_PAGE_BYTES))
    buffer: NDArray[np.uint8] = getattr(_thread, use)
    return buffer


def _bytes_of(data: Data) -> NDArray[np.uint8]:
    # NumPy copies without the GIL.
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.reshape(-1).view("u1")


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
