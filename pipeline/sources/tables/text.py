"""A file of delimited text. Each of its lines is a row, is counted as skipped, or is an error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels.text import BAD_QUOTE, BLANK, COMMENT, DATA, EMPTY, MARKED
from pipeline.sources.archives import Bytes
from pipeline.sources.tables import records as text_records
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.dialect import find_dialect
from pipeline.sources.tables.header import Clues, Head, HeadFinder
from pipeline.sources.tables.records import MAX_RECORD_BYTES, Dialect, Records, TextStream
from pipeline.sources.tables.rows import Rows, Run, Scan, TableFile

SAMPLE_BYTES = 1 << 19
SAMPLE_LINES = 30
PIECES_PER_RUN = 4


@dataclass(frozen=True)
class TextRows(Rows):
    fields: pa.Array
    starts: NDArray[np.int32]  # Each row's first field.

    def _sliced(self, rows: slice) -> dict[str, Any]:
        return {"starts": self.starts[rows]}

    def _column(self, position: int) -> pa.Array:
        return self.fields.take(self.starts + position)

    def _block(self, positions: NDArray[np.int64]) -> pa.Array:
        return self.fields.take((self.starts[:, None] + positions.astype(np.int32)).ravel())

    def place(self, row: int) -> str:
        return f"{self.file}, line {self.places[row]}"


class TextFile(TableFile):
    def __init__(
        self, source: Bytes, spec: TableSpec, clues: Clues, first: "TextFile | None"
    ) -> None:
        """A table's later files are read as its `first` is."""
        self.name, self._spec = source.name, spec
        self._stream = TextStream(source, spec.encoding)
        size_bytes = SAMPLE_BYTES
        text, share = self._stream.sample(size_bytes)
        while share < 1 and len(text.splitlines()) < SAMPLE_LINES and size_bytes < MAX_RECORD_BYTES:
            text, share = self._stream.sample(size_bytes := 4 * size_bytes)
        if not text and share < 1:
            raise InputError(f"{self.name}, line 1: the line is over 8 MiB, the limit.")

        self._dialect: Dialect = (
            first._dialect if first else find_dialect(self.name, text, share == 1, spec)
        )
        self.separator = self._dialect.separator
        sample = Records.split(text, self._dialect, share == 1)
        finder = HeadFinder(self.name, sample, self._dialect, spec, clues)
        self._head: Head = finder.later_file(first._head) if first else finder.first_file()
        self.names, self.width = self._head.names, self._head.width
        if not self.width and share < 1:
            raise InputError(
                f"{self.name} has no whole row in its first {len(text):,} bytes. Look for a "
                "quote that is never closed."
            )
        is_row = sample.lines >= self._head.first_line
        self._estimated_rows = np.count_nonzero(is_row & (sample.kinds == DATA)) / share
        titles = np.flatnonzero(~is_row & (sample.kinds == DATA))
        titles = titles[sample.lines[titles] != self._head.header_line]
        self._title = sample.show(titles[0], self._dialect) if len(titles) else None
        # A piece of one-digit fields, with their offsets, and all that parsing them copies.
        self.reader_bytes = 40 * (text_records.TEXT_BYTES + len(text) // max(len(sample.lines), 1))

    @property
    def details(self) -> Mapping[str, str]:
        return {"title": self._title} if self._title else {}

    def estimate_rows(self) -> float:
        return self._estimated_rows

    def pieces(self, run: Run | None, positions: Sequence[int]) -> Iterator[Rows]:
        position, line, _ = run or Run(0, 1, 0)
        for _, records in self._stream.records(self._dialect, position, line):
            if len(rows := self._rows(records, Counter())):
                yield rows

    def scan(self) -> Scan:
        scan = Scan()
        for index, (position, records) in enumerate(self._stream.records(self._dialect, 0, 1)):
            if not index or (self._stream.is_seekable and not index % PIECES_PER_RUN):
                line = records.lines[0] if len(records.lines) else records.next_line
                scan.runs.append(Run(position, int(line), 0))
            rows = scan.runs[-1].rows + len(self._rows(records, scan.skipped))
            scan.runs[-1] = scan.runs[-1]._replace(rows=rows)
        return scan

    def _rows(self, records: Records, skipped: Counter[str]) -> TextRows:
        kinds, fits = records.kinds, records.widths == self.width
        is_body = records.lines >= self._head.first_line
        is_row = is_body & fits & ((kinds == DATA) | (kinds == EMPTY) & self.keeps_empty_rows)
        if not is_row.all():
            is_header = records.lines == self._head.header_line
            is_blank = ~is_row & np.isin(kinds, (BLANK, EMPTY))
            is_comment = ~is_header & np.isin(kinds, (COMMENT, MARKED))
            is_doubtful = is_body & fits & (kinds == MARKED) & (not self._spec.comments)
            if (wrong := is_doubtful | is_body & ~(is_row | is_blank | is_comment)).any():
                raise self._error(records, int(wrong.argmax()))
            is_title = ~(is_body | is_header | is_blank | is_comment)
            for kind, lines in {
                "blank": is_blank,
                "comment": is_comment,
                "title": is_title,
            }.items():
                skipped[kind] += int(np.count_nonzero(lines))
        if repeats := self._repeated_headers(records, is_row):
            is_row[repeats] = False
            skipped["repeated header"] += len(repeats)
        return TextRows(self.name, records.lines[is_row], records.fields, records.starts[is_row])

    def _repeated_headers(self, records: Records, is_row: NDArray[np.bool_]) -> list[int]:
        """Files that were joined end to end have one for each."""
        # With one column, or names that are numbers, a row could be the same as the header.
        words = [at for at, name in enumerate(self.names or []) if name and not name.isdigit()]
        if not self.names or self.width < 2 or not words:
            return []
        rows = np.flatnonzero(is_row)
        cells = records.fields.take(records.starts[rows] + words[0])
        same = rows[pc.equal(cells, self.names[words[0]]).to_numpy(zero_copy_only=False)]
        return [int(row) for row in same if records.cells(row) == self.names]

    def _error(self, records: Records, record: int) -> InputError:
        text = records.show(record, self._dialect)
        if records.kinds[record] == BAD_QUOTE:
            problem = (
                f"a quote is not closed, or text follows it, in {text}. Mend the line. Or, in "
                "dataset.yaml, say `quotes: none` if quotes are plain characters here, or "
                "`quotes: backslash` if they are escaped as Spark does"
            )
        elif records.kinds[record] == MARKED:
            problem = (
                f"{text} could be a comment, or a row that starts with "
                f"{show(records.cells(record)[0])}. Say `comments: true` or `comments: false` in "
                "dataset.yaml"
            )
        else:
            count = int(records.widths[record])
            problem = (
                f"{text} has {count} field{'s' * (count != 1)}, and the table has {self.width}"
            )
        return InputError(f"{self.name}, line {records.lines[record]}: {problem}.")
