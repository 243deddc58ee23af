"""Features that stay in the raw files. The store has each chunk's checksum, and no chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hopmill.columns import Column
from pipeline.dataset import Dataset
from pipeline.engine.arrays import StoredArray, Tile, UnreadableChunksError
from pipeline.engine.shared import Workspace
from pipeline.sources.base import Access
from pipeline.stages.ingest.encoding import ENCODING_BYTES_PER_VALUE, Encoder

ENCODED_VALUES = 1 << 17  # At a time.


@dataclass(frozen=True)
class InPlaceFeatures(StoredArray):
    dataset: Dataset
    access: Access
    encoding: Sequence[dict[str, Any]]  # Each `Column`'s fields, if ingest has changed any value.

    @classmethod
    def of(
        cls,
        stored: StoredArray,
        dataset: Dataset,
        access: Access,
        encoding: Sequence[dict[str, Any]] = (),
    ) -> "InPlaceFeatures":
        same = {each.name: getattr(stored, each.name) for each in fields(stored)}
        array = cls(dataset=dataset, access=access, encoding=encoding, **same)
        return replace(array, expected_rows=0)

    @property
    def reader_bytes(self) -> int:
        encoding_bytes = ENCODING_BYTES_PER_VALUE * ENCODED_VALUES * bool(self.encoding)
        return self.access.memory_bytes + encoding_bytes

    def read_seconds(self, lanes: int) -> float:
        lanes = self.layout.lanes if self.access.reads_whole_rows else lanes
        return self.layout.rows * lanes * self.layout.row_shape[0] * self.access.value_seconds

    def tiles(
        self, block: int, lanes: range | None = None, space: Workspace | None = None
    ) -> Iterator[Tile]:
        lanes, space = lanes or range(self.layout.lanes), space or Workspace()
        (width,), (start, stop) = self.layout.row_shape, self.layout.bounds(block)
        step = self.access.piece_rows
        cuts = [start, *(range(start // step * step + step, stop, step) if step else ()), stop]
        digests = {lane: xxhash.xxh3_64() for lane in lanes}
        for group in [lanes] if step else [range(lane, lane + 1) for lane in lanes]:
            for first, end in pairwise(cuts):
                values = self._values(first, end, group, space)
                chunk = space.empty("a lane in place", (end - first, width), np.float32, 0)
                for place, lane in enumerate(group):
                    chunk[:] = values[:, place * width :][:, :width]
                    digests[lane].update(chunk.data)
                yield Tile(slice(first - start, end - start), lanes.index(group[0]) * width, values)
        for lane, digest in digests.items():
            if [digest.hexdigest()] != self._record(
                path := self._chunk_path(block, lane)
            ).checksums:
                raise UnreadableChunksError([path])

    def _values(self, start: int, stop: int, lanes: range, space: Workspace) -> NDArray[np.float32]:
        """As a copy in the store would have them."""
        table, (width,) = self.dataset.require_source().feature_array, self.layout.row_shape
        assert table is not None
        columns = slice(lanes.start * width, min(lanes.stop * width, table.columns))
        given, shape = (
            table.read_columns(start, stop, columns, space),
            (stop - start, len(lanes) * width),
        )
        if given.dtype == np.float32 and given.shape == shape and not self.encoding:
            return given
        values = space.empty("features in place", shape, np.float32, 0)
        values[:, given.shape[1] :], used = 0, values[:, : given.shape[1]]
        with np.errstate(over="ignore"):  # Then the file has changed, and the checksum says so.
            if self.encoding:
                encoder = Encoder([Column(**each) for each in self.encoding[columns]])
                for at in range(0, len(given), rows := max(ENCODED_VALUES // shape[1], 1)):
                    used[at : at + rows] = encoder.encode(given[at : at + rows])[0]
            else:
                used[:] = given
        return values

    def _write_file(self, path: Path, rows: NDArray[Any]) -> None:
        pass

    def _read_rows(self, block: int, lane: int, first: int, out: NDArray[Any]) -> bool:
        for rows, _, values in self.tiles(block, range(lane, lane + 1)):
            out[rows] = values
        return True

    def is_present(self, block: int, lane: int = 0) -> bool:
        return True
