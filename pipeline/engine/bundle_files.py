"""The files of a bundle, as a stage plans them. bundle_writer.py acts on these."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from hopmill.bundle import FileRecord, file_crc32
from hopmill.files import flush_path, replacing
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Receipt
from pipeline.engine.direct import write_at
from pipeline.engine.phases import BundleFile, Receipts, Work, unit
from pipeline.engine.shared import Shared

BLOCKS_PER_UNIT = 8


@dataclass(frozen=True)
class Blocks:
    """How an array's rows are cut. Their sizes may take some reading, which a plan must not do."""

    count: int
    rows: int  # In all.
    sizes: Shared[Sequence[int]]

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "Blocks":
        return cls(len(sizes), sum(sizes), Shared(list, sizes))


@dataclass(frozen=True, kw_only=True)
class BundleArray(BundleFile):
    """A .npy file, whose units each write some consecutive blocks of rows."""

    blocks: Blocks
    # Gives a block's rows, in pieces that may share a buffer.
    produce: Callable[[int], Iterable[NDArray[Any]]]

    @classmethod
    def of(
        cls,
        dtype: str,
        row_shape: tuple[int, ...],
        blocks: Blocks,
        produce: Callable[[int], Iterable[NDArray[Any]]],
        reads: Sequence[StoredArray] = (),
    ) -> "BundleArray":
        shape = (blocks.rows, *row_shape)
        return cls(dtype=dtype, shape=shape, blocks=blocks, produce=produce, reads=reads)

    @classmethod
    def whole(
        cls, dtype: str, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]
    ) -> "BundleArray":
        return cls.of(dtype, shape[1:], Blocks.of(shape[:1]), lambda _: [read()])

    @classmethod
    def stacked(cls, arrays: Sequence["BundleArray"]) -> "BundleArray":
        every = [(array, block) for array in arrays for block in range(array.blocks.count)]
        sizes = Shared(lambda: [array.blocks.sizes.get()[block] for array, block in every])
        return cls.of(
            arrays[0].dtype,
            arrays[0].shape[1:],
            Blocks(len(every), sum(array.blocks.rows for array in arrays), sizes),
            lambda index: every[index][0].produce(every[index][1]),
            [stored for array in arrays for stored in array.reads],
        )

    def work(self, path: Path) -> list[Work]:
        return [
            replace(unit(name, partial(self._write, path, blocks)), reads=self.reads)
            for name, blocks in self._units(path).items()
        ]

    def is_intact(self, path: Path, receipts: Receipts) -> bool:
        offsets, units = self._offsets(), self._units(path)
        # A file that another bundle has a link to must never be written to.
        may_be_written = path.stat().st_nlink == 1 or units.keys() <= receipts.keys()
        return (
            may_be_written
            and path.stat().st_size == offsets[-1]
            and file_crc32(path, 0, offsets[0]) == zlib_ng.crc32(npy_header(self))
            and all(
                file_crc32(path, offsets[blocks.start], offsets[blocks.stop])
                == receipts[name].found["crc32"]
                for name, blocks in units.items()
                if name in receipts
            )
        )

    def create(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(npy_header(self))
            file.truncate(self._offsets()[-1])

    def record(self, path: Path, receipts: Receipts) -> FileRecord:
        crc32, offsets = zlib_ng.crc32(npy_header(self)), self._offsets()
        for name, blocks in self._units(path).items():
            size_bytes = offsets[blocks.stop] - offsets[blocks.start]
            crc32 = zlib_ng.crc32_combine(crc32, receipts[name].found["crc32"], size_bytes)
        return FileRecord(shape=self.shape, dtype=self.dtype, size_bytes=offsets[-1], crc32=crc32)

    def _units(self, path: Path) -> dict[str, range]:
        blocks = range(self.blocks.count)
        return {
            f"bundle-{path.stem}-{first}": blocks[first : first + BLOCKS_PER_UNIT]
            for first in blocks[::BLOCKS_PER_UNIT]
        }

    def _offsets(self) -> list[int]:
        """Where each block starts in the file, and where the file ends."""
        row_bytes = np.dtype(self.dtype).itemsize * math.prod(self.shape[1:])
        sizes = self.blocks.sizes.get()
        assert sum(sizes) == self.blocks.rows
        return list(accumulate((rows * row_bytes for rows in sizes), initial=len(npy_header(self))))

    def _write(self, path: Path, blocks: range) -> Receipt:
        crc32, offsets = 0, self._offsets()

        def pieces() -> Iterator[NDArray[Any]]:
            nonlocal crc32
            for block in blocks:
                for piece in self.produce(block) if offsets[block] < offsets[block + 1] else ():
                    data = np.ascontiguousarray(piece, self.dtype)
                    crc32 = zlib_ng.crc32(data.data, crc32)
                    yield data

        start, stop = offsets[blocks.start], offsets[blocks.stop]
        write_at(path, start, stop - start, pieces(), has_other_writers=True)
        flush_path(path)
        return Receipt(found={"crc32": crc32})


@dataclass(frozen=True, kw_only=True)
class BundleTable(BundleFile):
    """A file of another format, which one unit writes whole."""

    write: Callable[[BinaryIO], None] = field(repr=False)

    def work(self, path: Path) -> list[Work]:
        def write() -> Receipt:
            with replacing(path) as file:
                self.write(file)
            return Receipt(found=measure(path))

        return [unit(f"bundle-{path.name}", write)]

    def is_intact(self, path: Path, receipts: Receipts) -> bool:
        receipt = receipts.get(f"bundle-{path.name}")
        return receipt is not None and receipt.found == measure(path)

    def record(self, path: Path, receipts: Receipts) -> FileRecord:
        written = receipts[f"bundle-{path.name}"].found
        return FileRecord(shape=self.shape, dtype=self.dtype, **written)


def npy_header(file: BundleFile) -> bytes:
    buffer = io.BytesIO()
    descr = np.lib.format.dtype_to_descr(np.dtype(file.dtype))
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": descr, "fortran_order": False, "shape": file.shape}
    )
    return buffer.getvalue()


def measure(path: Path) -> dict[str, int]:
    size_bytes = path.stat().st_size
    return {"size_bytes": size_bytes, "crc32": file_crc32(path, 0, size_bytes)}
