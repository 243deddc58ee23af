"""How delimited text is cut into records, and records into fields.

A record is a line, or several if a quote spans them. Arrow cuts records into fields. It knows no
comments, titles or line numbers, and lets a stray quote swallow the lines after it, so it is only
given records that have been found here.
"""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from hopmill.wording import show
from pipeline.kernels.text import find_lines
from pipeline.sources.base import RowError
from pipeline.sources.tables.cells import Text, holds, matches, text_buffers
from pipeline.sources.tables.description import Quotes
from pipeline.sources.tables.pieces import Piece

WHITESPACE = " "  # As a separator: any run of spaces and tabs.
LINE_END = r"(?:\r\n|\n|\r|$)"
NOTHING = r"[^\s\S]"
INSIDE_QUOTES = {
    "doubled": r'[^"]*(?:""[^"]*)*',
    "backslash": r'[^"\\]*(?:(?:\\[\s\S]|"")[^"\\]*)*',
    "none": NOTHING,
}

# The kinds of record. EMPTY has separators but no values. MARKED starts with # or % and no space,
# so it may be a comment or a row that starts with a hashtag.
DATA, BLANK, EMPTY, COMMENT, MARKED = range(5)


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


class Line(NamedTuple):
    number: int
    cells: list[str]
    is_quoted: bool = False  # Whether its first field is.


def commonest_width(lines: Sequence[Line]) -> int:
    """On a tie the last line decides, since titles come first. It is 0 if there are no lines."""
    widths = Counter(len(line.cells) for line in reversed(lines))
    return max(widths, key=widths.__getitem__, default=0)


@dataclass(frozen=True)
class Records:
    """The whole records at the start of some text."""

    dialect: Dialect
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
        texts, bad_lines = _cut(text, offsets), [first_line + line for line in malformed]
        size_bytes, next_line = int(offsets[-1]), int(lines[-1])
        return cls(dialect, texts, lines[:-1], first_bytes[:-1], bad_lines, size_bytes, next_line)

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """For speed, patterns are tried only where the first byte could start another kind."""
        dialect, kinds = self.dialect, np.full(len(self.lines), DATA, np.uint8)
        is_suspect = np.zeros(256, bool)
        is_suspect[list(b' \t\r\n"#%-' + dialect.separator.encode())] = True
        if len(suspects := np.flatnonzero(is_suspect.take(self.first_bytes))):
            texts, spaces = self.texts.take(suspects), dialect.padding or r"[ \t]*"
            for kind, pattern in {
                MARKED: dialect.comment,
                COMMENT: rf"{dialect.comment}(?:[\x00- #%]|$)",
                EMPTY: rf'(?:[ \t{dialect.between}]|"")*{LINE_END}',
                # A database's client may rule a line under the header.
                BLANK: rf"(?:{spaces}|--+(?:[+{dialect.between}]+--+)+){LINE_END}",
            }.items():
                kinds[suspects[matches(texts, pattern)]] = kind
        return kinds

    def content(self, skip_lines: int) -> list[int]:
        """Which records are neither blank, comments, nor skipped."""
        return list(np.flatnonzero((self.kinds == DATA) & (self.lines > skip_lines)).tolist())

    def line(self, at: int) -> Line:
        text = self.texts[at].as_py()
        return Line(int(self.lines[at]), self.dialect.cells(text), text.startswith(b'"'))

    def header(self, at: int, width: int = 0) -> Line:
        """A header may be a comment, as in `# source target`."""
        line = self.line(at)
        first, *rest = line.cells or [""]
        if not re.match(self.dialect.comment.encode(), self.texts[at].as_py()):
            return Line(line.number, [first, *rest])
        first = first.lstrip("#% \t")
        return Line(line.number, [first, *rest] if first or len(rest) < width else rest)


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


@dataclass(frozen=True)
class TextPiece(Piece):
    """Its content is the records. They are parsed when columns are asked for."""

    dialect: Dialect
    width: int
    is_utf8 = True

    def place(self, row: int) -> str:
        return f"{self.file}, line {self.places[row]}"

    def _columns(self, positions: list[int]) -> list[pa.Array]:
        try:
            return list(self._parse(positions, pa.string()).columns) if positions else []
        except pa.ArrowInvalid as error:
            raise self._uneven() from error

    def _matrix(self, positions: list[int]) -> NDArray[Any] | None:
        try:
            return np.asarray(self._parse(positions, pa.float64()).to_tensor(null_to_nan=True))
        except pa.ArrowInvalid:
            return None

    def _parse(self, positions: list[int], kind: pa.DataType) -> pa.RecordBatch:
        text, wanted = _standard(self.content, self.dialect), list(map(str, positions))
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            csv.ReadOptions(
                column_names=list(map(str, range(self.width))),
                use_threads=False,
                block_size=len(text) + 1,
            ),
            csv.ParseOptions(
                delimiter=self.dialect.separator, quote_char=self.dialect.quotes != "none" and '"'
            ),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(wanted, kind), include_columns=wanted
            ),
        )
        (batch,) = table.combine_chunks().to_batches()
        assert len(batch) == len(self)
        return batch

    def _uneven(self) -> RowError:
        """The error for the first record that has the wrong number of fields."""
        split = (self.dialect.cells(record.as_py()) for record in self.content)
        row, cells = next(pair for pair in enumerate(split) if len(pair[1]) != self.width)
        advice = "If each row starts with its name, as in R, say `row_names: true`."
        return RowError(
            f"{self.place(row)}: {show(self.dialect.separator.join(cells))} has {len(cells)} "
            f"field{'s' * (len(cells) != 1)}, and the table has {self.width}",
            advice * (row == 0 and len(cells) == self.width + 1),
        )


def _joined(records: pa.Array) -> NDArray[np.uint8]:
    offsets, text = text_buffers(records)
    return text[offsets[0] : offsets[-1]]


def _standard(records: pa.Array, dialect: Dialect) -> NDArray[np.uint8]:
    """Rewrite the records in the form that Arrow reads: no padding, and inner quotes doubled."""
    text, separator = _joined(records), dialect.separator
    suspects = b" " + b"\t" * (separator != "\t") + b"\\" * (dialect.quotes == "backslash")
    if not holds(text.data, suspects):
        return text
    inside = r'[^"\\]*' if dialect.quotes == "backslash" else INSIDE_QUOTES[dialect.quotes]
    field = f'(?:"{inside}"|{dialect.bare()}){"?" * (separator != WHITESPACE)}'
    is_loose = ~matches(records, rf"{field}(?:\x{ord(separator):02x}{field})*{LINE_END}")
    if not is_loose.any():
        return text

    has_quotes = is_loose & matches(records, '[^"]*"') & (dialect.quotes != "none")
    requoted = [
        separator.join('"' + cell.replace('"', '""') + '"' for cell in dialect.cells(record)) + "\n"
        for record in records.filter(has_quotes).to_pylist()
    ]
    records = pc.replace_with_mask(records, has_quotes, pa.array(requoted, pa.binary()))
    bare = records.filter(is_loose & ~has_quotes)
    edge = " " if separator == "\t" else r"[ \t]"
    bare = pc.replace_substring_regex(bare, rf"^{edge}+|{edge}+([\r\n]*)$", r"\1")
    bare = pc.replace_substring_regex(bare, f"{edge}*[{dialect.between}]{edge}*", separator)
    return _joined(pc.replace_with_mask(records, is_loose & ~has_quotes, bare))
