"""From a user's own tables to a graph of numbered nodes.

The files' rows are counted. Their ids, labels and split names are stored as text, the ids indexed
and the classes listed. Then tables that name their nodes by id are put into the nodes' order.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, ceil_div, floor_power_of_two
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.stage import Phase, Task
from pipeline.sources.base import Classes, GraphShape, RawGraph, Table
from pipeline.sources.tables.cells import id_cells, label_cells
from pipeline.sources.tables.labels import LabelScheme, find_scheme
from pipeline.sources.tables.names import MASKS, plain
from pipeline.sources.tables.roles import Columns, Roles
from pipeline.sources.tables.rows import Run
from pipeline.sources.tables.source import TableSource
from pipeline.sources.tables.splits import split_codes
from pipeline.stages.ingest.blocks import block_tasks
from pipeline.stages.ingest.columns import ColumnTable, Decoded, Endpoints, Numbers, SplitMasks
from pipeline.stages.ingest.id_index import index_bytes
from pipeline.stages.ingest.joined import Joined
from pipeline.stages.ingest.nodes import IDS, EdgeNodes, ListedNodes, Nodes
from pipeline.stages.ingest.reading import describe_reading
from pipeline.stages.ingest.stored_text import StoredText
from pipeline.stages.ingest.values import MAX_CLASSES

MAX_SCAN_UNITS = 64
CHUNK_BYTES_PER_TEXT_ROW = 128
MAX_DISTINCT_LABEL_CELLS = 1_000_000
LABEL_CELL_BYTES = 400  # Of each distinct one, in the dictionaries that find the classes.

Step = Generator[Phase, None, None]


def text_task_bytes(roles: Roles, chunk_bytes: int) -> int:
    """A file's reader, and a block of cells in pieces, joined, and as hashes."""
    most = 0
    for columns in (roles.edges, *roles.node_tables):
        sample, row_bytes = columns.table.sample, 0
        for index in columns.ends or _text_columns(columns).values():
            cells = sample.column(index) if sample else []
            row_bytes += 64 + 4 * getattr(cells, "nbytes", 0) // max(len(cells), 1)
        most = max(most, columns.table.reader_bytes + row_bytes * text_rows(chunk_bytes))
    return most


def text_rows(chunk_bytes: int) -> int:
    return floor_power_of_two(chunk_bytes / CHUNK_BYTES_PER_TEXT_ROW)


def _text_columns(columns: Columns) -> dict[str, int]:
    """Those that hold names, and not numbers."""
    found = {} if columns.id is None else {"id": columns.id}
    if len(columns.label) == 1:
        found["label"] = columns.label[0]
    names = [plain(columns.table.names[index]) for index in columns.split]
    if names and names[0] not in MASKS and not columns.table.is_array:
        found["split"] = columns.split[0]
    return found


class TableIngest:
    nodes: Nodes
    needs_two_classes = True  # An export that is only to be scored does not.

    def __init__(
        self, source: TableSource, build: Build, chunk_bytes: int, budget: Budget, may_drop: bool
    ) -> None:
        self._roles, self._description, self._build = source.roles, source.description, build
        self._chunk_bytes, self._budget, self._may_drop = chunk_bytes, budget, may_drop
        self._task_bytes = text_task_bytes(source.roles, chunk_bytes)
        self._text: dict[tuple[str, str], StoredText] = {}
        self._joined: list[Joined] = []
        self._skipped: dict[str, Counter[str]] = {}
        self._scheme: LabelScheme | None = None

    def phases(self) -> Generator[Phase, None, RawGraph]:
        roles = self._roles
        yield from self._count_rows()
        yield from self._store_text()
        yield from self._find_nodes()
        labels, classes = yield from self._labels()
        numbers = [(c, Numbers(c, c.features)) for c in roles.node_tables if c.features]
        features = [self._by_node("features", *pair) for pair in numbers]
        split = self._split()

        held_bytes = index_bytes(self.nodes.count)
        tasks = [task for joined in self._joined for task in joined.tasks(self._may_drop)]
        task_bytes = self._task_bytes + max((each.task_bytes for each in self._joined), default=0)
        yield Phase("matching rows to nodes", tasks, Memory(held_bytes, task_bytes))

        self._has_decimal_commas = any(table.has_decimal_commas for _, table in numbers)
        names = [name for _, table in numbers for name in table.names]
        if len(set(names)) < len(names):  # Such as two arrays, whose columns are both x0 onwards.
            names = [f"{columns.key}.{name}" for columns, table in numbers for name in table.names]
        nodes, label_columns = self.nodes.count, labels.columns if labels else 1
        return RawGraph(
            GraphShape(nodes, roles.edges.table.rows, len(names), nodes, label_columns),
            Endpoints(roles.edges, self.nodes, self._may_drop),
            features,
            labels,
            split,
            counts_from=self.nodes.origin,
            feature_names=names,
            classes=classes,
            held_bytes=held_bytes,
        )

    def finish(self) -> dict[str, Any]:
        """Free what is used up, and return the facts to add."""
        scratch = [array for text in self._text.values() for array in text.arrays]
        scratch += [array for joined in self._joined for array in joined.arrays]
        self._build.free(a.path.name for a in scratch if not a.path.name.startswith(f"{IDS}-"))
        id_type = "int64" if self._roles.has_integer_ids else "string"
        unmatched = self._build.total("unmatched")
        reading = describe_reading(self._roles, self._scheme, self._skipped, unmatched)
        if self._has_decimal_commas:
            reading["features"] += ", with decimal commas"
        results = (receipt.result for receipt in self._build.receipts.values())
        if odd := sorted(show(id_) for result in results for id_ in result.get("null_like", ())):
            reading["id"] += f". These are nodes too, though they look like no value: {some(odd)}"
        return {"id_type": id_type if self.nodes.ids else None, "reading": reading}

    def _count_rows(self) -> Step:
        tasks: dict[str, list[Task]] = {}
        tables = [*self._roles.node_tables, self._roles.edges]
        for columns in tables:
            files = range(len(columns.table.parts))
            size = ceil_div(len(files), MAX_SCAN_UNITS)
            tasks[columns.key] = [
                Task.single(f"scan-{columns.key}-{first}", _scan, columns, files[first:][:size])
                for first in files[::size]
            ]
        every = [task for group in tasks.values() for task in group]
        yield Phase("counting rows", every, Memory(task_bytes=self._task_bytes))
        for columns in tables:
            results = [self._build.receipts[task.units[0]].result for task in tasks[columns.key]]
            by_file = (runs for result in results for runs in result["runs"])
            columns.table.set_runs([[Run(*run) for run in runs] for runs in by_file])
            skipped = (Counter(result["skipped"]) for result in results)
            self._skipped[columns.key] = sum(skipped, Counter())

    def _store_text(self) -> Step:
        tasks = []
        for columns in self._roles.node_tables:
            rows, block_rows = columns.table.rows, text_rows(self._chunk_bytes)
            layout = ArrayLayout(dtype="uint8", rows=rows, block_rows=block_rows)
            for role in _text_columns(columns):
                is_ids = columns is self._roles.nodes and role == "id"
                name = IDS if is_ids else f"{columns.key}-{role}"
                text = StoredText.declare(self._build, name, layout.blocks, block_rows)
                self._text[columns.key, role] = text
            if rows and _text_columns(columns):
                store = partial(self._store_block, columns, layout)
                tasks += block_tasks(f"text-{columns.key}", columns.table.stream, layout, store)
        yield Phase("reading ids and labels", tasks, Memory(task_bytes=self._task_bytes))

    def _store_block(self, columns: Columns, layout: ArrayLayout, unit: str, block: int) -> Receipt:
        wanted = _text_columns(columns)
        pieces: dict[str, list[pa.Array]] = {role: [] for role in wanted}
        for rows in columns.table.read(*layout.bounds(block), list(wanted.values())):
            for role, index in wanted.items():
                pieces[role].append((id_cells if role == "id" else label_cells)(rows, index))
        chunks: dict[str, ChunkRecord] = {}
        for role, index in wanted.items():
            cells = pa.concat_arrays(pieces.pop(role))
            chunks |= self._text[columns.key, role].write(block, cells, columns.show([index]))
        return Receipt(unit=unit, chunks=chunks)

    def _find_nodes(self) -> Step:
        listing, edges = self._roles.nodes, self._roles.edges
        if not (listing or edges).table.rows:
            raise InputError(f"{(listing or edges).table.name} has no rows, so there are no nodes.")
        if listing is None:
            found = EdgeNodes(edges, self._build, text_rows(self._chunk_bytes), self._budget)
            yield from found.phases(self._task_bytes)
            self.nodes = found
            return
        self.nodes = listed = ListedNodes(listing, self._text.get((listing.key, "id")))
        memory = Memory(index_bytes(listed.count), self._task_bytes)
        yield Phase("checking the ids", [Task.single("check-ids", listed.check)], memory)

    def _labels(self) -> Generator[Phase, None, tuple[Table | None, Classes]]:
        columns = self._roles.labels
        if columns is None:
            return None, []
        if len(columns.label) > 1:
            table = Numbers.of(columns, columns.label)
            classes = table.names if columns.table.has_header else list(range(table.columns))
            return self._by_node("labels", columns, table), classes

        text = self._text[columns.key, "label"]
        task = Task.single("classes", self._find_classes, columns, text)
        memory = Memory(index_bytes(self.nodes.count), self._task_bytes)
        yield Phase("listing the classes", [task], memory, text.arrays)
        self._scheme = scheme = LabelScheme(**self._build.receipts["classes"].result["scheme"])
        decoded = Decoded(
            columns, text, scheme.columns, lambda cells, _: scheme.encode(cells), self._task_bytes
        )
        return self._by_node("labels", columns, decoded), scheme.classes

    def _find_classes(self, unit: str, columns: Columns, text: StoredText) -> Receipt:
        def place(cell: str) -> str:
            pieces = text.read_rows(0, columns.table.rows)
            rows = ((first, pc.index(cells, cell).as_py()) for first, cells in pieces)
            return columns.table.place(next(first + row for first, row in rows if row >= 0))

        counts: Counter[str] = Counter()
        where = columns.show(columns.label)
        for _, cells in text.read_rows(0, columns.table.rows):
            values, sizes = (each.to_pylist() for each in cells.value_counts().flatten())
            counts.update(dict(zip(values, sizes, strict=True)))
            if len(counts) > MAX_DISTINCT_LABEL_CELLS:
                raise InputError(
                    f"There are over a million different labels in {where}, the limit."
                )
            held_bytes = index_bytes(self.nodes.count) + len(counts) * LABEL_CELL_BYTES
            self._budget.workers_for(Memory(held_bytes, self._task_bytes))  # Raises if too many.
        scheme = find_scheme(counts, self._description, place)
        if len(scheme.classes) > MAX_CLASSES:
            raise InputError(f"There are over {MAX_CLASSES:,} classes in {where}, the limit.")
        if len(scheme.classes) == 1 and self.needs_two_classes:
            cell = next(
                cell for cell in counts if set(scheme.names_in(cell)) - {*scheme.unlabelled}
            )
            raise InputError(
                f"{place(cell)}: every label in {where} is of this one class, "
                f"{show(str(scheme.classes[0]))}. An empty label means unlabelled, so write out "
                "the other class too. An export that is only to be scored can say `label: none` "
                "in dataset.yaml."
            )
        return Receipt(unit=unit, result={"scheme": scheme.model_dump()})

    def _split(self) -> Table | None:
        columns = self._roles.split
        if columns is None:
            return None
        table: ColumnTable
        if text := self._text.get((columns.key, "split")):
            table = Decoded(columns, text, 1, split_codes, self._task_bytes)
        else:
            table = (
                Numbers.of(columns, columns.split)
                if columns.table.is_array
                else SplitMasks(columns)
            )
        return self._by_node("split", columns, table)

    def _by_node(self, role: str, columns: Columns, table: Table) -> Table:
        rows, nodes = columns.table.rows, self.nodes
        if columns is not self._roles.nodes and (ids := self._text.get((columns.key, "id"))):
            name = f"{columns.key}-{role}-sorted"
            self._joined.append(
                Joined(name, table, ids, rows, nodes, self._build, self._chunk_bytes)
            )
            return self._joined[-1]
        if rows != nodes.count:
            blank = self._skipped[columns.key]["blank"]
            raise InputError(
                f"{table.name} has {rows:,} rows{f' and {blank:,} blank lines' * bool(blank)}, and "
                f"there are {nodes.count:,} nodes in {nodes.origin}. It has no column of ids, so "
                "it needs a row for each node, in their order."
            )
        return table


def _scan(unit: str, columns: Columns, files: Sequence[int]) -> Receipt:
    scans = [columns.table.scan(index) for index in files]
    skipped = sum((scan.skipped for scan in scans), Counter[str]())
    return Receipt(unit=unit, result={"runs": [scan.runs for scan in scans], "skipped": skipped})
