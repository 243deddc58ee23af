"""Cells that each hold a vector, as data frames, databases and graph stores write one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.tables.cells import (
    Place,
    are_missing,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
)
from pipeline.sources.tables.records import matches

# What may surround the items: [1, 2], {1,2}, c(1, 2), array([1., 2.], dtype=float32), ["1"].
WRAPPING = r"""\b(dtype|device)=[^\s,)]+|[A-Za-z_][\w.]* ?[(\[]|[\[\](){}<>"']"""
BITS = "[01]{16,}$"  # Such as a molecule's fingerprint. It is too long to be meant as one number.
SIZE, PLACE = r"(?P<size>\d{1,9})", r"\d{1,9}"
PAIRS = rf"\{{(?P<places>(?:{PLACE}:[^,]*(?:, ?{PLACE}:[^,]*)*)?)\}}"
# Sparse vectors as Spark, PySpark and pgvector write them, each with the number of its first place.
SPARSE = {
    rf"\({SIZE}, ?\[(?P<places>(?:{PLACE}(?:, ?{PLACE})*)?)\], ?\[(?P<items>.*)\]\)$": 0,
    rf"SparseVector\({SIZE}, {PAIRS}\)$": 0,
    rf"{PAIRS}/{SIZE}$": 1,
}


class Vectors(NamedTuple):
    lengths: NDArray[np.int64]  # 0 where a cell is empty.
    items: pa.Array  # A list for each cell, of numbers or of their text.
    places: pa.Array  # For a sparse cell, the list of its items' places. Otherwise null.


def as_vectors(cells: pa.Array) -> Vectors | None:
    """None if the cells' type cannot hold vectors. Text is always split: check its items."""
    if is_text(cells.type):
        return _from_text(cells.cast(pa.string()))
    if is_spark_vector(cells.type):
        sizes, places, items = (pc.struct_field(cells, at) for at in ("size", "indices", "values"))
        return Vectors(np.maximum(_lengths(items), sizes.fill_null(0)), items, places)
    lists = _as_lists(cells) if is_list(cells.type) else None
    no_places = pa.nulls(len(cells), pa.list_(pa.int64()))
    return None if lists is None else Vectors(_lengths(lists), lists, no_places)


def fill(
    out: NDArray[np.float64],
    cells: pa.Array,
    place: Place,
    numbers: Callable[[pa.Array, Place], NDArray[np.float64]],
) -> None:
    """Write each cell's vector in its row of `out`. An empty cell gives a row of NaN."""
    out[:] = np.nan
    if cells.null_count == len(cells):
        return
    if (found := as_vectors(cells)) is None:
        raise InputError(f"{place(0)}: it holds {cells.type} here, and elsewhere vectors.")
    lengths, counts = found.lengths, _lengths(found.items)
    is_sparse = np.asarray(found.places.is_valid())
    is_wrong = (lengths != out.shape[1]) & (lengths != 0)
    if (is_wrong := is_wrong | is_sparse & (counts != _lengths(found.places))).any():
        row = int(is_wrong.argmax())
        raise InputError(
            f"{place(row)}: the list has {lengths[row]:,} values, and the first has "
            f"{out.shape[1]:,}. Mend it, or list the column under `ignore` in dataset.yaml."
        )
    rows = np.repeat(np.arange(len(out)), counts)
    columns = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    columns[is_sparse[rows]] = found.places.flatten()
    if (is_outside := (columns < 0) | (columns >= out.shape[1])).any():
        raise InputError(f"{place(rows[is_outside.argmax()])}: an index is outside the vector.")
    out[lengths > 0] = 0
    out[rows, columns] = numbers(found.items.flatten(), lambda item: place(rows[item]))


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _listed(items: pa.Array, lengths: NDArray[np.int64]) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), items)


def _as_lists(cells: pa.Array) -> pa.Array | None:
    """A list of each cell's items, however deep its lists go."""
    items = cells.flatten()
    while pa.types.is_struct(items.type) and items.type.num_fields == 1:  # As BigQuery wraps them.
        (items,) = items.flatten()
    if not is_list(items.type):
        is_plain = is_number(items.type) or is_text(items.type) or pa.types.is_null(items.type)
        return _listed(items, _lengths(cells)) if is_plain else None
    if (inner := _as_lists(items)) is None:
        return None
    ends = np.concatenate([[0], _lengths(inner).cumsum()])[_lengths(cells).cumsum()]
    return _listed(inner.flatten(), np.diff(ends, prepend=0))


def _from_text(cells: pa.Array) -> Vectors:
    sizes, places = np.zeros(len(cells), np.int64), pa.nulls(len(cells), pa.list_(pa.int64()))
    for pattern, first_place in SPARSE.items():
        if (is_sparse := matches(cells, pattern)).any():
            found = pc.extract_regex(cells, f"^{pattern}")
            groups = dict(zip(found.type.names, found.flatten(), strict=True))
            items = groups.get("items", pc.replace_substring_regex(groups["places"], r"\d+:", ""))
            written = _split(pc.replace_substring_regex(groups["places"], ":[^,]*", ""))
            from_zero = pc.subtract(written.flatten().cast(pa.int64()), first_place)
            new_places = _listed(from_zero, _lengths(written)).cast(places.type)
            cells = pc.if_else(is_sparse, items, cells)
            places = pc.if_else(is_sparse, new_places, places)
            sizes += groups["size"].cast(pa.int64()).fill_null(0)
    lists = _split(cells)
    return Vectors(np.maximum(_lengths(lists), sizes), lists, places)


def _split(cells: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(cells, WRAPPING, " ")
    if (is_bits := matches(text, BITS)).any():
        text = pc.if_else(is_bits, pc.replace_substring_regex(text, "(.)", r"\1 "), text)
    # Between semicolons or bars, a comma is a decimal mark.
    text = pc.if_else(matches(text, "[^;|]*[;|]"), text, pc.replace_substring(text, ",", " "))
    for separator in ";|\x02":  # The last is Hive's.
        text = pc.replace_substring(text, separator, " ")
    text = pc.ascii_trim_whitespace(text)
    return pc.ascii_split_whitespace(pc.if_else(are_missing(text), None, text))
