"""How later stages read the edges of a graph with timed rows, which are in the order of time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray
from pipeline.engine.shared import Workspace
from pipeline.engine.stage import Result
from pipeline.kernels.timed import Events
from pipeline.sources.clock import TIMELESS

TIMES, PAIRS, RELATIONS, WEIGHTS = "times", "pairs", "relations", "weights"
FIXED_BYTES_PER_EDGE = 8 + 16 + 1 + 4  # At most, without its values.


def values_name(column: int) -> str:
    """The array that has this column of each edge's own relation."""
    return f"values{column}"


class StoredTimeline(Result, frozen=True):
    """The timeless edges come first. Edges of equal time may be in several blocks."""

    edges: int
    timeless_edges: int
    sizes: list[int]  # Of the blocks.
    last_times: list[float]

    @property
    def arrays(self) -> list[StoredArray]:
        return [self.build.array(name) for name in self.build.record.results]

    def block_bytes(self, values: int) -> int:
        return max(self.sizes) * (FIXED_BYTES_PER_EDGE + 8 * values)

    def read(
        self, block: int, values: Sequence[int] = (), space: Workspace | None = None
    ) -> Events:
        """With these columns of values. In a `space`, good until its next read."""
        size, room = self.sizes[block], space or Workspace()
        most = max(self.sizes) if space else size

        def field(name: str) -> NDArray[Any]:
            array = self.build.array(name)
            shape = (size, *array.layout.row_shape)
            out = room.empty(name, shape, array.layout.dtype, most * (*shape, 1)[1])
            return array.read(block, out=out)

        table = room.empty("values", (len(values), size), np.float64, most * len(values))
        for out, column in zip(table, values, strict=True):
            self.build.array(values_name(column)).read(block, out=out)
        weights = field(WEIGHTS) if WEIGHTS in self.build.record.arrays else np.empty(0, np.float32)
        return Events(field(TIMES), field(PAIRS), field(RELATIONS), weights, table)

    def time_of(self, edge: int) -> float:
        ends = np.cumsum(self.sizes)
        block = int(ends.searchsorted(edge, side="right"))
        return float(self.build.array(TIMES).read(block)[edge - ends[block]])

    def before(self, end: float, values: Sequence[int] = ()) -> Iterator[tuple[Events, slice]]:
        """Each block that has edges before this time, with the place of those that have times."""
        space = Workspace()
        for block, last_time in enumerate(self.last_times):
            events = self.read(block, values, space)
            yield events, slice(count_timeless(events), int(events.times.searchsorted(end)))
            if last_time >= end:
                break


def count_timeless(events: Events) -> int:
    return int(events.times.searchsorted(TIMELESS, side="right"))
