"""Where the records of delimited text end. A record is a line, or several if a quote spans them.

Arrow cuts records into fields. It knows no comments, titles or line numbers, and lets a stray quote
swallow the lines after it, so it is only given records that have been found here.
"""

import codecs
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.kernels.text import find_byte, find_lines
from pipeline.sources.tables.description import Quotes

WHITESPACE = " "  # As a separator: any run of spaces and tabs.
LINE_END = r"(?:\r\n|\n|\r|$)"
NOTHING = r"[^\s\S]"
INSIDE_QUOTES = {
    "doubled": r'[^"]*(?:""[^"]*)*',
    "backslash": r'[^"\\]*(?:(?:\\[\s\S]|"")[^"\\]*)*',
    "none": NOTHING,
}

Text = bytes | memoryview


def holds(text: Text, some_bytes: bytes) -> bool:
    """Whether the text has any of these bytes. It is far quicker than a regular expression."""
    values = np.frombuffer(text, np.uint8)
    return any(find_byte(values, byte, 0) < len(values) for byte in some_bytes)


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Which cells start with a match of the pattern."""
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})").fill_null(False))


@dataclass(frozen=True)
class Dialect:
    """How text is cut into fields, as regular expressions that both Python and Arrow can run."""

    separator: str
    quotes: Quotes = "doubled"
    has_comments: bool = True

    @cached_property
    def between(self) -> str:
        return r" \t" if self.separator == WHITESPACE else rf"\x{ord(self.separator):02x}"

    @cached_property
    def padding(self) -> str:
        return {WHITESPACE: "", "\t": " *"}.get(self.separator, r"[ \t]*")

    @cached_property
    def comment(self) -> str:
        return (self.padding or r"[ \t]*") + "[#%]" if self.has_comments else NOTHING

    def bare(self) -> str:
        """A field without quotes, and without the spaces around it."""
        ends, quote = rf"{self.between}\r\n", '"' * (self.quotes != "none")
        return rf"[^{quote} \t{ends}](?:[^{ends}]*[^ \t{ends}])?"

    def record(self, last_field: str | None = None) -> str:
        value = f'"{INSIDE_QUOTES[self.quotes]}"|{self.bare()}'
        field = f"{self.padding}(?:(?:{value}){self.padding})?"
        return f"(?:{field}[{self.between}])*{last_field or field + LINE_END}"

    def cells(self, record: bytes) -> list[str]:
        """One record's fields, for a header or a message."""
        line, cells = record.decode().rstrip("\r\n"), []
        if '"' not in line and self.separator != WHITESPACE:
            return [cell.strip(" \t") for cell in line.split(self.separator)]
        for quoted, inside, bare in self._field.findall(line + self.separator):
            if quoted:
                escape = r'\\(["\\])|"(")' if self.quotes == "backslash" else '()"(")'
                cells.append(re.sub(escape, r"\1\2", inside))
            elif bare or self.separator != WHITESPACE:
                cells.append(bare.strip(" \t"))
        return cells

    @cached_property
    def _field(self) -> re.Pattern[str]:
        quoted = f'{self.padding}(")({INSIDE_QUOTES[self.quotes]})"{self.padding}'
        return re.compile(f"(?:{quoted}|([^{self.between}]*))[{self.between}]")


@dataclass(frozen=True)
class Records:
    """The whole records at the start of some text."""

    texts: pa.Array  # With their line ends.
    lines: NDArray[np.int64]  # The line on which each starts.
    first_bytes: NDArray[np.uint8]  # The first byte of each.
    malformed: list[int]  # The lines on which a quote is not closed, or text follows it.
    size_bytes: int
    next_line: int

    @classmethod
    def split(cls, text: Text, dialect: Dialect, is_last: bool, first_line: int = 1) -> "Records":
        # A codec drops only the byte-order mark that starts a file, and joined files have more.
        # Each becomes three spaces, which are padding, so that offsets in the file still hold.
        if holds(text, codecs.BOM_UTF8[:1]):
            text = re.sub(rb"(?<![^\r\n])" + codecs.BOM_UTF8, b"   ", text)
        offsets, first_bytes = find_lines(np.frombuffer(text, np.uint8), is_last)
        lines = np.arange(first_line, first_line + len(offsets))
        malformed: list[int] = []
        if dialect.quotes != "none" and holds(text, b'"'):
            is_start, malformed = _record_starts(text, offsets, dialect, is_last)
            offsets, lines, first_bytes = offsets[is_start], lines[is_start], first_bytes[is_start]
        return cls(
            _cut(text, offsets),
            lines[:-1],
            first_bytes[:-1],
            [first_line + line for line in malformed],
            int(offsets[-1]),
            int(lines[-1]),
        )


def _cut(text: Text, offsets: NDArray[np.int32]) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _record_starts(
    text: Text, offsets: NDArray[np.int32], dialect: Dialect, is_last: bool
) -> tuple[NDArray[np.bool_], list[int]]:
    """Which offsets start a record or end the last one, and which lines are malformed."""
    whole = re.compile(dialect.record().encode())
    open_quote = rf'{dialect.padding}"{INSIDE_QUOTES[dialect.quotes]}\Z'
    unfinished = re.compile(dialect.record(open_quote).encode())
    is_start, malformed = np.ones(len(offsets), bool), []
    is_alone = matches(_cut(text, offsets), f"{dialect.comment}|{dialect.record()}")
    for line in np.flatnonzero(~is_alone).tolist():
        if not is_start[line]:
            continue
        if match := whole.match(text, offsets[line], offsets[-1]):
            is_start[line + 1 : offsets.searchsorted(match.end())] = False
        elif not is_last and unfinished.match(text, offsets[line], offsets[-1]):
            is_start[line + 1 :] = False
        else:
            malformed.append(line)
    return is_start, malformed
