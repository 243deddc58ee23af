"""Where the rows of a text file start, and what its columns are called."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from hopmill.errors import InputError
from pipeline.kernels.text import BAD_QUOTE, COMMENT, DATA, MARKED
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.dialect import usual_width
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.numbers import is_missing, looks_numeric
from pipeline.sources.tables.records import Dialect, Records

MAX_TITLE_LINES = 20
MAX_WIDE_TITLES = 2  # That have as many fields as the table.
BODY_CELLS = 20_000


@dataclass(frozen=True)
class Head:
    names: list[str] | None
    width: int
    first_line: int  # Of the rows.
    header_line: int | None = None


@dataclass(frozen=True)
class Clues:
    """What is known of a table before its file is opened."""

    names: Collection[str] = ()  # That its header may have, in their plain form.
    holds_edges: bool = False
    ids: Collection[str] = ()  # Some of the nodes'.


class HeadFinder:
    def __init__(
        self, name: str, records: Records, dialect: Dialect, spec: TableSpec, clues: Clues
    ) -> None:
        self._name, self._records, self._dialect = name, records, dialect
        self._spec, self._clues = spec, clues
        is_content = np.isin(records.kinds, (DATA, BAD_QUOTE)) & (records.lines > spec.skip_lines)
        self._content: list[int] = np.flatnonzero(is_content)[:BODY_CELLS].tolist()
        self._width = usual_width(records, spec)

    def first_file(self) -> Head:
        if self._spec.header is False or not self._content:
            return self._without_header(titles=[])
        top = self._content[:MAX_TITLE_LINES]
        if named := [record for record in top if self._is_named_header(top, record)]:
            header = next(filter(self._is_full, named), named[0])
            return self._with_header(header, titles=top[: top.index(header)])
        if self._spec.header is None and (head := self._commented_header()):
            return head

        rank = next((r for r, record in enumerate(top) if self._is_full(record, least=2)), 0)
        if self._spec.header or self._is_header(rank):
            return self._with_header(top[rank], titles=top[:rank])
        # Without a header, only a line of words above rows of numbers is surely a title.
        is_numeric = all(map(looks_numeric, self._records.cells(top[rank])))
        return self._without_header(titles=top[:rank] if is_numeric else [])

    def later_file(self, first: Head) -> Head:
        """It has the first file's columns, in any order, and may have no header of its own."""
        expected = sorted(map(plain, first.names or []))
        top = self._content[:MAX_TITLE_LINES]
        for rank, record in enumerate(top if expected else []):
            if sorted(map(plain, self._records.cells(record))) == expected:
                self._width = first.width
                return self._with_header(record, titles=top[:rank])
        if head := self._commented_header():
            return head
        if top:
            found = list(map(plain, self._records.cells(top[0])))
            is_shared = any(name in expected and not looks_numeric(name) for name in found if name)
            is_named = self._spec.header is None and self._is_named_header(top, top[0])
            if is_shared or is_named or (expected and self._is_header(0)):
                raise self._error(top[0], "is a header, and is not that of the table's first file.")
        self._width = first.width
        return self._without_header(titles=[])

    def _with_header(self, record: int, titles: list[int]) -> Head:
        self._check_titles(titles)
        records = self._records
        after = records.lines[record + 1] if record + 1 < len(records.lines) else records.next_line
        names = records.cells(record)
        return Head(
            names, len(names), max(int(after), records.lines[record] + 1), records.lines[record]
        )

    def _without_header(self, titles: list[int]) -> Head:
        self._check_titles(titles)
        last_title = self._records.lines[titles[-1]] if titles else 0
        return Head(None, self._width, max(int(last_title), self._spec.skip_lines) + 1)

    def _check_titles(self, titles: list[int]) -> None:
        for record in titles:
            cells = list(filter(None, self._records.cells(record)))
            numbers = sum(map(looks_numeric, cells))
            is_like_a_row = 2 * numbers >= len(cells) or not any(" " in cell for cell in cells)
            is_wide = len(cells) == self._width > 1 and self._dialect.separator != " "
            if numbers == len(cells) or (is_wide and is_like_a_row):
                raise self._error(
                    record,
                    "comes before the table, and could be a row. Mend it or, if it is a title, "
                    f"give `skip_lines: {self._records.lines[titles[-1]]}` in dataset.yaml.",
                )

    def _commented_header(self) -> Head | None:
        """As in `# source target`, just above the rows."""
        records = self._records
        above = np.flatnonzero(
            np.isin(records.kinds[: (self._content or [0])[0]], (COMMENT, MARKED))
        )
        if not len(above):
            return None
        first, *rest = records.cells(record := int(above[-1]))
        first = first.lstrip("#% \t")
        names = [first, *rest] if first or len(rest) < self._width else rest
        if len(names) != self._width or not self._has_known_names(names):
            return None
        return Head(names, self._width, int(records.lines[record]) + 1, records.lines[record])

    def _is_full(self, record: int, least: int = 1) -> bool:
        """A spreadsheet pads a title with separators, so that it is as wide as the table."""
        cells = self._records.cells(record)
        is_padded = not any(cells[1:]) and least > 1 and not looks_numeric(cells[0])
        return len(cells) == self._width and (self._width == 1 or not is_padded)

    def _is_named_header(self, top: list[int], record: int) -> bool:
        """A row may have a cell such as ID or node too, and the rows above it are no titles."""
        cells, rank = self._records.cells(record), top.index(record)
        if not self._has_known_names(cells):
            return False
        if sum(self._is_full(other, least=2) for other in top[:rank]) > MAX_WIDE_TITLES:
            return False
        below = self._records.cells(top[rank + 1])[0] if rank + 1 < len(top) else ""
        return not (re.search(r"\d", cells[0]) and _shape(cells[0]) == _shape(below))

    def _has_known_names(self, cells: list[str]) -> bool:
        known = {name for name in map(plain, cells) if name in self._clues.names}
        return len(known) >= 1 + self._clues.holds_edges

    def _is_header(self, rank: int) -> bool:
        """Whether a line with no known name differs from the lines below as a header does."""
        records, record = self._records, self._content[rank]
        cells = records.cells(record)
        below = self._content[rank + 1 :][: max(BODY_CELLS // len(cells), 20)]
        body = [records.cells(other) for other in below if records.widths[other] == len(cells)]
        columns = [
            [cell for cell in each if not is_missing(cell)] for each in zip(*body, strict=True)
        ]
        if self._is_numbering(record, cells, columns):
            return True
        if set(cells[:2]) & set(self._clues.ids):
            return False

        over_numbers = [
            looks_numeric(cell)
            for cell, column in zip(cells, columns, strict=False)
            if column and all(map(looks_numeric, column)) and not is_missing(cell)
        ]
        if over_numbers and not any(over_numbers):
            return True
        if all(over_numbers):
            if over_numbers or all(looks_numeric(cell) or is_missing(cell) for cell in cells):
                return False
            values = {cell for column in columns for cell in column}
            # A value that comes again, or one like u17 among others such as u4, is no name.
            shapes = {_shape(value) for value in values if re.search(r"\d", value)}
            if any(cell in values or _shape(cell) in shapes for cell in cells):
                return False
            has_digits = [bool(re.search(r"\d", value)) for value in values]
            if has_digits and all(has_digits) and not re.search(r"\d\d", " ".join(cells)):
                return True
        raise self._ambiguous(record)

    def _is_numbering(self, record: int, cells: list[str], columns: list[list[str]]) -> bool:
        """The names 0, 1, 2 that pandas gives to columns, after its index's empty one."""
        has_index = not cells[0]
        if cells[has_index:] != [str(number) for number in range(len(cells) - has_index)]:
            return False
        whole = [cell.lstrip("-").isdigit() for column in columns for cell in column]
        if has_index or (whole and not any(whole)):
            return True
        if len(cells) > 2 and not self._clues.holds_edges:
            if 2 * sum(whole) < len(whole):
                return True
            raise self._ambiguous(record)
        return False

    def _ambiguous(self, record: int) -> InputError:
        return self._error(
            record,
            "could be a header or a row. If a word has strayed into it, mend it. Otherwise say "
            "`header: true` or `header: false` in dataset.yaml.",
        )

    def _error(self, record: int, problem: str) -> InputError:
        line, text = self._records.lines[record], self._records.show(record, self._dialect)
        return InputError(f"{self._name}, line {line}: {text} {problem}")


def _shape(text: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", text))
