"""A Parquet file, read a batch of rows at a time, however large its row groups are."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from pipeline.sources.archives import Bytes, DamagedFileError
from pipeline.sources.tables.cells import is_spark_vector
from pipeline.sources.tables.pieces import Piece, Scan, Segment, TableFile

BATCH_BYTES = 1 << 23
# Each column of a batch has a fixed cost, so a very wide table's batches may be this much larger.
BATCH_BYTES_PER_COLUMN = 1 << 11
MAX_BATCH_ROWS = 1 << 16
SAMPLE_BATCH_ROWS = 256  # Few, as repeated text takes far more memory than the metadata says.
BUFFER_BYTES = 1 << 20
# A column's reader holds a page, packed and unpacked, and its dictionary.
COLUMN_BYTES = 4 << 20
COLUMN_OVERHEAD_BYTES = 1 << 13


@dataclass(frozen=True)
class ParquetPiece(Piece):
    # For each position in the file: the batch's column, and then the fields to follow in structs.
    in_batch: Mapping[int, list[int]]

    def _columns(self, positions: list[int]) -> list[pa.Array]:
        columns = []
        for at, *inside in map(self.in_batch.__getitem__, positions):
            cells = self.content.column(at)
            columns.append(_plain(pc.struct_field(cells, inside) if inside else cells))
        return columns

    def _matrix(self, positions: list[int]) -> NDArray[Any] | None:
        batch = self.content.select([self.in_batch[position][0] for position in positions])
        try:
            return np.asarray(batch.to_tensor(null_to_nan=True))
        except (pa.ArrowTypeError, pa.ArrowNotImplementedError):
            return None


def _plain(cells: pa.Array) -> pa.Array:
    if isinstance(cells, pa.ExtensionArray) and cells.type != pa.uuid():
        return cells.storage
    return cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells


class _Column(NamedTuple):
    name: str
    outermost: str  # The name of the struct that it is in, or else its own.
    inside: list[int]  # The fields to follow from the outermost struct.
    kind: pa.DataType


def _columns_of(field: pa.Field) -> Iterator[_Column]:
    """A struct's fields are columns of their own, named as in SQL."""
    if not pa.types.is_struct(field.type) or is_spark_vector(field.type):
        yield _Column(field.name, field.name, [], field.type)
        return
    for at, child in enumerate(field.type):
        for name, _, inside, kind in _columns_of(child):
            yield _Column(f"{field.name}.{name}", field.name, [at, *inside], kind)


def _index_ranges(metadata: Any) -> dict[str, range]:
    """pandas keeps an index that is a range, such as ids from 1 to n, in the metadata alone."""
    pandas = json.loads((metadata.metadata or {}).get(b"pandas", "{}"))
    return {
        str(index["name"]): numbers
        for index in pandas.get("index_columns", [])
        if isinstance(index, dict) and index["name"] is not None
        # A file that was cut from a larger table can carry that one's metadata.
        if len(numbers := range(index["start"], index["stop"], index["step"])) == metadata.num_rows
        if all(column["name"] != index["name"] for column in pandas.get("columns", []))
    }


class ParquetFile(TableFile):
    names: list[str]
    _paths: list[list[str]]
    _columns: list[_Column]

    def __init__(self, source: Bytes, first: TableFile | None) -> None:
        self.name, self._source = source.name, source
        # Arrow reads a buffer without Python's help, which matters for thousands of small files.
        is_small = source.size <= BUFFER_BYTES
        self._whole = pa.py_buffer(source.exactly().read(0, source.size)) if is_small else None
        with self._explained():
            self._file = file = self._open(None, is_scattered=not is_small)
            self._ranges = _index_ranges(file.metadata)
        self._unused = [file] if is_small else []  # An open reader, for the first call of `pieces`.
        if isinstance(first, ParquetFile) and self._is_like(first):  # Listing columns is slow.
            self._paths, self._columns, self.names = first._paths, first._columns, first.names
        else:
            fields = [*file.schema_arrow, *(pa.field(name, pa.int64()) for name in self._ranges)]
            self._columns = [column for field in fields for column in _columns_of(field)]
            self._paths, self.names = file.reader.column_paths, [c.name for c in self._columns]
        self.width = len(self.names)
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        self._group_rows = [group.num_rows for group in groups]
        self._largest = max(groups, key=lambda group: group.total_byte_size, default=None)

    @property
    def types(self) -> dict[int, pa.DataType]:
        return {position: column.kind for position, column in enumerate(self._columns)}

    def pieces(
        self, segment: Segment, positions: Sequence[int], is_sample: bool = False
    ) -> Iterator[Piece]:
        is_one_batch = self._whole is not None and sum(self._group_rows) <= SAMPLE_BATCH_ROWS
        chunks, place = [] if is_one_batch else self._chunks(positions), segment.first_place
        wanted = {position: self._columns[position] for position in positions}
        outermost = dict.fromkeys(column.outermost for column in wanted.values())
        stored = [name for name in outermost if name not in self._ranges] or self._paths[0][:1]
        group_bytes = sum(max(size_bytes, 8 * values) for size_bytes, values in chunks)
        batch_rows = _batch_bytes(len(chunks)) * max([*self._group_rows, 1]) // (group_bytes + 1)
        batch_rows = min(max(batch_rows, 1), SAMPLE_BATCH_ROWS if is_sample else MAX_BATCH_ROWS)
        # Arrow reads small column chunks whole and in order. It reads large ones side by side, a
        # buffer at a time. Fetching ahead of those scattered reads would fetch bytes twice.
        is_scattered = sum(size_bytes for size_bytes, _ in chunks) > len(chunks) * BUFFER_BYTES // 4
        with self._explained():
            try:
                file = self._unused.pop()
            except IndexError:
                file = self._open(self._file.metadata, is_scattered)
            for group in range(segment.start, len(self._group_rows)):
                in_batch: dict[int, list[int]] = {}
                for batch in file.iter_batches(batch_rows, [group], stored, use_threads=False):
                    places = np.arange(place, place + len(batch))
                    for name, index in self._ranges.items():
                        numbers = pa.array(index.start + (places - 1) * index.step)
                        batch = batch.append_column(name, numbers)
                    if not in_batch:  # Arrow matches dotted prefixes, and so may give more.
                        found = {name: at for at, name in enumerate(batch.schema.names)}
                        in_batch = {at: [found[c.outermost], *c.inside] for at, c in wanted.items()}
                    yield ParquetPiece(self.name, places, batch, in_batch)
                    place += len(batch)

    def reader_bytes(self, positions: Sequence[int]) -> int:
        sizes = [size_bytes for size_bytes, _ in self._chunks(positions)]
        pages = sum(min(2 * size, COLUMN_BYTES) + COLUMN_OVERHEAD_BYTES for size in sizes)
        return 6 * _batch_bytes(len(sizes)) + pages

    def scan(self) -> Scan:
        firsts = np.cumsum([1, *self._group_rows]).tolist()
        return Scan([Segment(g, firsts[g], rows) for g, rows in enumerate(self._group_rows)])

    def _is_like(self, other: "ParquetFile") -> bool:
        has_same_ranges = self._ranges.keys() == other._ranges.keys()
        return has_same_ranges and self._file.schema.equals(other._file.schema)

    def _open(self, metadata: Any, is_scattered: bool) -> Any:
        source = self._source.exactly() if is_scattered else self._source
        return pyarrow.parquet.ParquetFile(
            self._whole or source.open(1 if is_scattered else BUFFER_BYTES),
            metadata=metadata,
            buffer_size=BUFFER_BYTES * is_scattered,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def _chunks(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        """The bytes and the number of values of these columns' chunks in the largest row group."""
        names = {self._columns[position].outermost for position in positions}
        leaves = [leaf for leaf, path in enumerate(self._paths) if path[0] in names]
        chunks = map(self._largest.column, leaves) if self._largest else ()
        return [(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            # Arrow reports damage as an OSError too, but one with no error number.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            cause = str(error).splitlines()[0].rstrip(".")
            raise DamagedFileError(self.name, f"is cut off or damaged ({cause})") from error


def _batch_bytes(columns: int) -> int:
    return max(BATCH_BYTES, BATCH_BYTES_PER_COLUMN * columns)
