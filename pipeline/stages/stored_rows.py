"""Timed rows as ingest stores them: in the order of their times, and then of their ids' hashes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.sources.clock import Clock

NODES, TIMES, LABELS, SPLIT = ROW_ARRAYS = ("row-nodes", "row-times", "row-labels", "row-split")


@dataclass(frozen=True)
class TimedRows:
    count: int
    clock: Clock
    # Only the edges before it may be fitted to. With no training row, it is the first row's time.
    training_end: float
    id_bytes: int  # Of all the ids of the rows' type.
    periods: dict[str, str]  # Of each split's rows, in words.
    edge_period: str = ""  # The same, of the edges that have times, if there are any.
    has_early_tests: bool = False  # Some valid or test rows come before the last training row.


def read_range(array: StoredArray, start: int, stop: int) -> NDArray[Any]:
    size = array.layout.block_rows
    pieces = [np.empty((0, *array.layout.row_shape), array.layout.dtype)]
    for block in range(start // size, ceil_div(stop, size)) if start < stop else ():
        pieces.append(array.read(block)[max(start - block * size, 0) : stop - block * size])
    return np.concatenate(pieces)
