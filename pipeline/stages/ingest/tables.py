"""From a user's own tables to a graph of numbered nodes.

The files' rows are counted. Their ids, labels and split names are stored as text, the ids indexed
and the classes listed. Then tables that name their nodes by id are put into the nodes' order.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, ceil_div, floor_power_of_two
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, Plan, Work, unit, units
from pipeline.sources.base import Classes, GraphShape, RawGraph, Table
from pipeline.sources.tables.cells import id_cells, is_integer_id, label_cells
from pipeline.sources.tables.infer.header import Head
from pipeline.sources.tables.labels import LabelScheme, find_scheme, split_codes
from pipeline.sources.tables.names import MASKS
from pipeline.sources.tables.pieces import Segment
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.source import TableSource
from pipeline.sources.tables.text import TextFile
from pipeline.stages.base import Context
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest import signs
from pipeline.stages.ingest.blocks import MAX_CLASSES, block_units
from pipeline.stages.ingest.columns import (
    ColumnTable,
    Joined,
    decoded,
    endpoint_nodes,
    numbers,
    split_from_masks,
)
from pipeline.stages.ingest.nodes import EdgeIds, Nodes, index_bytes, numbered_ids
from pipeline.stages.ingest.reading import describe_reading
from pipeline.stages.ingest.stored_text import IDS, StoredText
from pipeline.stages.ingested import Ingested

MAX_SCAN_UNITS = 64
CHUNK_BYTES_PER_TEXT_ROW = 128
MAX_DISTINCT_LABEL_CELLS = 1_000_000
LABEL_CELL_BYTES = 400  # Of each distinct one, in the dictionaries that find the classes.
JOINED_BYTES_PER_ROW = 52  # Its id, its node and its number, beside its values.
CORE_SECONDS_PER_CELL = 1.2e-7


def _text_columns(columns: Columns) -> dict[str, int]:
    """Those that hold names, and not numbers."""
    found = {role: columns.find(role) for role in ("id", "label", "split")}
    if columns.table.is_array or {*found["split"]} & {*columns.named(MASKS)}:
        del found["split"]
    return {role: indices[0] for role, indices in found.items() if len(indices) == 1}


class TableIngest:
    nodes: Nodes

    def __init__(self, source: TableSource, build: Build, context: Context, may_drop: bool) -> None:
        self._schema, self._description, self._build = source.schema, source.description, build
        self._array = source.feature_array
        self._budget, self._may_drop = context.budget, may_drop
        self._needs_two_classes = context.like is None  # An export that is only scored does not.
        # The estimated counts size these units. They come from the files, and so never vary.
        self._estimate = Geometry(source.shape, int(context.config.store.chunk_bytes))
        self._text_rows = floor_power_of_two(self._estimate.chunk_bytes / CHUNK_BYTES_PER_TEXT_ROW)
        self._work_bytes = max(map(self._text_bytes, self._schema.tables))
        self._text: dict[tuple[str, str], StoredText] = {}
        self._joined: list[Joined] = []
        self._skipped: dict[str, Counter[str]] = {}

    def phases(self) -> Phases[RawGraph]:
        schema = self._schema
        yield from self._count_rows(schema.node_tables, "counting the nodes")
        # One thread counts a file of edges, so the others store the ids meanwhile.
        yield from self._count_rows([schema.edges], "counting the edges", self._text_work())
        yield from self._find_nodes()
        labels, classes = yield from self._labels()
        given = [(c, numbers(c, "features")) for c in schema.node_tables if c.find("features")]
        features = [self._by_node("features", *pair) for pair in given]
        if len(features) == 1 and self._is_whole_array(features[0]):
            features = [self._array or features[0]]
        split = self._split()

        held_bytes = index_bytes(self.nodes.count)
        work = [each for joined in self._joined for each in joined.work(self._may_drop)]
        writes = [array for joined in self._joined for array in joined.arrays]
        work_bytes = self._work_bytes + max((each.work_bytes for each in self._joined), default=0)
        yield Phase("matching rows to nodes", work, Memory(held_bytes, work_bytes), writes=writes)

        names = [name for _, table in given for name in table.names]
        if len(set(names)) < len(names):  # Such as two arrays, whose columns are both x0 onwards.
            names = [f"{columns.key}.{name}" for columns, table in given for name in table.names]
        nodes, label_columns = self.nodes.count, labels.columns if labels else 1
        return RawGraph(
            GraphShape(nodes, schema.edges.table.rows, len(names), nodes, label_columns),
            endpoint_nodes(schema.edges, self.nodes, self._may_drop),
            features,
            labels,
            split,
            counts_from=self.nodes.origin,
            feature_names=names,
            classes=classes,
            held_bytes=held_bytes,
            id_hashes=self.nodes.hashes,
        )

    def finish(self, graph: RawGraph) -> Phases[dict[str, Any]]:
        """Look the stored graph over, free what is used up, and return the fields to add."""
        build, nodes = self._build, self.nodes
        check = unit("signs-edges", partial(signs.check_edges, nodes, self._schema.edges, build))
        marking_bytes = 3 * nodes.count + self._estimate.chunk_bytes  # Of the nodes at each end.
        memory = Memory(graph.held_bytes, max(self._work_bytes, marking_bytes))
        scratch = [array for text in self._text.values() for array in text.arrays]
        scratch += [array for joined in self._joined for array in joined.arrays]
        frees = [array for array in scratch if array.is_scratch]
        yield Phase("checking the edges", [check], memory, [build.array("edges")], frees=frees)
        # Only the files' own types can say that ids are integers. In text, 007 is not 7.
        id_type = "string" if build.total("text_ids") else "int64"
        reading = describe_reading(self._schema, graph, build, self._skipped)
        return {"id_type": id_type if nodes.ids else None, "reading": reading}

    def forecast(self, storing: Phases[Ingested]) -> Phases[Ingested]:
        """Those phases with the readers' memory, after one that stands for all of this class's."""
        schema, shape, build = self._schema, self._estimate.shape, self._build
        blocks = ceil_div(shape.nodes if schema.nodes else shape.edges, self._text_rows)
        ids, cells = (
            StoredText.new(build, name, blocks, ceil_div(shape.nodes, blocks)).arrays
            for name in (IDS, "labels-and-split")
        )
        joined = [columns for columns in schema.node_tables[1:] if columns.id is not None]
        values = sum(each.length or 1 for columns in joined for each in columns.numbers("features"))
        joined_bytes = shape.nodes * (len(joined) * JOINED_BYTES_PER_ROW + 8 * values)
        scratch = [
            *cells,
            build.new_scratch("joined", ArrayLayout.whole("uint8", joined_bytes + 1)),
        ]
        with_features = [columns for columns in schema.node_tables if columns.find("features")]
        reader_bytes = sum(each.table.reader_bytes(each.find("features")) for each in with_features)

        work = units("text", range(blocks + len(schema.tables) + 3), lambda _: Receipt())
        seconds = (2 * shape.edges + shape.nodes * (shape.features + 2)) * CORE_SECONDS_PER_CELL
        yield Phase("text", work, Memory(), writes=[*ids, *scratch], core_seconds=seconds)
        for phase in (plan := Plan(storing)):
            shared_bytes = phase.memory.shared_bytes + index_bytes(shape.nodes)
            work_bytes = phase.memory.most_work_bytes + max(reader_bytes, self._work_bytes)
            yield replace(phase, memory=Memory(shared_bytes, work_bytes))
        yield Phase("checking", [], Memory(), frees=scratch)
        return plan.value

    def _is_whole_array(self, features: Table) -> bool:
        """Then it can be read with no conversion, and perhaps in place."""
        return (
            self._array is not None
            and isinstance(features, ColumnTable)
            and features.name == self._array.name
            and [*features.indices] == [*range(self._array.columns)]
        )

    def _text_bytes(self, columns: Columns) -> int:
        """A file's reader, and a block of cells in pieces, joined, and as hashes."""
        indices = columns.ends or list(_text_columns(columns).values())
        sampled = map(columns.sample.cells, indices)
        row_bytes = sum(64 + 4 * cells.nbytes // max(len(cells), 1) for cells in sampled)
        return columns.table.reader_bytes(indices) + row_bytes * self._text_rows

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
        writes = [array for text in self._text.values() for array in text.arrays]
        yield Phase(title, work, Memory(work_bytes=self._work_bytes), writes=writes)
        for columns, each in scans.items():
            counts = [self._build.found(scan.units[0]) for scan in each]
            by_file = (segments for found in counts for segments in found["runs"])
            columns.table.set_segments([[Segment(*each) for each in found] for found in by_file])
            self._skipped[columns.key] = sum((Counter(c["skipped"]) for c in counts), Counter())

    def _text_work(self) -> list[Work]:
        work = []
        for columns in self._schema.node_tables:
            rows, block_rows = columns.table.rows, self._text_rows
            # Opening a file costs as much as many rows do, so many files make for more blocks.
            if len(columns.table.parts) > MAX_SCAN_UNITS:
                block_rows = min(block_rows, floor_power_of_two(rows / 8))
            layout = ArrayLayout(dtype="uint8", rows=rows, block_rows=block_rows)
            is_listing = columns is self._schema.nodes
            roles = set(_text_columns(columns))
            if is_listing and self._first_id > 0:
                roles.add("id")
            for role in sorted(roles):
                name = IDS if is_listing and role == "id" else f"{columns.key}-{role}"
                text = StoredText.new(self._build, name, layout.blocks, block_rows)
                self._text[columns.key, role] = text
            if rows and roles:
                store = partial(self._store_block, columns, layout)
                work += block_units(f"text-{columns.key}", columns.table.stream, layout, store)
        return work

    @property
    def _first_id(self) -> int:
        return self._schema.edges.spec.first_id or 0

    def _store_block(self, columns: Columns, layout: ArrayLayout, block: int) -> Receipt:
        wanted, bounds, text_ids = _text_columns(columns), layout.bounds(block), False
        pieces: dict[str, list[pa.Array]] = {role: [] for role in wanted}
        for rows in columns.table.read(*bounds, indices := list(wanted.values())):
            for role, cells in zip(wanted, rows.columns(indices), strict=True):
                pieces[role].append((id_cells if role == "id" else label_cells)(rows, cells))
                if role == "id" and columns is self._schema.nodes:
                    text_ids |= not is_integer_id(cells.type)
                    if (row := pc.index(pieces[role][-1], "").as_py()) >= 0:
                        raise InputError(f"{rows.place(row)}: the id is empty.")
        if (columns.key, "id") in self._text and "id" not in wanted:
            pieces["id"] = [numbered_ids(*(self._first_id + row for row in bounds))]
        chunks: dict[str, ChunkRecord] = {}
        for role, cells in pieces.items():
            what = columns.show(columns.find(role))
            chunks |= self._text[columns.key, role].write(block, pa.concat_arrays(cells), what)
        return Receipt(chunks=chunks, found={"text_ids": text_ids})

    def _find_nodes(self) -> Phases[None]:
        listing, edges, build = self._schema.nodes, self._schema.edges, self._build
        if not (listing or edges).table.rows:
            raise InputError(f"{(listing or edges).table.name} has no rows, so there are no nodes.")
        if listing is None:
            finder = EdgeIds(edges, build, self._text_rows, self._budget, self._work_bytes)
            self.nodes = yield from finder.phases()
        else:
            self.nodes = Nodes(listing.table.rows, self._text.get((listing.key, "id")), listing)
        check = unit("signs-nodes", partial(signs.check_nodes, self.nodes, edges, build))
        memory = Memory(index_bytes(self.nodes.count), self._work_bytes)
        yield Phase("checking the ids", [check], memory)

    def _labels(self) -> Phases[tuple[Table | None, Classes]]:
        if (columns := self._schema.giving("label")) is None:
            return None, []
        if (text := self._text.get((columns.key, "label"))) is None:
            table = numbers(columns, "label")
            classes = list(table.names) if columns.table.has_header else list(range(table.columns))
            return self._by_node("labels", columns, table), classes

        listing = unit("classes", partial(self._find_classes, columns, text))
        memory = Memory(index_bytes(self.nodes.count), self._work_bytes)
        yield Phase("listing the classes", [listing], memory, text.arrays)
        scheme = LabelScheme(**self._build.found("classes")["scheme"])
        table = decoded(columns.table, text, scheme.columns, lambda cells, _: scheme.encode(cells))
        return self._by_node("labels", columns, table), scheme.classes

    def _find_classes(self, columns: Columns, text: StoredText) -> Receipt:
        def place(cell: str) -> str:
            pieces = text.read_rows(0, columns.table.rows)
            rows = ((first, pc.index(cells, cell).as_py()) for first, cells in pieces)
            return columns.table.place(next(first + row for first, row in rows if row >= 0))

        counts: Counter[str] = Counter()
        where = columns.show(columns.find("label"))
        for _, cells in text.read_rows(0, columns.table.rows):
            values, sizes = (each.to_pylist() for each in cells.value_counts().flatten())
            counts.update(dict(zip(values, sizes, strict=True)))
            if len(counts) > MAX_DISTINCT_LABEL_CELLS:
                raise InputError(
                    f"There are over a million different labels in {where}, the limit."
                )
            held_bytes = index_bytes(self.nodes.count) + len(counts) * LABEL_CELL_BYTES
            self._budget.workers_for(Memory(held_bytes, self._work_bytes))  # Raises if too many.
        scheme = find_scheme(counts, self._description, place)
        if len(scheme.classes) > MAX_CLASSES:
            raise InputError(f"There are over {MAX_CLASSES:,} classes in {where}, the limit.")
        if len(scheme.classes) == 1 and self._needs_two_classes:
            cell = next(c for c in counts if set(scheme.names_in(c)) - {*scheme.unlabelled})
            raise InputError(
                f"{place(cell)}: every label in {where} is of this one class, "
                f"{show(str(scheme.classes[0]))}. An empty label means unlabelled, so write out "
                "the other class too. An export that is only to be scored can say `label: none` "
                "in dataset.yaml."
            )
        return Receipt(found={"scheme": scheme.model_dump()})

    def _split(self) -> Table | None:
        if (columns := self._schema.giving("split")) is None:
            return None
        if text := self._text.get((columns.key, "split")):
            table = decoded(columns.table, text, 1, split_codes)
        elif columns.table.is_array:
            table = numbers(columns, "split")
        else:
            table = split_from_masks(columns)
        return self._by_node("split", columns, table)

    def _by_node(self, role: str, columns: Columns, table: ColumnTable) -> Table:
        rows, nodes = columns.table.rows, self.nodes
        if columns is not self._schema.nodes and (ids := self._text.get((columns.key, "id"))):
            name = f"{columns.key}-{role}-sorted"
            joined = Joined(name, table, ids, nodes, self._build, self._estimate.chunk_bytes)
            self._joined.append(joined)
            return joined
        if rows != nodes.count:
            blank = self._skipped[columns.key]["blank"]
            found = f"{rows:,} rows and {blank:,} blank lines" if blank else f"{rows:,} rows"
            raise InputError(
                f"{table.name} has {found}, and there are {nodes.count:,} nodes in {nodes.origin}. "
                "It has no column of ids, so it needs a row for each node, in their order."
            )
        return table


def _scan(columns: Columns, count: int, first: int) -> Receipt:
    """Count the rows of each of so many files, and check that it has the table's columns."""
    table, scans = columns.table, []
    for index in range(len(table.parts))[first:][:count]:
        file = table.file(index)
        if index and isinstance(file, TextFile) and isinstance(table.first, TextFile):
            Head.check_later(file, table.first, columns.key, columns.spec)
        table.layout(file, table.parts[index])
        table.parts[index].file.check()
        scans.append(file.scan())
    skipped = sum((scan.skipped for scan in scans), Counter[str]())
    return Receipt(found={"runs": [scan.segments for scan in scans], "skipped": skipped})
