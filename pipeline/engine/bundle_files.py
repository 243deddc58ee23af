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
from pipeline.engine.cores import waiting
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
    blocks_per_unit: int = BLOCKS_PER_UNIT
    reads_by_block: Sequence[Sequence[StoredArray]] = ()  # If a block needs only some of `reads`.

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
        rows = sum(array.blocks.rows for array in arrays)
        return replace(
            arrays[0],
            shape=(rows, *arrays[0].shape[1:]),
            blocks=Blocks(len(every), rows, sizes),
            produce=lambda index: every[index][0].produce(every[index][1]),
            reads=[stored for array in arrays for stored in array.reads],
            reads_by_block=[array.reads for array, _ in every],
        )

    def work(self, path: Path) -> list[Work]:
        reads = self.reads_by_block or [self.reads] * self.blocks.count
        return [
            replace(
                unit(name, partial(self._write, path, blocks)),
                reads=[array for block in blocks for array in reads[block]],
                bundle_bytes=self.expected_bytes * len(blocks) // self.blocks.count,
            )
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
        blocks, size = range(self.blocks.count), self.blocks_per_unit
        return {f"bundle-{path.stem}-{first}": blocks[first:][:size] for first in blocks[::size]}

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
        with waiting():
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

        return [replace(unit(f"bundle-{path.name}", write), bundle_bytes=self.expected_bytes)]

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
