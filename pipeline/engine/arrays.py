"""Zarr arrays whose chunks are written once, and never read without their checksum.

Any Zarr reader opens them. The chunk files are moved here, straight between disk and NumPy memory,
because Zarr does not flush, takes a missing chunk for zeros, and makes copies that the memory
budget could not account for.

A chunk is a Zarr shard of uncompressed pages: its rows in order, zeros up to a page boundary, and
the page index. Pages past the last row are absent, so a chunk takes only the room of the rows it
has. That lets one regular array hold blocks of unequal length, such as those of a CSR.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from hopmill.files import replacing
from pipeline.engine.direct import aligned_empty, read_at, write_at
from pipeline.engine.shared import Workspace

PAGE_BYTES = 1 << 16
ABSENT_PAGE = np.iinfo(np.uint64).max


def floor_power_of_two(value: float) -> int:
    return 1 << max(int(value), 1).bit_length() - 1


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class ArrayLayout(BaseModel, frozen=True):
    """A vector, or a matrix when it has `columns`. A chunk is a block of rows by a lane."""

    dtype: str
    rows: int
    block_rows: int  # A power of two, so that pages divide it.
    columns: int | None = None
    lane_columns: int | None = None  # Default: all the columns.

    @classmethod
    def ragged(
        cls, dtype: str, blocks: int, max_rows: int, columns: int | None = None
    ) -> "ArrayLayout":
        """Blocks of up to `max_rows` rows each. Block b starts at row b * block_rows."""
        block_rows = ceil_power_of_two(max_rows)
        return cls(dtype=dtype, rows=blocks * block_rows, block_rows=block_rows, columns=columns)

    @classmethod
    def whole(cls, dtype: str, rows: int) -> "ArrayLayout":
        """A vector in one chunk."""
        return cls(dtype=dtype, rows=rows, block_rows=ceil_power_of_two(rows))

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block_rows)

    @property
    def lanes(self) -> int:
        return ceil_div(self.columns or 1, self.lane_columns or self.columns or 1)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of one chunk."""
        return () if self.columns is None else (self.lane_columns or self.columns,)

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * (self.row_shape or (1,))[0]

    @property
    def page_rows(self) -> int:
        return min(self.block_rows, floor_power_of_two(PAGE_BYTES / self.row_bytes))

    def bounds(self, block: int) -> tuple[int, int]:
        return block * self.block_rows, min((block + 1) * self.block_rows, self.rows)

    def zarr_metadata(self, dimensions: Sequence[str]) -> str:
        """As Zarr 3's specification has it. Importing Zarr for this would double a short run."""
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": [self.page_rows, *self.row_shape],
            "codecs": [plain],
            "index_codecs": [plain],
            "index_location": "end",
        }
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.rows] if self.columns is None else [self.rows, self.columns],
            "data_type": self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.block_rows, *self.row_shape]},
            },
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        if dimensions:  # xarray needs them.
            metadata["dimension_names"] = dimensions
        return json.dumps(metadata, indent=2)


class ChunkRecord(BaseModel, frozen=True):
    """A chunk's rows, cut into segments that can each be read and checked alone."""

    offsets: list[int]
    checksums: list[str]


class Tile(NamedTuple):
    rows: slice  # Of the block.
    first_column: int  # Among the lanes that were asked for.
    values: NDArray[Any]  # Whole lanes, so the last may end in padding.


class UnreadableChunksError(Exception):
    """Chunks are freed, missing or damaged. The runner rebuilds them and tries again."""

    def __init__(self, chunks: Sequence[Path]) -> None:
        super().__init__(chunks)
        self.chunks = chunks


@dataclass(frozen=True)
class StoredArray:
    path: Path
    layout: ArrayLayout
    # The build's chunk records, by "<array>/<chunk>". It grows as units finish.
    records: Mapping[str, ChunkRecord] = field(repr=False)
    _: KW_ONLY
    expected_rows: int
    dimensions: Sequence[str]
    is_scratch: bool = False
    # Where new chunks go, if not to `path`. Those of an earlier run may be in either place.
    elsewhere: Path | None = None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def expected_bytes(self) -> int:
        return self.expected_rows * self.layout.row_bytes * self.layout.lanes

    @property
    def reader_bytes(self) -> int:
        """The memory of a read, beside the chunk itself."""
        return 0

    def block_sizes(self) -> list[int]:
        """The rows in each block as they were written or, in a forecast, as they are expected."""
        blocks = range(self.layout.blocks)
        if not self.records:
            return [ceil_div(self.expected_rows, len(blocks)) for _ in blocks]
        return [self.offsets(block)[-1] for block in blocks]

    def write(
        self, block: int, rows: NDArray[Any], lane: int = 0, offsets: Sequence[int] = ()
    ) -> dict[str, ChunkRecord]:
        """Write one chunk, and return its entry for the unit's receipt."""
        layout, path = self.layout, self._chunk_path(block, lane)
        rows = rows.astype(layout.dtype, order="C", casting="same_kind", copy=False)
        assert rows.shape[1:] == layout.row_shape
        assert len(rows) <= layout.block_rows
        if len(rows):
            self._write_file(path, rows)
        offsets = offsets or (0, len(rows))
        checksums = [_checksum(rows[start:stop]) for start, stop in pairwise(offsets)]
        return {chunk_key(path): ChunkRecord(offsets=list(offsets), checksums=checksums)}

    def write_lanes(self, block: int, rows: NDArray[Any]) -> dict[str, ChunkRecord]:
        """As `write`, for a block with all its columns."""
        (width,), chunks = self.layout.row_shape, dict[str, ChunkRecord]()
        chunk = aligned_empty(len(rows) * width, self.layout.dtype).reshape(-1, width)
        for lane in range(self.layout.lanes):
            chunks |= self.write(block, take_lane(rows, lane, chunk), lane)
        return chunks

    def offsets(self, block: int, lane: int = 0) -> list[int]:
        return self._record(self._chunk_path(block, lane)).offsets

    def read(
        self,
        block: int,
        lane: int = 0,
        *,
        segment: int | None = None,
        out: NDArray[Any] | None = None,
        space: Workspace | None = None,
    ) -> NDArray[Any]:
        """A chunk's rows, or one of its segments'. In a `space`, good until its next read."""
        path = self._chunk_path(block, lane)
        record = self._record(path)
        offsets, checksums = record.offsets, record.checksums
        if segment is not None:
            offsets, checksums = offsets[segment : segment + 2], checksums[segment : segment + 1]
        first, count = offsets[0], offsets[-1] - offsets[0]
        shape, dtype = (count, *self.layout.row_shape), self.layout.dtype
        if out is None and space is not None:
            most = self.layout.block_rows * math.prod(self.layout.row_shape)
            out = space.empty(f"chunk of {dtype}", shape, dtype, most)
        elif out is None:
            out = aligned_empty(math.prod(shape), dtype).reshape(shape)
        assert len(out) == count
        if count:
            whole = self._read_rows(block, lane, first, out)
            found = [_checksum(out[a - first : b - first]) for a, b in pairwise(offsets)]
            if not whole or found != checksums:
                raise UnreadableChunksError([path])
        return out

    def tiles(
        self, block: int, lanes: range | None = None, space: Workspace | None = None
    ) -> Iterator[Tile]:
        """A block's lanes, in whatever pieces are cheapest to read. Each is good until the next.

        A column's rows come in order. They have been checked only once the last tile is past.
        """
        width = (self.layout.row_shape or (1,))[0]
        for place, lane in enumerate(lanes or range(self.layout.lanes)):
            values = self.read(block, lane, space=space).reshape(-1, width)
            yield Tile(slice(0, len(values)), place * width, values)

    def read_joined(self, block: int) -> NDArray[Any]:
        """A block of a matrix, with all its columns."""
        layout = self.layout
        out = np.empty((len(range(*layout.bounds(block))), layout.columns or 1), layout.dtype)
        for rows, column, values in self.tiles(block):
            put_columns(values, out[rows], column)
        return out

    def is_written(self, block: int, lane: int = 0) -> bool:
        """By the receipts. It may since have been freed or lost."""
        return chunk_key(self._chunk_path(block, lane)) in self.records

    def is_present(self, block: int, lane: int = 0) -> bool:
        path = self._chunk_path(block, lane)
        record = self.records.get(chunk_key(path))
        return record is not None and (not record.offsets[-1] or self.locate(path.name).exists())

    def read_blocks(self) -> Iterator[NDArray[Any]]:
        if absent := self.absent_chunks():  # All at once, so that one repair restores them.
            raise UnreadableChunksError(absent)
        return map(self.read, range(self.layout.blocks))

    def read_union(self) -> NDArray[Any]:
        """The bitwise or of all the blocks, for bitmaps that several units have each marked."""
        union = next(blocks := self.read_blocks())
        for block in blocks:
            union |= block
        return union

    def absent_chunks(self) -> list[Path]:
        chunks = product(range(self.layout.blocks), range(self.layout.lanes))
        return [self._chunk_path(*chunk) for chunk in chunks if not self.is_present(*chunk)]

    def has_lost_chunks(self) -> bool:
        chunks = product(range(self.layout.blocks), range(self.layout.lanes))
        return any(self.is_written(*chunk) and not self.is_present(*chunk) for chunk in chunks)

    def chunk_files(self) -> list[Path]:
        folders = filter(None, (self.path, self.elsewhere))
        return [file for folder in folders for file in folder.glob("[0-9]*")]

    def locate(self, chunk: str) -> Path:
        is_elsewhere = self.elsewhere is not None and (self.elsewhere / chunk).exists()
        return self.elsewhere / chunk if self.elsewhere and is_elsewhere else self.path / chunk

    def is_intact(self, chunk: str) -> bool:
        """Whether every byte of the chunk's file is as it was written."""
        record, file = self._record(self.path / chunk), self.locate(chunk)
        if not (rows := record.offsets[-1]):
            return True
        try:
            self.read(*map(int, chunk.split(".")))
        except UnreadableChunksError:
            return False
        with file.open("rb") as stream:
            stream.seek(rows * self.layout.row_bytes)
            return stream.read(len(tail := self._tail(rows)) + 1) == tail

    def checksums(self) -> list[list[str]]:
        return [
            self._record(self._chunk_path(block, lane)).checksums
            for block in range(self.layout.blocks)
            for lane in range(self.layout.lanes)
        ]

    def _write_file(self, path: Path, rows: NDArray[Any]) -> None:
        # The receipt waits for the flush, and the unit's thread does not.
        with replacing((self.elsewhere or self.path) / path.name, durable=False) as file:
            tail = self._tail(len(rows))
            write_at(Path(file.name), 0, rows.nbytes + len(tail), [rows, tail])

    def _tail(self, rows: int) -> bytes:
        """The zeros that fill the last page, and the index of the pages."""
        layout = self.layout
        page_bytes = layout.page_rows * layout.row_bytes
        pages = ceil_div(rows, layout.page_rows)
        index = np.full((layout.block_rows // layout.page_rows, 2), ABSENT_PAGE, "<u8")
        index[:pages, 0], index[:pages, 1] = np.arange(pages) * page_bytes, page_bytes
        return bytes(pages * page_bytes - rows * layout.row_bytes) + index.tobytes()

    def _read_rows(self, block: int, lane: int, first: int, out: NDArray[Any]) -> bool:
        """Whether they were all there."""
        try:
            file = self.locate(self._chunk_path(block, lane).name)
            return read_at(file, first * self.layout.row_bytes, out)
        except FileNotFoundError:
            return False

    def _chunk_path(self, block: int, lane: int) -> Path:
        return self.path / (f"{block}" if self.layout.columns is None else f"{block}.{lane}")

    def _record(self, path: Path) -> ChunkRecord:
        if (record := self.records.get(chunk_key(path))) is None:
            raise UnreadableChunksError([path])
        return record


def chunk_key(chunk: Path) -> str:
    return f"{chunk.parent.name}/{chunk.name}"


def _checksum(rows: NDArray[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(rows.data)


def join_lanes(lanes: Iterable[NDArray[Any]], out: NDArray[Any]) -> NDArray[Any]:
    """Put the same rows of each lane side by side in `out`, without the last lane's padding."""
    for index, lane in enumerate(lanes):
        put_columns(lane, out, index * lane.shape[1])
    return out


def take_lane(rows: NDArray[Any], lane: int, out: NDArray[Any]) -> NDArray[Any]:
    """Padded with zeros, if it is the last."""
    columns = rows[:, lane * out.shape[1] :][:, : out.shape[1]]
    out[:, : columns.shape[1]], out[:, columns.shape[1] :] = columns, 0
    return out


def put_columns(values: NDArray[Any], out: NDArray[Any], first_column: int) -> None:
    """As many of them as `out` has room for."""
    columns = out[:, first_column:][:, : values.shape[1]]
    columns[:] = values[:, : columns.shape[1]]
