"""Tables that are made of arrays in memory, or of other tables."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.shared import Shared
from pipeline.sources.base import Table


class ArrayTable(Table):
    """An array that is loaded when it is first read, and then kept."""

    def __init__(self, name: str, columns: int, load: Callable[[], NDArray[Any]]) -> None:
        self.name, self.columns, self.values = name, columns, Shared(load)

    @classmethod
    def of(cls, name: str, values: NDArray[Any]) -> "ArrayTable":
        """For a small array, as it is pickled with the table."""
        return cls(name, (*values.shape, 1)[1], lambda: values)

    def read_bytes(self, rows: int) -> int:
        return 0

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.values.get()[start:stop].reshape(-1, self.columns)

    def stream(self, row: int) -> str:
        return self.name  # So that only one worker loads it.


class Stacked(Table):
    """Tables of known lengths, one below the other."""

    def __init__(self, tables: Sequence[Table], lengths: Sequence[int]) -> None:
        self.name, self.columns = tables[0].name, tables[0].columns
        self._tables, self._starts = tables, list(accumulate(lengths, initial=0))

    def read_bytes(self, rows: int) -> int:
        return 2 * max(table.read_bytes(rows) for table in self._tables)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.vstack(
            [
                table.read(max(start - first, 0), max(stop - first, 0))
                for table, first in zip(self._tables, self._starts, strict=False)
            ]
        )

    def stream(self, row: int) -> str | None:
        return self._tables[0].stream(0)

    def place(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        return self._tables[index].place(row - self._starts[index])
