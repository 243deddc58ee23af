"""A file of delimited text. Each of its lines is a row, is counted as skipped, or is an error."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.wording import show
from pipeline.sources.archives import Bytes
from pipeline.sources.base import RowError
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.fields import TextPiece
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.pieces import Piece, Scan, Segment, TableFile
from pipeline.sources.tables.records import LINE_END, Dialect, Records, matches
from pipeline.sources.tables.stream import TextStream

TEXT_BYTES = 3 << 20
# Each column of a piece has a fixed cost, so a very wide table's pieces may be this much larger.
TEXT_BYTES_PER_COLUMN = 256
PIECES_PER_SEGMENT = 4
COUNTED_BYTES = 1 << 22  # An estimate counts the rows in so much text.
MAX_TITLE_LINES = 20
# The kinds of record. EMPTY has separators but no values. MARKED starts with # or % and no space,
# so it may be a comment or a row that starts with a hashtag.
DATA, BLANK, EMPTY, COMMENT, MARKED = range(5)


class Line(NamedTuple):
    number: int
    cells: list[str]
    is_quoted: bool = False  # Whether its first field is.

    @classmethod
    def of(cls, records: Records, at: int, dialect: Dialect) -> "Line":
        text = records.texts[at].as_py()
        return cls(int(records.lines[at]), dialect.cells(text), text.startswith(b'"'))


def commonest_width(lines: Sequence[Line]) -> int:
    """On a tie the last line decides, since titles come first. It is 0 if there are no lines."""
    widths = Counter(len(line.cells) for line in reversed(lines))
    return max(widths, key=widths.__getitem__, default=0)


def content_of(records: Records, dialect: Dialect, skip_lines: int) -> list[int]:
    """Which records are neither blank, comments, nor skipped."""
    is_content = (kinds_of(records, dialect) == DATA) & (records.lines > skip_lines)
    return list(np.flatnonzero(is_content).tolist())


def kinds_of(records: Records, dialect: Dialect) -> NDArray[np.uint8]:
    """For speed, patterns are tried only on records whose first byte could start another kind."""
    kinds, is_suspect = np.full(len(records.lines), DATA, np.uint8), np.zeros(256, bool)
    is_suspect[list(b' \t\r\n"#%-' + dialect.separator.encode())] = True
    if len(suspects := np.flatnonzero(is_suspect.take(records.first_bytes))):
        texts, spaces = records.texts.take(suspects), r"[ \t]*"
        for kind, pattern in {
            MARKED: dialect.comment,
            COMMENT: rf"{dialect.comment}(?:[\x00- #%]|$)",
            EMPTY: rf'(?:[ \t{dialect.between}]|"")*{LINE_END}',
            # A database's client may rule a line under the header.
            BLANK: rf"(?:{dialect.padding or spaces}|--+(?:[+{dialect.between}]+--+)+){LINE_END}",
        }.items():
            kinds[suspects[matches(texts, pattern)]] = kind
    return kinds


def header_names(record: bytes, dialect: Dialect, width: int | None = None) -> list[str]:
    """A header may be a comment, as in `# source target`."""
    first, *rest = dialect.cells(record) or [""]
    if not re.match(dialect.comment.encode(), record):
        return [first, *rest]
    first = first.lstrip("#% \t")
    return [first, *rest] if first or len(rest) < (width or 0) else rest


class TextFile(TableFile):
    def __init__(self, source: Bytes, spec: TableSpec, first: "TextFile | None") -> None:
        """`first` is the table's first file. A later one has its columns, but may lack a header."""
        self.name, self._spec = source.name, spec
        self._stream = TextStream(source, spec.encoding)
        self._dialect = dialect = Dialect(
            spec.separator or ",", spec.quotes or "doubled", spec.comments is not False
        )
        text, is_whole = self._stream.sample()
        sample = Records.split(text, dialect, is_whole)
        top = content_of(sample, dialect, spec.skip_lines)[:MAX_TITLE_LINES]
        self.top = [Line.of(sample, at, dialect) for at in top]
        self.width: int = first.width if first else commonest_width(self.top)

        self.names, self.header_line = None, 0
        if first is None and spec.header and top:
            records_up_to_it = int(np.count_nonzero(sample.lines <= (spec.header_line or 1)))
            self._take_header(sample, records_up_to_it - 1)
        elif first and first.names:
            expected = sorted(filter(None, map(plain, first.names)))
            just_above = [top[0] - 1] if top and top[0] else []  # A header may be a comment.
            for at in just_above + top:
                names = header_names(sample.texts[at].as_py(), dialect)
                if sorted(filter(None, map(plain, names))) == expected:
                    self._take_header(sample, at)
                    break
        self._piece_bytes = max(TEXT_BYTES, TEXT_BYTES_PER_COLUMN * (self.width - 1000))

    def estimate_rows(self) -> float:
        rows = 0
        for position, records in self._stream.records(self._dialect, COUNTED_BYTES // 8):
            if position >= COUNTED_BYTES:
                return rows / self._stream.share_of_lines(position)
            rows += len(self._rows(records, Counter()))
        return rows

    def reader_bytes(self, positions: Sequence[int]) -> int:
        """The worst case is one-digit fields: each has an offset, and parsing copies them."""
        return 24 * self._piece_bytes + 2000 * self.width

    def pieces(
        self, segment: Segment, positions: Sequence[int], is_sample: bool = False
    ) -> Iterator[Piece]:
        for _, records in self._stream.records(self._dialect, self._piece_bytes, *segment[:2]):
            if len(rows := self._rows(records, Counter())):
                yield rows

    def scan(self) -> Scan:
        scan = Scan()
        pieces = self._stream.records(self._dialect, self._piece_bytes)
        for index, (position, records) in enumerate(pieces):
            if not index or (self._stream.is_seekable and not index % PIECES_PER_SEGMENT):
                scan.segments.append(Segment(position, int(records.lines[0]), 0))
            rows = scan.segments[-1].rows + len(self._rows(records, scan.skipped))
            scan.segments[-1] = scan.segments[-1]._replace(rows=rows)
        return scan

    def _take_header(self, sample: Records, record: int) -> None:
        self._header = header_names(sample.texts[record].as_py(), self._dialect, self.width)
        self.names = [""] * bool(self._spec.row_names) + self._header
        self.width, self.header_line = len(self.names), int(sample.lines[record])

    def _rows(self, records: Records, skipped: Counter[str]) -> TextPiece:
        kinds, lines = kinds_of(records, self._dialect), records.lines
        last_title = max(self.header_line, self._spec.skip_lines)
        if malformed := [line for line in records.malformed if line > last_title]:
            raise RowError(
                f"{self.name}, line {malformed[0]}: a quote is not closed, or text follows it",
                "Mend the line. Or, in dataset.yaml, say `quotes: none` if quotes are plain "
                "characters here, or `quotes: backslash` if they are escaped as Spark does.",
            )
        is_body = lines > last_title
        is_row = is_body & (kinds == DATA)
        if not is_row.all():
            is_unclear = is_body & (kinds == MARKED) & (self._spec.comments is not True)
            for at in np.flatnonzero(is_unclear):
                if len(cells := self._dialect.cells(records.texts[at].as_py())) == self.width:
                    raise RowError(
                        f"{self.name}, line {lines[at]}: "
                        f"{show(self._dialect.separator.join(cells))} could be a comment, or a row",
                        "Say `comments: true` or `comments: false` in dataset.yaml.",
                    )
            is_row |= is_body & (kinds == EMPTY) & self.keeps_empty_rows
            left = kinds[~is_row & (lines != self.header_line)]
            for kind, count in Counter(left.tolist()).items():
                skipped[("title", "blank", "blank", "comment", "comment")[kind]] += count
        if repeats := [at for at in self._repeated_headers(records) if is_row[at]]:
            is_row[repeats] = False
            skipped["repeated header"] += len(repeats)
        texts = records.texts
        if not is_row.all():
            lines, texts = lines[is_row], texts.filter(is_row)
        return TextPiece(self.name, lines, texts, self._dialect, self.width)

    def _repeated_headers(self, records: Records) -> list[int]:
        """The records that repeat the header, as happens where files were joined end to end."""
        # With one column, or names that are numbers, a row could be the same as the header.
        if not self.names or self.width < 2 or "".join(self.names).isdigit():
            return []
        first = self._header[0]
        is_suspect = (records.first_bytes == ord(" ")) | (records.first_bytes == ord('"'))
        if (records.first_bytes == (first + self._dialect.separator).encode()[0]).any():
            is_suspect |= np.asarray(pc.starts_with(records.texts, first))
        suspects = np.flatnonzero(is_suspect)
        escaped = "".join(rf"\x{byte:02x}" for byte in first.encode())
        start = rf' *"?{escaped}"? *[{self._dialect.between}]'
        same = suspects[matches(records.texts.take(suspects), start)] if len(suspects) else suspects
        cells = self._dialect.cells
        return [at for at in same.tolist() if cells(records.texts[at].as_py()) == self._header]
