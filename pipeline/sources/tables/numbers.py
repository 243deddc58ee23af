"""Cells as numbers, or as vectors of them, as data frames, databases and graph stores write those.

An empty cell is NaN, and any other cell that is not a number is an error.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.base import RowError
from pipeline.sources.tables.cells import (
    ADVICE,
    MISSING,
    Place,
    are_missing,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
    matches,
)
from pipeline.sources.tables.dates import as_days
from pipeline.sources.tables.description import Mark
from pipeline.sources.tables.pieces import Piece

TRUTHS = {"true": "false", "t": "f", "yes": "no", "y": "n", "on": "off"}
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"
WITH_COMMA = r"[+-]?\d*,\d+(e[+-]?\d+)?"
# As a spreadsheet shows them: $1,200.50, 12 %, (3.5), 1 200.
SPACES = r" \u00a0\u202f"
FORMATTED = rf"[-+(\u2212]?[$€£¥]? ?[-+]?\d+([,.'{SPACES}]\d{{3}})*([.,]\d+)?[{SPACES}]?[%$€£¥)-]?"
LOOKS_NUMERIC = re.compile(f"{NUMBER}|{WITH_COMMA}|{FORMATTED}|true|false", re.I | re.A)
IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
LEADING_DIGITS = r"[+-]?[1-9]\d{0,2}"
NUMBER_ADVICE = f"{ADVICE} A node table's codes go under `categorical`."
OTHER_MARK = {".": ",", ",": "."}

Floats = NDArray[np.float64]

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


def looks_numeric(cell: str) -> bool:
    return len(cell) < 100 and bool(LOOKS_NUMERIC.fullmatch(cell)) and not IPV4.fullmatch(cell)


def ambiguous(mark: str) -> str:
    """1,234 or 1.234 is a thousand and more in one country, and just over one in another."""
    return rf"{LEADING_DIGITS}\{mark}\d{{3}}$"


def grouped(mark: str) -> str:
    """In 1,234.5 and 1,234,567 the mark can only separate thousands."""
    return rf"{LEADING_DIGITS}(\{mark}\d{{3}})+(\{mark}\d{{3}}|\{OTHER_MARK[mark]}\d*)$"


@dataclass(frozen=True)
class NumberColumn:
    index: int
    name: str
    length: int | None = None  # If each cell is a vector, its length.
    decimal: Mark = "."
    has_thousands: bool = False
    prefix: str = ""  # Of its features' names.
    is_date: bool = False
    day_first: bool | None = None
    is_truth: bool = False  # A word that is neither yes nor no is then a gap.

    @property
    def names(self) -> list[str]:
        if self.length is None:
            return [self.prefix + self.name]
        return [f"{self.prefix}{self.name}[{position}]" for position in range(self.length)]


class NumberReader:
    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        self.names = [name for column in columns for name in column.names]
        self.indices = [column.index for column in columns]
        self._columns = columns
        widths = np.array([column.length or 1 for column in columns], int)
        self._starts = widths.cumsum() - widths
        self._is_plain = all(
            c.length is None and c.decimal == "." and not c.is_date for c in columns
        )

    def read_piece(self, piece: Piece, out: Floats) -> None:
        if self._is_plain and (values := piece.matrix(self.indices)) is not None:
            out[:] = values
        else:
            self.convert(piece, piece.columns(self.indices), out)

    def convert(self, piece: Piece, arrays: Sequence[pa.Array], out: Floats) -> None:
        """`arrays` are the piece's cells in these columns."""

        def place(members: Sequence[int], cell: int) -> str:
            member, row = divmod(cell, len(piece))
            return f"{piece.place(row)}, column {show(self._columns[members[member]].name)}"

        # Columns of one kind are converted together, as a table may have thousands.
        alike = defaultdict(list)
        for at, (column, cells) in enumerate(zip(self._columns, arrays, strict=True)):
            if column.length is None:
                alike[cells.type, column.decimal, column.is_date, column.is_truth].append(at)
            else:
                items = out[:, self._starts[at] :][:, : column.length]
                _fill_vectors(items, column, cells, partial(place, [at]))
        for members in alike.values():
            cells = pa.concat_arrays([arrays[at] for at in members])
            values = _numbers(self._columns[members[0]], cells, partial(place, members))
            out[:, self._starts[members]] = values.reshape(len(members), -1).T


def _fill_vectors(out: Floats, column: NumberColumn, cells: pa.Array, place: Place) -> None:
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
    items = found.items.flatten()
    out[rows, columns] = _numbers(column, items, lambda item: place(rows[item]))


def _numbers(column: NumberColumn, cells: pa.Array, place: Place) -> Floats:
    if column.is_date:
        return as_days(cells, column.day_first, place)
    if is_text(cells.type):
        return _parse(column, cells.cast(pa.string()), place)
    if cells.null_count == len(cells):
        return np.full(len(cells), np.nan)
    if not is_number(cells.type):
        raise RowError(f"{place(0)}: it holds {cells.type}, and no number", ADVICE)
    # Arrow's direct cast of a decimal does not round to the nearest.
    return _floats(cells.cast(pa.string()) if pa.types.is_decimal(cells.type) else cells)


def _parse(column: NumberColumn, cells: pa.Array, place: Place) -> Floats:
    if column.decimal == "." or column.length:
        try:
            return _floats(cells)
        except pa.ArrowInvalid:
            pass  # Some cells are empty, or need the slower way.
    text = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    words = pc.index_in(text, pa.array([*TRUTHS, *TRUTHS.values(), *MISSING]))
    meanings = pa.array(["1"] * len(TRUTHS) + ["0"] * len(TRUTHS) + ["nan"] * len(MISSING))
    text = pc.coalesce(meanings.take(words), text)
    for mark in "" if column.length else ",.":  # A vector's items never have thousands.
        is_thousands = matches(text, grouped(mark))
        if mark != column.decimal and (is_unclear := matches(text, ambiguous(mark))).any():
            if not column.has_thousands:
                cell = int(is_unclear.argmax())
                raise InputError(
                    f"{place(cell)}: {show(cells[cell].as_py())} could have a decimal mark or "
                    'a thousands separator. In dataset.yaml, say `decimal: "."` or `decimal: '
                    '","`, in place of any `thousands: false`.'
                )
            is_thousands |= is_unclear
        if is_thousands.any():
            text = pc.if_else(is_thousands, pc.replace_substring(text, mark, ""), text)
    text = pc.replace_substring(text, ",", ".").fill_null("nan")
    if not (is_good := matches(text, f"({NUMBER}|[+-]?nan)$")).all():
        if column.is_truth:
            return _floats(pc.if_else(is_good, text, "nan"))
        cell = int(is_good.argmin())
        problem = f"{place(cell)}: {show(cells[cell].as_py())} is not a plain number"
        raise RowError(problem, NUMBER_ADVICE)
    return _floats(text)


def _floats(cells: pa.Array) -> Floats:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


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
