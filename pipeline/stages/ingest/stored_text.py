"""A column of text in the store, as two ragged arrays: each cell's length, and the bytes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.builds import Build
from pipeline.sources.tables.cells import text_buffers

IDS = "ids"  # The only text that is kept.
MAX_MEAN_BYTES = 1024
USUAL_BYTES = 20  # Of a cell, for a forecast.


@dataclass(frozen=True)
class StoredText:
    lengths: StoredArray
    text: StoredArray

    @classmethod
    def new(cls, build: Build, name: str, blocks: int, most_rows: int) -> "StoredText":
        most_bytes = min(max(most_rows, 1 << 10) * MAX_MEAN_BYTES, 1 << 30)
        lengths = ArrayLayout.ragged("int32", blocks, most_rows)
        text = ArrayLayout.ragged("uint8", blocks, most_bytes)
        new = build.new_array if name == IDS else build.new_scratch
        expected_bytes = lengths.rows * USUAL_BYTES
        return cls(new(f"{name}-lengths", lengths), new(f"{name}-text", text, expected_bytes))

    @classmethod
    def of(cls, build: Build, name: str) -> "StoredText":
        return cls(build.array(f"{name}-lengths"), build.array(f"{name}-text"))

    @property
    def arrays(self) -> list[StoredArray]:
        return [self.lengths, self.text]

    @property
    def blocks(self) -> range:
        return range(self.lengths.layout.blocks)

    def write(self, block: int, cells: pa.Array, what: str) -> dict[str, ChunkRecord]:
        offsets, text = text_buffers(cells)
        if offsets[-1] - offsets[0] > self.text.layout.block_rows:
            raise InputError(
                f"The cells in {what} have over {MAX_MEAN_BYTES:,} bytes on average, the limit "
                "for ids and labels."
            )
        used = text[offsets[0] : offsets[-1]]
        return self.lengths.write(block, np.diff(offsets)) | self.text.write(block, used)

    def read(self, block: int) -> pa.Array:
        lengths = self.lengths.read(block)
        offsets = np.zeros(len(lengths) + 1, np.int32)
        lengths.cumsum(out=offsets[1:])
        buffers = pa.py_buffer(offsets), pa.py_buffer(self.text.read(block))
        return pa.StringArray.from_buffers(len(lengths), *buffers)

    def read_rows(self, start: int, stop: int) -> Iterator[tuple[int, pa.Array]]:
        """These rows in pieces, each with its first row."""
        first = 0
        for block in self.blocks:
            rows = self.lengths.offsets(block)[-1]
            if max(start, first) < min(stop, first + rows):
                yield max(start, first), self.read(block)[max(start - first, 0) : stop - first]
            first += rows

    def cell(self, row: int) -> str:
        return str(next(self.read_rows(row, row + 1))[1][0].as_py())
