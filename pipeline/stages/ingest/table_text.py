"""Counts the rows of a user's own tables, and stores their ids, labels and split names as text."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from hopmill.errors import InputError
from pipeline.engine.arrays import (
    ArrayLayout,
    ChunkRecord,
    StoredArray,
    ceil_div,
    floor_power_of_two,
)
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, Work, units
from pipeline.sources.tables.cells import id_cells, is_integer_id, label_cells
from pipeline.sources.tables.infer.header import Head
from pipeline.sources.tables.names import MASKS
from pipeline.sources.tables.pieces import Segment
from pipeline.sources.tables.schema import Columns, Schema
from pipeline.sources.tables.text import TextFile
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.nodes import numbered_ids
from pipeline.stages.ingest.stored_text import IDS, StoredText

MAX_SCAN_UNITS = 64
CHUNK_BYTES_PER_TEXT_ROW = 128


class TableText:
    def __init__(self, schema: Schema, build: Build, chunk_bytes: int, is_regression: bool) -> None:
        self._schema, self._build, self._is_regression = schema, build, is_regression
        self.block_rows = floor_power_of_two(chunk_bytes / CHUNK_BYTES_PER_TEXT_ROW)
        self.work_bytes = max(map(self._work_bytes, schema.tables))
        self.skipped: dict[str, Counter[str]] = {}  # Each table's lines that are no rows, by kind.
        self._text: dict[tuple[str, str], StoredText] = {}

    def of(self, columns: Columns, role: str) -> StoredText | None:
        return self._text.get((columns.key, role))

    @property
    def arrays(self) -> list[StoredArray]:
        return [array for text in self._text.values() for array in text.arrays]

    def phases(self) -> Phases[None]:
        schema = self._schema
        yield from self._count_rows(schema.node_tables, "counting the nodes")
        # One thread counts a file of edges, so the others store the ids meanwhile.
        beside = [
            w
            for at, each in enumerate(schema.types)
            for c in each.tables
            for w in self._work(at, c)
        ]
        edges = [relation.columns for relation in schema.relations]
        yield from self._count_rows(edges, "counting the edges", beside)

    def _text_columns(self, columns: Columns) -> dict[str, int]:
        """Those that hold names, and not numbers."""
        found = {role: columns.find(role) for role in ("id", "label", "split")}
        if columns.table.is_array or {*found["split"]} & {*columns.named(MASKS)}:
            del found["split"]
        if self._is_regression:
            del found["label"]
        return {role: indices[0] for role, indices in found.items() if len(indices) == 1}

    def _work_bytes(self, columns: Columns) -> int:
        """A file's reader, and a block of cells in pieces, joined, and as hashes."""
        indices = columns.ends or list(self._text_columns(columns).values())
        sampled = map(columns.sample.cells, indices)
        row_bytes = sum(64 + 4 * cells.nbytes // max(len(cells), 1) for cells in sampled)
        return columns.table.reader_bytes(indices) + row_bytes * self.block_rows

    def _count_rows(
        self, tables: list[Columns], title: str, beside: Sequence[Work] = ()
    ) -> Phases[None]:
        scans: dict[Columns, list[Work]] = {}
        for columns in tables:
            files = range(len(columns.table.parts))
            size = ceil_div(len(files), MAX_SCAN_UNITS)
            scans[columns] = units(
                f"scan-{columns.key}", files[::size], partial(_scan, columns, size)
            )
        work = [*beside, *(scan for each in scans.values() for scan in each)]
        yield Phase(title, work, Memory(work_bytes=self.work_bytes), writes=self.arrays)
        for columns, each in scans.items():
            counts = [self._build.found(scan.units[0]) for scan in each]
            by_file = (segments for found in counts for segments in found["runs"])
            columns.table.set_segments([[Segment(*each) for each in found] for found in by_file])
            self.skipped[columns.key] = sum((Counter(c["skipped"]) for c in counts), Counter())

    def _work(self, node_type: int, columns: Columns) -> list[Work]:
        rows, block_rows = columns.table.rows, self.block_rows
        # Opening a file costs as much as many rows do, so many files make for more blocks.
        if len(columns.table.parts) > MAX_SCAN_UNITS:
            block_rows = min(block_rows, floor_power_of_two(rows / 8))
        layout = ArrayLayout(dtype="uint8", rows=rows, block_rows=block_rows)
        is_listing = columns is self._schema.types[node_type].listing
        roles = set(self._text_columns(columns))
        if is_listing and self._schema.first_id(node_type):
            roles.add("id")
        for role in sorted(roles):
            name = IDS if is_listing and role == "id" and not node_type else f"{columns.key}-{role}"
            text = StoredText.new(self._build, name, layout.blocks, block_rows)
            self._text[columns.key, role] = text
        if not (rows and roles):
            return []
        store = partial(self._store_block, node_type, columns, layout)
        return block_units(f"text-{columns.key}", columns.table.stream, layout, store)

    def _store_block(
        self, node_type: int, columns: Columns, layout: ArrayLayout, block: int
    ) -> Receipt:
        wanted, bounds, text_ids = self._text_columns(columns), layout.bounds(block), False
        pieces: dict[str, list[pa.Array]] = {role: [] for role in wanted}
        for rows in columns.table.read(*bounds, indices := list(wanted.values())):
            for role, cells in zip(wanted, rows.columns(indices), strict=True):
                pieces[role].append((id_cells if role == "id" else label_cells)(rows, cells))
                if role == "id" and columns is self._schema.types[node_type].listing:
                    text_ids |= not node_type and not is_integer_id(cells.type)
                    if (row := pc.index(pieces[role][-1], "").as_py()) >= 0:
                        raise InputError(f"{rows.place(row)}: the id is empty.")
        if (columns.key, "id") in self._text and "id" not in wanted:
            first_id = self._schema.first_id(node_type)
            pieces["id"] = [numbered_ids(*(first_id + row for row in bounds))]
        chunks: dict[str, ChunkRecord] = {}
        for role, cells in pieces.items():
            what = columns.show(columns.find(role))
            chunks |= self._text[columns.key, role].write(block, pa.concat_arrays(cells), what)
        return Receipt(chunks=chunks, found={"text_ids": text_ids})


def _scan(columns: Columns, count: int, first: int) -> Receipt:
    """Count the rows of each of so many files, and check that it has the table's columns."""
    table, scans = columns.table, []
    for index in range(len(table.parts))[first:][:count]:
        file = table.file(index)
        if index and isinstance(file, TextFile) and isinstance(table.first, TextFile):
            Head.check_later(file, table.first, columns.kind, columns.spec)
        table.layout(file, table.parts[index])
        table.parts[index].file.check()
        scans.append(file.scan())
    skipped = sum((scan.skipped for scan in scans), Counter[str]())
    return Receipt(found={"runs": [scan.segments for scan in scans], "skipped": skipped})
