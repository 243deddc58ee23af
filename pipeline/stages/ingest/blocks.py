"""Reads a source's table in blocks, checks its numbers, and converts them to the store's types.

Each check takes some rows of a table and the number of the first, so that an error has its place.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Work, units
from pipeline.sources.base import RawGraph, Table

PIECE_VALUES = 1 << 17
MAX_CLASSES = 100_000
DROP_ADVICE = "Fix the row or, to leave such rows out, add --set ingest.unknown_endpoints=drop."


class ConvertedTable(Table):
    """Another table's rows, converted. They are read in steps, as they may be far wider."""

    def __init__(self, table: Table, columns: int, dtype: str) -> None:
        self.table, self.name, self.columns, self._dtype = table, table.name, columns, dtype

    @abstractmethod
    def convert(self, values: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def step(self, rows: int) -> int:
        """How many of so many rows to read at a time."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        out, filled = np.empty((stop - start, self.columns), self._dtype), 0
        for first in range(start, stop, step := self.step(stop - start)):
            values = self.table.read(first, min(first + step, stop))
            out[filled : filled + len(values)] = self.convert(values)
            filled += len(values)
            if len(values) < step:
                break
        return out[:filled]

    def stream(self, row: int) -> str | None:
        return self.table.stream(row)

    def place(self, row: int) -> str:
        return self.table.place(row)


def block_units(
    name: str,
    stream_of: Callable[[int], str | None] | None,
    layout: ArrayLayout,
    compute: Callable[[int], Receipt],
) -> list[Work]:
    """A table of no rows gets a unit too, which checks that it has none."""
    work = units(name, range(max(layout.blocks, 1)), compute)
    streams = (stream_of and stream_of(layout.bounds(block)[0]) for block in range(len(work)))
    return [replace(w, stream=s and f"{name} {s}") for w, s in zip(work, streams, strict=True)]


def in_pieces(
    values: NDArray[Any], first_row: int, least_rows: int = 1
) -> Iterator[tuple[int, NDArray[Any]]]:
    """So small that the copies which checking them makes stay in cache, and out of the budget."""
    rows = max(PIECE_VALUES // values.shape[1], least_rows)
    return ((first_row + at, values[at : at + rows]) for at in range(0, len(values), rows))


def read_rows(
    graph: RawGraph, table: Table, start: int, stop: int, rows: int, noun: str = "nodes"
) -> NDArray[Any]:
    """Of a table that should have `rows` in all."""
    # One row more than there should be shows a table that is too long.
    values = table.read(start, stop + (stop == rows))
    if start + len(values) != stop:
        problem = (
            f"{table.place(rows)} is one too many"
            if start + len(values) > stop
            else f"{table.name} ends after {start + len(values):,} rows"
        )
        raise InputError(f"{problem}: {graph.counts_from} give {rows:,} {noun}.")
    return values


def _first(mask: NDArray[np.bool_]) -> tuple[int, int]:
    row, column = divmod(int(mask.argmax()), mask.shape[1])
    return row, column


def _show(value: Any) -> str:
    return "NaN or empty" if np.isnan(value) else f"{value:.15g}"


def _fractional(values: NDArray[Any]) -> NDArray[np.bool_] | bool:
    """True for NaN too."""
    return values.dtype.kind == "f" and np.floor(values) != values


def is_many(wrong_rows: int, rows: int) -> bool:
    """Whether so many unknown ids are more than strays, and so should not be dropped."""
    return wrong_rows > max(3, 0.02 * rows) or wrong_rows >= max(rows / 3, 2)


def known_nodes(
    table: Table, start: int, rows: NDArray[Any], nodes: int, drop: bool = False, advice: str = ""
) -> NDArray[Any]:
    """The rows whose first two values are nodes. Any other is an error, or may be dropped."""
    values = rows[:, :2]
    if np.any(fractional := _fractional(values)):
        row, column = _first(np.asarray(fractional))
        raise InputError(
            f"{table.place(start + row)}: the node is {_show(values[row, column])}, and must be "
            "a whole number."
        )
    if not values.size or (int(values.min() >= 0) and values.max().item() < nodes):
        return rows
    unknown = (values < 0) | (values >= np.int64(nodes))
    if drop:
        kept: NDArray[Any] = rows[~unknown.any(axis=1)]
        return kept
    row, column = _first(unknown)
    if values.min() >= 1 and values.max() == nodes:
        advice = " The nodes seem to count from 1, and this layout counts from 0: subtract 1."
    elif is_many(int(unknown.any(axis=1).sum()), len(values)):
        advice = " Many are. Check that the files are of one graph, and number one kind of node."
    raise InputError(
        f"{table.place(start + row)}: node {_show(values[row, column])} is outside 0..{nodes - 1}, "
        f"as the graph has {nodes:,} nodes.{advice}"
    )


def finite_features(
    table: Table, start: int, values: NDArray[Any], names: Sequence[str] | None
) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        features = values.astype(np.float32, copy=False)
    # Both are NaN if any value is, and neither needs a temporary array.
    if not (np.isfinite(features.min()) and np.isfinite(features.max())):
        row, column = _first(~np.isfinite(features))
        feature = f"node {start + row}'s feature in column {column} (counting from 0)"
        advice = "Features must be finite numbers that fit float32."
        if np.isnan(values[row, column]):
            advice = (
                "To fill missing values, add --set ingest.missing_features=flag, mean or a number."
            )
            if names:
                advice += " To leave the column out, list it under `ignore` in dataset.yaml."
        raise InputError(
            f"{table.place(start + row)}: {f'the feature {names[column]!r}' if names else feature} "
            f"is {_show(values[row, column])}. {advice}"
        )
    return features


def class_labels(table: Table, start: int, values: NDArray[Any]) -> NDArray[np.int32]:
    labels = np.where(np.isnan(values), np.int64(NO_LABEL), values)
    wrong = (labels < NO_LABEL) | (labels >= MAX_CLASSES) | _fractional(labels)
    if wrong.any():
        row, _ = _first(wrong)
        raise InputError(
            f"{table.place(start + row)}: the label is {_show(values[row, 0])}. A class is a whole "
            f"number from 0 to {MAX_CLASSES - 1:,}, and no label is written nan or -1."
        )
    return labels[:, 0].astype(np.int32)


def number_labels(table: Table, start: int, values: NDArray[Any]) -> NDArray[np.float64]:
    if (is_infinite := np.isinf(values)).any():
        row, _ = _first(is_infinite)
        raise InputError(
            f"{table.place(start + row)}: the label is {_show(values[row, 0])}. It must be a "
            "finite number, or empty."
        )
    return values[:, 0].astype(np.float64)


def multiple_labels(table: Table, start: int, values: NDArray[Any]) -> NDArray[np.int8]:
    unlabelled = (np.isnan(values) | (values == NO_LABEL)).all(axis=1, keepdims=True)
    wrong = (values != 0) & (values != 1) & ~unlabelled
    if wrong.any():
        row, column = _first(wrong)
        raise InputError(
            f"{table.place(start + row)}: the label in column {column} (counting from 0) is "
            f"{_show(values[row, column])}. With several columns each is 0 or 1, or all are nan."
        )
    return np.where(unlabelled, np.int8(NO_LABEL), values == 1)
