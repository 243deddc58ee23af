"""Cells as numbers. An empty cell is NaN, and any other cell that is not a number is an error."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.base import RowError
from pipeline.sources.tables import vectors
from pipeline.sources.tables.cells import MISSING, Place, is_number, is_text
from pipeline.sources.tables.description import Mark
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.records import matches
from pipeline.sources.tables.table import FileTable

TRUTHS = {"true": "false", "t": "f", "yes": "no", "y": "n", "on": "off"}
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"
WITH_COMMA = r"[+-]?\d*,\d+(e[+-]?\d+)?"
# As a spreadsheet shows them: $1,200.50, 12 %, (3.5), 1 200.
SPACES = r" \u00a0\u202f"
FORMATTED = rf"[-+(\u2212]?[$€£¥]? ?[-+]?\d+([,.'{SPACES}]\d{{3}})*([.,]\d+)?[{SPACES}]?[%$€£¥)-]?"
LOOKS_NUMERIC = re.compile(f"{NUMBER}|{WITH_COMMA}|{FORMATTED}|true|false", re.I | re.A)
IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
LEADING_DIGITS = r"[+-]?[1-9]\d{0,2}"
OTHER_MARK = {".": ",", ",": "."}
ADVICE = "Mend it or, to leave the column out, list it under `ignore` in dataset.yaml."

Floats = NDArray[np.float64]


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

    @property
    def names(self) -> list[str]:
        if self.length is None:
            return [self.name]
        return [f"{self.name}[{position}]" for position in range(self.length)]


class NumberReader:
    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        self.names = [name for column in columns for name in column.names]
        self.indices = [column.index for column in columns]
        self._columns = columns
        widths = np.array([column.length or 1 for column in columns], int)
        self._starts = widths.cumsum() - widths
        self._is_plain = all(each.length is None and each.decimal == "." for each in columns)

    def read(self, table: FileTable, start: int, out: Floats) -> Floats:
        """Fills `out` from this row on, and returns as much of it as the table had rows for."""
        filled = 0
        for piece in table.read(start, start + len(out), self.indices):
            self._read_piece(piece, out[filled : filled + len(piece)])
            filled += len(piece)
        return out[:filled]

    def _read_piece(self, piece: Piece, out: Floats) -> None:
        if self._is_plain and (values := piece.matrix(self.indices)) is not None:
            out[:] = values
            return

        def place(members: Sequence[int], cell: int) -> str:
            member, row = divmod(cell, len(piece))
            return f"{piece.place(row)}, column {show(self._columns[members[member]].name)}"

        # Columns of one kind are converted together, as a table may have thousands.
        arrays, alike = piece.columns(self.indices), defaultdict(list)
        for at, (column, cells) in enumerate(zip(self._columns, arrays, strict=True)):
            if column.length is None:
                alike[cells.type, column.decimal].append(at)
            else:
                items = out[:, self._starts[at] :][:, : column.length]
                vectors.fill(items, cells, partial(place, [at]), partial(self._numbers, column))
        for members in alike.values():
            cells = pa.concat_arrays([arrays[at] for at in members])
            values = self._numbers(self._columns[members[0]], cells, partial(place, members))
            out[:, self._starts[members]] = values.reshape(len(members), -1).T

    def _numbers(self, column: NumberColumn, cells: pa.Array, place: Place) -> Floats:
        if is_text(cells.type):
            return self._parse(column, cells.cast(pa.string()), place)
        if cells.null_count == len(cells):
            return np.full(len(cells), np.nan)
        if not is_number(cells.type):
            raise RowError(f"{place(0)}: it holds {cells.type}, and no number", ADVICE)
        # Arrow's direct cast of a decimal does not round to the nearest.
        return _floats(cells.cast(pa.string()) if pa.types.is_decimal(cells.type) else cells)

    def _parse(self, column: NumberColumn, cells: pa.Array, place: Place) -> Floats:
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
            cell = int(is_good.argmin())
            raise RowError(
                f"{place(cell)}: {show(cells[cell].as_py())} is not a plain number", ADVICE
            )
        return _floats(text)


def _floats(cells: pa.Array) -> Floats:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
