"""Which of a text file's first lines are titles, which is the header, and which are rows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables.cells import is_missing
from pipeline.sources.tables.description import NONE, TableSpec
from pipeline.sources.tables.names import names_columns, plain
from pipeline.sources.tables.numbers import looks_numeric
from pipeline.sources.tables.records import Line, commonest_width
from pipeline.sources.tables.text import MAX_TITLE_LINES, TextFile

MAX_WIDE_TITLES = 2  # Titles that have as many fields as the table.
BODY_CELLS = 20_000  # How many cells below a line are compared with it.


@dataclass
class Head:
    """A file's first lines. A line's rank is its place among them, from 0."""

    name: str
    separator: str
    lines: list[Line]
    key: str  # Names the table.
    spec: TableSpec
    ids: Collection[str] = ()  # Some node ids: a line with one of them is a row.

    def __post_init__(self) -> None:
        spec, self._width = self.spec, commonest_width(self.lines)
        given = [
            spec.id,
            spec.source,
            spec.target,
            spec.time,
            *(spec.label or []),
            *(spec.split or []),
        ]
        self._given = [name for name in given if name and not re.fullmatch(rf"-?\d+|{NONE}", name)]

    def infer(self, comment: Line | None, is_header_file: bool) -> dict[str, Any]:
        """The spec's keys that say where the header and the rows are.

        `comment` is the last comment above the lines, which may be the header.
        """
        spec, ranks = self.spec, range(len(self.lines))[:MAX_TITLE_LINES]
        if spec.header is False or spec.header_line:
            return {"header": bool(spec.header_line)}
        if named := list(filter(self._is_named_header, ranks)):
            return self._with_header(next(filter(self._is_full, named), named[0]))
        if (is_header_file and len(ranks) == 1) or spec.row_names or self._has_row_names(0):
            return self._with_header(0)
        is_above = spec.header is None and comment and len(comment.cells) == self._width
        if comment and is_above and names_columns(comment.cells, self.key, self._given):
            return {"header": True, "header_line": comment.number}

        rank = next((rank for rank in ranks if self._is_full(rank, padding_counts=False)), 0)
        if (is_header := spec.header or self._is_header(rank)) is None:
            raise self._error(
                self.lines[rank],
                "could be a header or a row. If a word has strayed into it, mend it. Otherwise say "
                "`header: true` or `header: false` in dataset.yaml.",
            )
        if is_header:
            return self._with_header(rank)
        # Without a header, only a line of words above rows of numbers is surely a title.
        if not rank or not all(map(looks_numeric, self.lines[rank].cells)):
            return {"header": False}
        self._check_titles(self.lines[:rank])
        return {"header": False, "skip_lines": self.lines[rank - 1].number}

    @classmethod
    def check_later(cls, file: TextFile, first: TextFile, key: str, spec: TableSpec) -> None:
        """Refuse a later file that would lose rows as titles, or gain its header as a row."""
        if not (lines := file.top):
            return
        # A file of one line is judged by the first file's rows.
        others = [line for line in first.top if line.number > first.header_line]
        head = cls(file.name, spec.separator or "", lines + others, key, spec)
        if file.names:
            return head._check_titles([line for line in lines if line.number < file.header_line])
        names, cells = set(map(plain, first.names or [])), lines[0].cells
        is_shared = any(plain(cell) in names and not looks_numeric(cell) for cell in cells if cell)
        if first.names:
            is_header = head._is_header(0) is True or (head._is_header(0) is None and bool(others))
        else:
            is_header = head._numbers_on_top(0) == {False}
        if is_header or is_shared or head._is_named_header(0):
            raise head._error(
                lines[0],
                "is a header, and is not that of the table's first file. Give each file the same "
                "one or none, or name a file that has only the header `header.csv`.",
            )

    def _with_header(self, rank: int) -> dict[str, Any]:
        self._check_titles(self.lines[:rank])
        found = {"header": True, "header_line": self.lines[rank].number}
        return found | {"row_names": self._has_row_names(rank)}

    def _has_row_names(self, rank: int) -> bool:
        """R's write.table starts each row with its number, in quotes, and has no name for those."""
        header, *rows = self.lines[rank:]
        names = [row.cells[0] for row in rows if len(row.cells) == len(header.cells) + 1]
        if self.key == "edges":  # Its sources may all differ too, so only numbers count.
            names = list(filter(str.isdecimal, names))
        return len(set(names)) == len(rows) > 0 and all(line.is_quoted for line in (header, *rows))

    def _check_titles(self, titles: Sequence[Line]) -> None:
        """Refuse to skip a line that might be a row."""
        for line in titles:
            cells = list(filter(None, line.cells))
            numbers = sum(map(looks_numeric, cells))
            is_like_a_row = 2 * numbers >= len(cells) or not any(" " in cell for cell in cells)
            is_wide = len(cells) == self._width > 1
            # Spaces cut any title into fields, so it is suspect only if its words come again below.
            if is_wide and self.separator == " ":
                below = (other for other in self.lines if other.number > line.number)
                is_wide = any(cell in cells for other in below for cell in other.cells)
            if numbers == len(cells) or (is_wide and is_like_a_row):
                raise self._error(
                    line,
                    "comes before the table, and could be a row. Mend it or, if it is a title, "
                    f"give `skip_lines: {titles[-1].number}` in dataset.yaml.",
                )

    def _is_full(self, rank: int, padding_counts: bool = True) -> bool:
        """Whether the line is as wide as the table. A spreadsheet pads its titles to be so."""
        first, *rest = self.lines[rank].cells
        is_padded = bool(rest) and not any(rest) and not looks_numeric(first)
        return 1 + len(rest) == self._width and (padding_counts or not is_padded)

    def _is_named_header(self, rank: int) -> bool:
        """Whether the line has known column names, and is not just a row with a cell such as ID."""
        cells = self.lines[rank].cells
        wide = (self._is_full(above, padding_counts=False) for above in range(rank))
        if not names_columns(cells, self.key, self._given) or sum(wide) > MAX_WIDE_TITLES:
            return False
        below = self.lines[rank + 1].cells[0] if rank + 1 < len(self.lines) else ""
        return not (re.search(r"\d", cells[0]) and _shape(cells[0]) == _shape(below))

    def _below(self, rank: int) -> list[list[str]]:
        """The values of each column under this line."""
        width = len(self.lines[rank].cells)
        lines = self.lines[rank + 1 :][: max(BODY_CELLS // width, 20)]
        columns = zip(*(line.cells for line in lines if len(line.cells) == width), strict=True)
        return [[cell for cell in column if not is_missing(cell)] for column in columns]

    def _numbers_on_top(self, rank: int) -> set[bool]:
        """Whether the line has a number, for each column that has only numbers below it."""
        return {
            looks_numeric(cell)
            for cell, column in zip(self.lines[rank].cells, self._below(rank), strict=False)
            if column and all(map(looks_numeric, column)) and not is_missing(cell)
        }

    def _is_header(self, rank: int) -> bool | None:
        """Judges a line with no known names by how it differs from those below. None if unclear."""
        cells, values = self.lines[rank].cells, [c for each in self._below(rank) for c in each]
        has_index = not cells[0]
        if cells[has_index:] == [str(number) for number in range(len(cells) - has_index)]:
            # pandas names columns 0, 1, 2 and so on, after an empty name for its index.
            whole = sum(cell.lstrip("-").isdigit() for cell in values)
            if has_index or (values and not whole):
                return True
            if len(cells) > 2 and self.key != "edges":
                return 2 * whole < len(values) or None
        if any(cell in self.ids for cell in cells[:2]):
            return False
        if on_top := self._numbers_on_top(rank):
            return None if len(on_top) > 1 else False in on_top
        # A cell is not a name if it comes again below, or looks like the cells below: u17 and u4.
        with_digits = [value for value in values if re.search(r"\d", value)]
        shapes = set(map(_shape, with_digits))
        is_numbers = all(map(looks_numeric, filter(None, cells)))
        if is_numbers or any(cell in values or _shape(cell) in shapes for cell in cells):
            return False
        is_words_above_codes = len(with_digits) == len(values) > 0
        return (is_words_above_codes and not re.search(r"\d\d", " ".join(cells))) or None

    def _error(self, line: Line, problem: str) -> InputError:
        text = show(self.separator.join(line.cells))
        return InputError(f"{self.name}, line {line.number}: {text} {problem}")


def _shape(text: str) -> str:
    """Each run of letters becomes a, and each run of digits 9: user17 is a9."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", text))
