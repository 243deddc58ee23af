"""A source's table, cut as the array that it will fill is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Work, units
from pipeline.sources.base import RawGraph, Table

PIECE_VALUES = 1 << 17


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


def read_block(graph: RawGraph, table: Table, layout: ArrayLayout, block: int) -> NDArray[Any]:
    (start, stop), rows = layout.bounds(block), layout.rows
    # One row more than there should be shows a table that is too long.
    values = table.read(start, stop + (stop == rows))
    if start + len(values) != stop:
        problem = (
            f"{table.place(rows)} is one too many"
            if start + len(values) > stop
            else f"{table.name} ends after {start + len(values):,} rows"
        )
        noun = "edges" if table is graph.edges else "nodes"
        raise InputError(f"{problem}: {graph.counts_from} give {rows:,} {noun}.")
    return values
