"""A Parquet file, read a batch of rows at a time, however large its row groups are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline.sources.archives import Bytes, DamagedFileError
from pipeline.sources.tables.rows import Rows, Run, Scan, TableFile

BATCH_VALUES = 1 << 20
MAX_BATCH_ROWS = 1 << 16
BUFFER_BYTES = 1 << 16
# A column's reader holds a page, packed and unpacked, and its dictionary.
COLUMN_BYTES = 4 << 20


@dataclass(frozen=True)
class BatchRows(Rows):
    columns: Mapping[int, pa.Array]

    def _sliced(self, rows: slice) -> dict[str, Any]:
        return {"columns": {position: cells[rows] for position, cells in self.columns.items()}}

    def _column(self, position: int) -> pa.Array:
        cells = self.columns[position]
        return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _index_ranges(pandas: Any, rows: int) -> dict[str, range]:
    """pandas keeps an index that is a range, such as ids from 1 to n, in the metadata alone."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (pandas or {}).get("index_columns", [])
        if isinstance(index, dict) and index["name"] is not None
    }
    # A file that was cut from a larger table can carry that one's metadata.
    columns = {column["name"] for column in (pandas or {}).get("columns", [])}
    return {name: own for name, own in ranges.items() if len(own) == rows and name not in columns}


class ParquetFile(TableFile):
    def __init__(self, source: Bytes) -> None:
        self.name, self._source = source.name, source
        with self._explained():
            file = pyarrow.parquet.ParquetFile(source.open())
            self._metadata, self._names = file.metadata, list(file.schema_arrow.names)
            self._ranges = _index_ranges(file.schema_arrow.pandas_metadata, file.metadata.num_rows)
        self.names = [*self._names, *self._ranges]
        self.width = len(self.names)
        groups = [self._metadata.row_group(g) for g in range(self._metadata.num_row_groups)]
        self._group_rows = [group.num_rows for group in groups]
        largest = max(groups, key=lambda group: group.total_byte_size, default=None)
        chunks = [largest.column(c) for c in range(largest.num_columns)] if largest else []
        row_values = sum(chunk.num_values for chunk in chunks) / max(*self._group_rows, 1, 1)
        self._batch_rows = int(min(max(BATCH_VALUES / max(row_values, 1), 1), MAX_BATCH_ROWS))
        self.reader_bytes = 48 * BATCH_VALUES + sum(
            min(2 * chunk.total_uncompressed_size, COLUMN_BYTES) + BUFFER_BYTES for chunk in chunks
        )

    def pieces(self, run: Run | None, positions: Sequence[int]) -> Iterator[Rows]:
        first_group, place, _ = run or Run(0, 1, 0)
        with self._explained():
            file = pyarrow.parquet.ParquetFile(
                self._source.open(),
                metadata=self._metadata,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # Arrow matches names by their dotted prefixes, so it may give more than is asked for.
            every = [*self._names, *self._ranges]
            wanted = {position: every[position] for position in positions}
            names = [name for name in wanted.values() if name not in self._ranges] or self._names[
                :1
            ]
            for group in range(first_group, len(self._group_rows)):
                for batch in file.iter_batches(self._batch_rows, [group], names, use_threads=False):
                    found = dict(zip(batch.schema.names, batch.columns, strict=True))
                    places = np.arange(place, place + len(batch))
                    for name, index in self._ranges.items():
                        found[name] = pa.array(index.start + (places - 1) * index.step)
                    yield BatchRows(self.name, places, {at: found[n] for at, n in wanted.items()})
                    place += len(batch)

    def scan(self) -> Scan:
        firsts = np.cumsum([1, *self._group_rows]).tolist()
        return Scan([Run(g, firsts[g], rows) for g, rows in enumerate(self._group_rows)])

    def estimate_rows(self) -> float:
        return sum(self._group_rows)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports damage as an OSError too, but one with no error number.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            cause = str(error).splitlines()[0].rstrip(".")
            raise DamagedFileError(self.name, f"is cut off or damaged ({cause})") from error
