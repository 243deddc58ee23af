"""Which of the source's columns become features, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import Preparation
from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.sources.base import RawGraph, Table


@dataclass(frozen=True)
class TableColumns:
    table: Table
    places: NDArray[np.int64]  # Of each of its columns, among the features.


class GivenColumns:
    """All that the source has or, with --like, those that the run had, matched by name."""

    def __init__(self, graph: RawGraph, like: Preparation | None) -> None:
        offered = list(graph.feature_names or numbered_names(graph.shape.features))
        check_distinct(offered)
        self.names = offered if like is None else [column.name for column in like.columns]
        if lacking := sorted(set(self.names) - set(offered)):
            raise InputError(
                f"--like needs columns of numbers that this export lacks: "
                f"{some(list(map(show, lacking)))}. Export them under those names, or train on "
                "this export."
            )
        places = {name: place for place, name in enumerate(self.names)}
        self.left_out = [name for name in offered if name not in places]
        self.tables: list[TableColumns] = []
        first = 0
        for table in graph.features:
            names, first = offered[first : first + table.columns], first + table.columns
            if taken := [column for column, name in enumerate(names) if name in places]:
                own = table if len(taken) == table.columns else _SomeColumns(table, taken)
                self.tables.append(TableColumns(own, np.array([places[names[c]] for c in taken])))


def numbered_names(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


def check_distinct(names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InputError(f"Two features are named {name!r}. Rename one, or leave it out.")
        seen.add(name)


class _SomeColumns(Table):
    """Blocks are sized by the columns that are taken, so the whole rows are read in steps."""

    def __init__(self, table: Table, taken: list[int]) -> None:
        self._table, self._taken = table, taken
        self.name, self.columns = table.name, len(taken)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out, filled, step = np.empty((stop - start, self.columns)), 0, self._step(stop - start)
        for first in range(start, stop, step):
            values = self._table.read(first, min(first + step, stop))
            out[filled : filled + len(values)] = values[:, self._taken]
            filled += len(values)
            if len(values) < step:
                break
        return out[:filled]

    def read_bytes(self, rows: int) -> int:
        step = self._step(rows)
        return self._table.read_bytes(step) + 8 * (rows + step) * self.columns

    def stream(self, row: int) -> str | None:
        return self._table.stream(row)

    def place(self, row: int) -> str:
        return self._table.place(row)

    def _step(self, rows: int) -> int:
        """Rows that hold a quarter as many values as the block will."""
        return max(rows * self.columns // (4 * self._table.columns), 1)
