"""Features that stay in the raw files. The store has each chunk's checksum, and no chunk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hopmill.columns import Column
from pipeline.dataset import Dataset
from pipeline.engine.arrays import (
    ChunkRecord,
    StoredArray,
    Tile,
    UnreadableChunksError,
    chunk_key,
    take_lane,
)
from pipeline.engine.shared import Shared, Workspace
from pipeline.sources.base import PIECE_VALUES, Access
from pipeline.stages.ingest.encoding import ENCODING_BYTES_PER_VALUE, Encoder

ENCODED_VALUES = 1 << 17  # At a time.
ENCODING_SECONDS = 2e-8  # For each value.
LEAST_ROWS = 1024  # Of a piece, however wide. Fewer would not pay for the calls.


@dataclass(frozen=True)
class Encoding:
    """What ingest did to the values."""

    is_in_float64: bool = False  # A very large integer is then rounded twice.
    changed: Mapping[int, dict[str, Any]] = field(default_factory=dict)  # Each `Column`, by place.
    _encoders: Shared[dict[range, tuple[list[int], Encoder]]] = field(
        default_factory=lambda: Shared(dict)
    )

    def apply(self, given: NDArray[Any], columns: range, out: NDArray[np.float32]) -> None:
        is_long = self.is_in_float64 and given.dtype.kind in "iu" and given.itemsize == 8
        out[:] = given.astype(np.float64) if is_long else given
        if columns not in (known := self._encoders.get()):
            if not (places := [at for at, column in enumerate(columns) if column in self.changed]):
                return
            known[columns] = places, Encoder([Column(**self.changed[columns[at]]) for at in places])
        places, encoder = known[columns]
        for first in range(0, len(given), step := max(ENCODED_VALUES // len(places), 1)):
            rows = slice(first, first + step)
            out[rows, places] = encoder.encode(given[rows, places])[0]


@dataclass(frozen=True)
class InPlaceFeatures(StoredArray):
    dataset: Dataset
    access: Access
    encoding: Encoding

    @classmethod
    def of(
        cls,
        stored: StoredArray,
        dataset: Dataset,
        access: Access,
        encoding: Encoding | None = None,
    ) -> "InPlaceFeatures":
        same = {each.name: getattr(stored, each.name) for each in fields(stored)}
        array = cls(dataset=dataset, access=access, encoding=encoding or Encoding(), **same)
        return replace(array, expected_rows=0)

    @property
    def reader_bytes(self) -> int:
        encoding_bytes = ENCODING_BYTES_PER_VALUE * ENCODED_VALUES * bool(self.encoding.changed)
        return self.access.memory_bytes + encoding_bytes

    def read_seconds(self, lanes: int) -> float:
        layout = self.layout
        columns = (layout.lanes if self.access.reads_whole_rows else lanes) * layout.row_shape[0]
        encoded = len(self.encoding.changed) * lanes / layout.lanes
        return layout.rows * (columns * self.access.value_seconds + encoded * ENCODING_SECONDS)

    def tiles(
        self, block: int, lanes: range | None = None, space: Workspace | None = None
    ) -> Iterator[Tile]:
        lanes, space = lanes or range(self.layout.lanes), space or Workspace()
        (width,), (start, stop) = self.layout.row_shape, self.layout.bounds(block)
        step = self.access.piece_rows
        cuts = [start, *(range(start // step * step + step, stop, step) if step else ()), stop]
        digests = [xxhash.xxh3_64() for _ in lanes]
        # All the lanes of a few rows at a time, or else one lane of them all.
        for places in [slice(0, None)] if step else [slice(at, at + 1) for at in range(len(lanes))]:
            for first, end in pairwise(cuts):
                values = self._values(first, end, lanes[places], space)
                _digest_lanes(values, width, digests[places], space)
                yield Tile(slice(first - start, end - start), places.start * width, values)
        for lane, digest in zip(lanes, digests, strict=True):
            if [digest.hexdigest()] != self._record(
                path := self._chunk_path(block, lane)
            ).checksums:
                raise UnreadableChunksError([path])

    def write_lanes(self, block: int, rows: NDArray[Any]) -> dict[str, ChunkRecord]:
        """Only their checksums, a piece at a time, so that it stays in cache."""
        digests, space = [xxhash.xxh3_64() for _ in range(self.layout.lanes)], Workspace()
        for first in range(0, len(rows), step := max(PIECE_VALUES // rows.shape[1], LEAST_ROWS)):
            _digest_lanes(rows[first : first + step], self.layout.row_shape[0], digests, space)
        return {
            chunk_key(self._chunk_path(block, lane)): ChunkRecord(
                offsets=[0, len(rows)], checksums=[digest.hexdigest()]
            )
            for lane, digest in enumerate(digests)
        }

    def _values(self, start: int, stop: int, lanes: range, space: Workspace) -> NDArray[np.float32]:
        """As a copy in the store would have them."""
        table, (width,) = self.dataset.require_source().feature_array, self.layout.row_shape
        assert table is not None
        columns = slice(lanes.start * width, min(lanes.stop * width, table.columns))
        given, shape = (
            table.read_columns(start, stop, columns, space),
            (stop - start, len(lanes) * width),
        )
        if given.dtype == np.float32 and given.shape == shape and not self.encoding.changed:
            return given
        values = space.empty("features in place", shape, np.float32, 0)
        values[:, given.shape[1] :], used = 0, values[:, : given.shape[1]]
        with np.errstate(over="ignore"):  # Then the file has changed, and the checksum says so.
            self.encoding.apply(given, range(table.columns)[columns], used)
        return values

    def _read_rows(self, block: int, lane: int, first: int, out: NDArray[Any]) -> bool:
        for rows, _, values in self.tiles(block, range(lane, lane + 1)):
            out[rows] = values
        return True

    def absent_chunks(self) -> list[Path]:
        """Even a forecast asks, so work that would need raw files that have gone never starts."""
        if self.dataset.download_name is None:
            self.dataset.require_source()
        return []


def _digest_lanes(
    values: NDArray[Any], width: int, digests: Sequence[xxhash.xxh3_64], space: Workspace
) -> None:
    chunk = space.empty("a lane in place", (len(values), width), np.float32, 0)
    for lane, digest in enumerate(digests):
        digest.update(take_lane(values, lane, chunk).data)
