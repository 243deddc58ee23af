"""Cells as numbers. An empty cell is NaN, and anything else that is no number is an error."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables.rows import Rows

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?")
TRUTHS = {"true": "1", "false": "0"}
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"
WITH_COMMA = r"[+-]?\d*,\d+(e[+-]?\d+)?"
# As a spreadsheet shows them: $1,200.50, 12 %, (3.5), 1 200.
SPACES = r" \u00a0\u202f"
FORMATTED = rf"[-+(\u2212]?[$€£¥]? ?[-+]?\d+([,.'{SPACES}]\d{{3}})*([.,]\d+)?[{SPACES}]?[%$€£¥)-]?"
LOOKS_NUMERIC = re.compile(f"{NUMBER}|{WITH_COMMA}|{FORMATTED}|true|false", re.I | re.A)
IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
MAX_TYPING_CELLS = 200
Floats = NDArray[np.float64]


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def looks_numeric(cell: str) -> bool:
    return len(cell) < 100 and bool(LOOKS_NUMERIC.fullmatch(cell)) and not IPV4.fullmatch(cell)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


@dataclass(frozen=True)
class NumberColumn:
    index: int
    name: str
    length: int | None = None  # Of its lists, if each cell is one.

    @classmethod
    def of(cls, index: int, name: str, sample: pa.Array, is_typed: bool) -> "NumberColumn | None":
        """None for a column of text. One stray word does not make it that."""
        kind, cells = sample.type, sample.drop_null()
        if is_list(kind) and _is_number(kind.value_type):
            lengths = [length for length in pc.list_value_length(cells).to_pylist() if length]
            if not lengths:
                raise InputError(
                    f"The first rows have no list in the column {show(name)}, so its length is "
                    "unknown. Put a row that has one first, or list it under `ignore`."
                )
            return cls(index, name, lengths[0])
        if not is_text(kind):
            return cls(index, name) if _is_number(kind) else None
        spread = cells[:: max(len(cells) // MAX_TYPING_CELLS, 1)].to_pylist()
        texts = [cell for cell in spread if not is_missing(cell)]
        if not texts:  # A column that is seldom filled in.
            filled = cells.filter(pc.invert(_missing(cells.cast(pa.string()))))
            texts = filled[:MAX_TYPING_CELLS].to_pylist()
        if is_typed and any(re.fullmatch("0[0-9]+", text) for text in texts):
            return None  # Such as account numbers, which were made text to keep their zeros.
        if texts and texts[0].startswith("["):
            items = _split_lists(pa.array(texts[:1]))[0].as_py() or []
            if items and all(looks_numeric(item) or item == "..." for item in items):
                return cls(index, name, len(items))
        return cls(index, name) if 2 * sum(map(looks_numeric, texts)) >= len(texts) else None

    @property
    def names(self) -> list[str]:
        if self.length is None:
            return [self.name]
        return [f"{self.name}[{position}]" for position in range(self.length)]


class NumberReader:
    def __init__(
        self,
        columns: Sequence[NumberColumn],
        sample: Rows | None,
        decimal: str | None,
        separator: str | None,
    ) -> None:
        self.names = [name for column in columns for name in column.names]
        self._columns, self._stated = columns, decimal
        self._plain = [column for column in columns if column.length is None]
        widths = np.array([column.length or 1 for column in columns], int)
        self._starts = widths.cumsum() - widths
        self._plain_places = self._starts[[column.length is None for column in columns]]
        # For each plain column, whether 1,234 and whether 1.234 is known to be just over one.
        self._trusts = np.tile([[False], [True]], len(self._plain))
        self.has_decimal_commas = decimal == ","
        if sample and self._plain and decimal is None:
            self._find_decimal_marks(sample, separator)

    def read(self, rows: Rows, out: Floats) -> None:
        def blame(names: Sequence[str], per_row: int) -> Callable[[int], str]:
            return lambda cell: (
                f"{rows.place(cell // per_row)}, column {show(names[cell % len(names)])}"
            )

        block = rows.block([column.index for column in self._plain]) if self._plain else None
        if block is not None:
            if isinstance(block, pa.Array):
                names = [column.name for column in self._plain]
                block = self._parse(block, blame(names, len(names)), self._trusts)
                block = block.reshape(len(rows), -1)
            out[:, slice(None) if len(self._plain) == out.shape[1] else self._plain_places] = block
        for column, start in zip(self._columns, self._starts, strict=True):
            if column.length is not None:
                place = blame([column.name], 1)
                lists = self._lists(rows.column(column.index), column.length, place)
                out[:, start : start + column.length] = lists
            elif block is None:
                out[:, start] = self._numbers(rows.column(column.index), blame([column.name], 1))

    def _lists(self, cells: pa.Array, length: int, place: Callable[[int], str]) -> Floats:
        if is_text(cells.type):
            cells = _split_lists(cells.cast(pa.string()))
        elif not is_list(cells.type) and cells.null_count < len(cells):
            raise InputError(f"{place(0)}: it holds {cells.type} here, and elsewhere lists.")
        out = np.full((len(cells), length), np.nan)
        if cells.null_count == len(cells):
            return out
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if (wrong := (lengths != length) & (lengths != 0)).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{place(row)}: the list has {lengths[row]:,} values, and the first has {length:,}."
            )
        filled = np.flatnonzero(lengths)
        values = self._numbers(cells.flatten(), lambda cell: place(filled[cell // length]))
        out[filled] = values.reshape(-1, length)
        return out

    def _numbers(self, cells: pa.Array, place: Callable[[int], str]) -> Floats:
        if is_text(cells.type):
            return self._parse(cells.cast(pa.string()), place, np.array([[False], [True]]))
        if not _is_number(cells.type) and cells.null_count < len(cells):
            raise InputError(f"{place(0)}: it holds {cells.type} here, and elsewhere numbers.")
        if pa.types.is_decimal(cells.type):  # Arrow's direct cast does not round to the nearest.
            cells = cells.cast(pa.string())
        return _floats(cells)

    def _parse(
        self, cells: pa.Array, place: Callable[[int], str], trusts: NDArray[np.bool_]
    ) -> Floats:
        if self._stated != "," and trusts[1].all():
            try:
                return _floats(cells)
            except pa.ArrowInvalid:
                pass  # Some cells are empty, or need the slower way.
        text = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
        text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
        for word, digit in TRUTHS.items():
            text = pc.if_else(pc.equal(text, word), digit, text)
        if self._stated:
            other = "," if self._stated == "." else "."
            is_grouped = _matches(text, rf"{_grouped(other)}+(\{self._stated}\d*)?")
            text = pc.if_else(is_grouped, pc.replace_substring(text, other, ""), text)
        for mark, is_trusted in zip(",.", trusts, strict=True):
            if self._stated or is_trusted.all():
                continue
            is_doubtful = _by_column(_matches(text, _grouped(mark)), len(is_trusted)) & ~is_trusted
            if is_doubtful.any():
                cell = int(is_doubtful.argmax())
                raise InputError(
                    f"{place(cell)}: {show(cells[cell].as_py())} could have a decimal mark or a "
                    'thousands separator. Say `decimal: "."` or `decimal: ","` in dataset.yaml.'
                )
        text = pc.replace_substring(text, ",", ".")
        if (cell := pc.index(_matches(text, NUMBER), False).as_py()) >= 0:
            raise InputError(
                f"{place(cell)}: {show(cells[cell].as_py())} is not a plain number. Mend it or, "
                "to leave the column out, list it under `ignore` in dataset.yaml."
            )
        return _floats(text)

    def _find_decimal_marks(self, sample: Rows, separator: str | None) -> None:
        block = sample.block([column.index for column in self._plain])
        if not isinstance(block, pa.Array):
            return
        commas, points = (
            _by_column(
                pc.and_not(
                    _matches(block, rf"[+-]?\d*\{mark}\d+(e.*)?"), _matches(block, _grouped(mark))
                ),
                len(self._plain),
            ).any(axis=0)
            for mark in ",."
        )
        self.has_decimal_commas = bool(commas.any())
        # Between commas, a quoted 1,2 may be anything, and says nothing of the other columns.
        self._trusts[0] = commas | (separator != "," and commas.any() and not points.any())
        # Semicolons are what spreadsheets use where the comma is the decimal mark.
        self._trusts[1] = ~self._trusts[0] & (separator != ";" or points.any())


def _grouped(mark: str) -> str:
    """1,234 or 1.234 is a thousand and more in one country, and just over one in another."""
    return rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})"


def _by_column(mask: pa.Array, columns: int) -> NDArray[np.bool_]:
    return np.asarray(mask.fill_null(False)).reshape(-1, columns)


def _floats(cells: pa.Array) -> Floats:
    values: Floats = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def _missing(cells: pa.Array) -> Any:
    return pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))


def _matches(cells: pa.Array, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _split_lists(cells: pa.Array) -> pa.Array:
    """`[1.5, 2]`, as pandas writes a list, or `[1.5 2. ]`, as it writes an array."""
    inner = pc.utf8_trim(cells, "[] \t\r\n")
    return pc.split_pattern_regex(pc.if_else(_missing(inner), None, inner), r"\s*,\s*|\s+")
