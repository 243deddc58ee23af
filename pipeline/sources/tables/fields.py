"""Records of text, cut into fields by Arrow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from hopmill.wording import show
from pipeline.sources.base import RowError
from pipeline.sources.tables.cells import text_buffers
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.records import (
    INSIDE_QUOTES,
    LINE_END,
    WHITESPACE,
    Dialect,
    holds,
    matches,
)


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
