"""With --like, gives an export that has no labels the run's training labels, split and folds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.bundle import has_label
from hopmill.columns import KnownNodes, Numbering
from hopmill.known_nodes import READER_BYTES, KnownRows, read_known_nodes, verify_known_nodes
from pipeline.engine.arrays import ArrayLayout, StoredArray, floor_power_of_two
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.engine.shared import Shared
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import CarriedFolds, RawGraph, Table
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest import numbering
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.classes import label_block_rows, label_blocks
from pipeline.stages.ingest.columns import CountedTable, Joined
from pipeline.stages.ingest.nodes import Nodes

ADVICE = "Give ids that stay with their nodes, or put the training labels in the export"
JOINED_COLUMNS = ("label", "split", "fold")


def _block_rows(known: KnownNodes, chunk_bytes: int) -> int:
    return min(floor_power_of_two(chunk_bytes / (8 * known.label_columns + 256)), known.rows)


@dataclass
class _RunColumn(CountedTable):
    known: KnownNodes
    column: str

    def __post_init__(self) -> None:
        self.name = str(self.known.path)
        self.columns = self.known.label_columns if self.column == "label" else 1

    @property
    def rows(self) -> int:
        return self.known.rows

    def read(self, start: int, stop: int) -> NDArray[np.float64]:
        values = getattr(read_known_nodes(self.known, start, stop), self.column)
        return np.asarray(values, np.float64).reshape(-1, self.columns)

    def read_bytes(self, rows: int) -> int:
        return READER_BYTES + rows * (10 * self.known.label_columns + 100)


@dataclass
class _RunIds:
    known: KnownNodes

    def read_rows(self, start: int, stop: int) -> Iterator[tuple[int, pa.Array]]:
        yield start, _as_text(read_known_nodes(self.known, start, stop))

    def cell(self, row: int) -> str:
        return str(read_known_nodes(self.known, row, row + 1).id[0])


def _as_text(rows: KnownRows) -> pa.Array:
    return rows.id.cast(pa.string())


class Carrier:
    def __init__(
        self,
        known: KnownNodes | None,
        types: Sequence[Nodes],
        build: Build,
        chunk_bytes: int,
        memory: Memory,
    ) -> None:
        self._known, self._types, self._nodes = known, types, types[0]
        self._build, self._chunk_bytes, self._memory = build, chunk_bytes, memory
        self.scratch: list[StoredArray] = []
        self.report = "nothing, as the export has labels of its own"

    def phases(self, graph: RawGraph) -> Phases[RawGraph]:
        if (yield from self._has_labels(graph)):
            return graph
        graph = replace(graph, shape=replace(graph.shape, label_columns=1), labels=None, classes=[])
        if obstacle := (yield from self._obstacle(graph)):
            self.report = f"nothing, as {obstacle}"
            return graph
        known = self._known
        assert known is not None
        labels, split, folds = yield from self._join(known)
        self.report = self._describe(known)
        return replace(
            graph,
            shape=replace(graph.shape, label_columns=known.label_columns),
            labels=labels,
            classes=known.classes,
            is_regression=known.task == "regression",
            split=split,
            carried=CarriedFolds(known.folds, folds),
        )

    def _with_work(self, work_bytes: int) -> Memory:
        """Any unit may be the one that builds the index of the ids."""
        return replace(self._memory, work_bytes=max(work_bytes, self._memory.work_bytes))

    def _has_labels(self, graph: RawGraph) -> Phases[bool]:
        """Its column of labels may have been left empty."""
        if graph.labels is None or not (graph.classes or graph.is_regression):
            return False
        table, rows = graph.labels, self._nodes.count

        def search() -> Receipt:
            is_label = np.isfinite if graph.is_regression else lambda values: values >= 0
            found = any(is_label(values).any() for _, values in label_blocks(table, rows))
            return Receipt(found={"answer": found})

        memory = self._with_work(table.read_bytes(min(label_block_rows(table), rows)))
        yield Phase("looking for labels", [unit("has-labels", search)], memory)
        return bool(self._build.found("has-labels")["answer"])

    def _obstacle(self, graph: RawGraph) -> Phases[str | None]:
        """Why nothing can be carried, if that is so."""
        if self._nodes.is_numbered:
            return f"the export has no column of ids. {ADVICE}"
        if (known := self._known) is None:
            return (
                "the run kept no ids: its export had no column of them, or it is from an older "
                "Hopmill and its bundle has been replaced. Train again on an export with ids, or "
                "put the training labels in this one"
            )
        memory = self._with_work(self._memory.work_bytes + READER_BYTES)
        yield Phase("matching the ids", [unit("shared", partial(self._match, known))], memory)
        found = self._build.found("shared")
        if not found["nodes"]:
            return "it shares no node with the run"
        if not found["labels"]:
            return "none of its nodes had a training label in the run"
        of_run = known.numbering or Numbering(kind="counting" if found["run_counts"] else "names")
        if of_run.kind == "names" and not found["export_counts"]:
            return None
        doubt = "the ids merely count the nodes, so that they may now stand for others"
        if not of_run.edges_fingerprint:
            return f"{doubt}, and the run recorded no edges to compare. {ADVICE}"
        if (yield from self._edges_between(graph, of_run.largest_id)) != of_run.edges_fingerprint:
            return f"{doubt}, and the edges between them are not the run's. {ADVICE}"
        return None

    def _match(self, known: KnownNodes) -> Receipt:
        verify_known_nodes(known)
        counts, largest_id = Counter(nodes=0, labels=0), 0.0
        for start in range(0, known.rows, step := _block_rows(known, self._chunk_bytes)):
            ids = _as_text(rows := read_known_nodes(known, start, start + step))
            is_shared = self._nodes.find(ids) != ABSENT
            counts["nodes"] += int(is_shared.sum())
            counts["labels"] += int((is_shared & has_label(rows.label)).sum())
            if known.numbering is None:  # An older bundle does not say whether its ids count.
                largest_id = max(largest_id, numbering.whole_numbers(ids).max())
        answers = {
            "run_counts": largest_id <= known.graph_nodes,
            "export_counts": numbering.largest_counting_id(self._nodes) is not None,
        }
        return Receipt(found={**counts, **answers})

    def _edges_between(self, graph: RawGraph, largest_id: int) -> Phases[int]:
        """From the files, since the split is needed before the edges are stored."""
        marks, work, read_bytes = Shared(numbering.node_marks, self._types, largest_id), [], 0

        def add_up(table: Table, layout: ArrayLayout, block: int) -> Receipt:
            rows = table.read(*layout.bounds(block))
            return Receipt(found={"edge_marks": numbering.edges_fingerprint([rows], marks.get())})

        edges = Geometry(graph.shape, self._chunk_bytes).edges
        for place, relation in enumerate(graph.relations):
            if 0 in relation.between:
                table = relation.table
                block_rows = floor_power_of_two(2 * edges.block_rows / table.columns)
                layout = edges.model_copy(update={"rows": relation.rows, "block_rows": block_rows})
                compute = partial(add_up, table, layout)
                work += block_units(f"compare-edges-{place}", table.stream, layout, compute)
                read_bytes = max(read_bytes, table.read_bytes(block_rows))
        held_bytes = self._memory.shared_bytes + numbering.MARK_BYTES * graph.shape.nodes
        memory = replace(self._with_work(read_bytes), shared_bytes=held_bytes)
        yield Phase("comparing the edges", work, memory)
        return int(self._build.total("edge_marks") % numbering.SUM_MODULUS)

    def _join(self, known: KnownNodes) -> Phases[list[Joined]]:
        common = _RunIds(known), self._nodes, self._build, self._chunk_bytes
        tables = [Joined(f"run-{n}", _RunColumn(known, n), *common) for n in JOINED_COLUMNS]
        work = [each for table in tables for each in table.work(True, counted_as="vanished")]
        self.scratch = [array for table in tables for array in table.arrays]
        memory = self._with_work(max(table.work_bytes for table in tables))
        yield Phase("carrying the run's labels", work, memory, writes=self.scratch)
        return tables

    def _describe(self, known: KnownNodes) -> str:
        found = self._build.found("shared")
        return (
            f"{found['labels']:,} training labels, and the split{' and folds' * bool(known.folds)} "
            f"of {found['nodes']:,} nodes, from the run by id. New, and in no split: "
            f"{self._nodes.count - found['nodes']:,}. Vanished: {known.rows - found['nodes']:,}"
        )
