"""Timed rows, each a node at a time: from a table of labels, or else one for every node, as of now.

They are split, and put into the order of their times, in memory. A node counts as a training node,
to which columns may be fitted, if it has a training row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split, has_label
from hopmill.errors import InputError
from hopmill.history import AS_OF
from hopmill.wording import show
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import ArrayTable, Classes, GraphShape, RawGraph, Table
from pipeline.sources.clock import TIMELESS, Clock
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.times import TimeReader, just_after
from pipeline.stages.geometry import index_dtype_for
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.columns import nodes_of
from pipeline.stages.ingest.date_split import complete_split
from pipeline.stages.ingest.labels import label_dtype, read_labels
from pipeline.stages.ingest.nodes import Nodes
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.split import read_split
from pipeline.stages.ingest.table_labels import split_table
from pipeline.stages.ingest.table_text import TableText
from pipeline.stages.ingest.timing import Timing
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_rows import LABELS, NODES, SPLIT, TIMES, TimedRows

BYTES_PER_ROW, BYTES_PER_NODE = 80, 16  # While they are sorted.
CORE_SECONDS_PER_ROW = 1e-6
NODE, TIME = range(2)  # The columns of a row's key.


def rows_memory(shape: GraphShape, rows: int, reading: Memory) -> Memory:
    held_bytes = rows * (BYTES_PER_ROW + 2 * shape.label_columns) + BYTES_PER_NODE * shape.nodes
    return replace(reading, shared_bytes=reading.shared_bytes + held_bytes)


def row_arrays(build: Build, rows: RawGraph, nodes: int, block_rows: int) -> list[StoredArray]:
    """For a graph of rows, and in the order of ROW_ARRAYS."""
    count, columns = rows.shape.nodes, rows.shape.label_columns
    kinds = {
        NODES: (index_dtype_for(nodes), None),
        TIMES: ("float64", None),
        LABELS: (label_dtype(rows), columns if columns > 1 else None),
        SPLIT: ("int8", None),
    }
    layouts = {
        name: ArrayLayout(dtype=dtype, rows=count, block_rows=block_rows, columns=width)
        for name, (dtype, width) in kinds.items()
    }
    return [build.new_array(name, layout, row="row") for name, layout in layouts.items()]


def graph_of_rows(
    count: int, labels: Table | None, classes: Classes, is_regression: bool
) -> RawGraph:
    """With the rows in place of nodes, so that their labels and split are read as nodes' are."""
    shape = GraphShape(count, 0, 0, count, labels.columns if labels else 1)
    return RawGraph(
        shape, [], [], labels, None, "the rows", classes=classes, is_regression=is_regression
    )


@dataclass
class RowIngest:
    columns: Columns | None  # The table of labels.
    nodes: Nodes
    clock: Clock
    timing: Timing
    text: TableText
    build: Build
    settings: IngestSettings
    memory: Memory  # Of reading the tables.
    is_only_scored: bool

    def __post_init__(self) -> None:
        self.count = self.columns.table.rows if self.columns else self.nodes.count
        if self.columns and not self.count:
            raise InputError(f"{self.columns.table.name} has no rows.")
        if not self.count:
            raise InputError(f"There is no node to score in {self.nodes.origin}. Check {AS_OF}.")
        layout = ArrayLayout(dtype="int8", rows=self.count, block_rows=self.text.block_rows)
        keys = layout.model_copy(update={"dtype": "float64", "columns": 2})
        self._keys = self.build.new_scratch("row-keys", keys)
        self._codes = self.build.new_scratch("row-codes", ArrayLayout.whole("int8", self.count))
        self._trained = self.build.new_scratch(
            "trained", ArrayLayout.whole("int8", self.nodes.count)
        )
        self.scratch = [self._keys, self._codes, self._trained] if self.columns else []

    def phases(self, rows: RawGraph, finder: ClassFinder) -> Phases[Table]:
        """Reads and splits `graph_of_rows`. Returns the nodes' split."""
        self.rows = rows
        if (columns := self.columns) is None:
            return ArrayTable("no split", 1, partial(np.zeros, self.nodes.count, np.int8))
        read = partial(self._read_keys, columns)
        work = block_units("row-keys", columns.table.stream, self._keys.layout, read)
        yield Phase("reading the rows", work, self.memory, self.text.arrays, [self._keys])

        work = [unit("row-split", partial(self._split, columns, rows))]
        reads, writes = [self._keys, *self.text.arrays], [self._codes, self._trained]
        yield Phase("splitting the rows", work, self._holding_all, reads, writes)
        split = ArrayTable("the rows' split", 1, partial(self._codes.read, 0))
        self.rows = yield from finder.phases(replace(rows, split=split))
        return ArrayTable("the nodes' split", 1, partial(self._trained.read, 0))

    def finish(self, stored: Ingested) -> Phases[dict[str, Any]]:
        """Stores the rows, once the edges are stored. Returns the fields that tell of them."""
        kept = self.count - sum(self.build.all_found("unmatched_rows"))
        shape = replace(self.rows.shape, nodes=kept)
        arrays = row_arrays(
            self.build, replace(self.rows, shape=shape), stored.shape.nodes, self.text.block_rows
        )
        work = [unit("rows", partial(self._write, arrays))]
        yield Phase("sorting the rows", work, self._holding_all, self.scratch, arrays)
        found, ids = dict(self.build.found("rows")), self.nodes.ids
        id_bytes = sum(ids.text.block_sizes()) if ids else 0
        timed = TimedRows(count=kept, clock=self.clock, id_bytes=id_bytes, **found.pop("times"))
        return found | {
            "timed_rows": timed,
            "shape": replace(stored.shape, label_columns=shape.label_columns),
            "classes": self.rows.classes,
            "label_values": [*range(len(self.rows.classes or ()))],
            "made_split": self.build.found("row-split")["made"] if self.columns else None,
        }

    @property
    def _holding_all(self) -> Memory:
        return rows_memory(
            replace(self.rows.shape, nodes=self.nodes.count), self.count, self.memory
        )

    def _read_keys(self, columns: Columns, block: int) -> Receipt:
        (start, stop), ids = self._keys.layout.bounds(block), self.text.of(columns, "id")
        assert ids is not None
        reader, may_drop = (
            TimeReader(columns, self.clock),
            self.settings.unknown_endpoints == "drop",
        )
        pieces = columns.table.read(start, stop, [reader.index])
        times = [
            reader.read(rows, rows.columns([reader.index])[0], is_needed=True) for rows in pieces
        ]
        self.timing.check_days(np.concatenate(times), lambda row: columns.table.place(start + row))
        nodes = nodes_of(columns.table, ids, self.nodes, start, stop, may_drop)
        chunks = self._keys.write(block, np.column_stack([nodes, np.concatenate(times)]))
        unmatched = np.count_nonzero(nodes == ABSENT)
        return Receipt(chunks=chunks, found={"unmatched": unmatched, "unmatched_rows": unmatched})

    def _split(self, columns: Columns, rows: RawGraph) -> Receipt:
        keys, given = np.concatenate([*self._keys.read_blocks()]), None
        if not (is_kept := keys[:, NODE] != ABSENT).any():
            raise InputError(f"No id in {columns.table.name} is a node in {self.nodes.origin}.")
        if columns.find("split"):
            table = split_table(columns, self.text.of(columns, "split"))
            given = read_split(replace(rows, labels=None, split=table), self.settings)[0] * is_kept
        is_labelled = has_label(self._labels(rows)) & is_kept
        codes, made = complete_split(given, keys[:, TIME], is_labelled, self.settings)
        if self.is_only_scored and given is None and not (codes == Split.TEST).any():
            codes[is_labelled] = Split.TEST  # Too few times to train on, but they can judge a run.
        if made and not (codes == Split.VALID).any() and not self.is_only_scored:
            raise InputError(
                f"The rows of {columns.table.name} that could train all have one time, so none is "
                "later and can validate. Give the table a `split` column with valid rows or, if "
                f"every label has that time, leave labels.time out and give the time as {AS_OF}."
            )
        trained = np.zeros(self.nodes.count, np.int8)
        trained[keys[codes == Split.TRAIN, NODE].astype(np.int64)] = Split.TRAIN
        chunks = self._codes.write(0, codes) | self._trained.write(0, trained)
        return Receipt(chunks=chunks, found={"made": made})

    def _labels(self, rows: RawGraph) -> NDArray[Any]:
        bounds = map(self._keys.layout.bounds, range(self._keys.layout.blocks))
        return np.concatenate([read_labels(rows, *each) for each in bounds])

    def _now(self) -> float:
        if self.timing.as_of is not None:
            return self.timing.as_of
        if (last_time := max(self.build.all_found("last_time"))) == TIMELESS:
            raise InputError(f"No edge has a time, so the rows have none. Give it as {AS_OF}.")
        return just_after(last_time, self.clock)

    def _write(self, arrays: Sequence[StoredArray]) -> Receipt:
        if self.columns is None:
            nodes, times = np.arange(self.count), np.full(self.count, self._now())
            codes = np.zeros(self.count, np.int8)
        else:
            nodes = np.concatenate([k[:, NODE].astype(np.int64) for k in self._keys.read_blocks()])
            times = np.concatenate([k[:, TIME].copy() for k in self._keys.read_blocks()])
            codes = self._codes.read(0)
        # By the hashes of the ids, as the nodes' numbers depend on the order of the files' rows.
        hashes = np.concatenate([h[:, 0].copy() for h in self.nodes.hashes(0, self.nodes.count)])
        order = np.lexsort((hashes[nodes], times))
        order = order[nodes[order] != ABSENT]
        nodes, times, codes = nodes[order], times[order], codes[order]
        self._refuse_repeats(nodes, times, order)
        edges = min(self.build.all_found("first_time")), max(self.build.all_found("last_time"))
        if has_edges := edges[1] != TIMELESS:
            self.timing.check_units(edges, (times[0], times[-1]))
        labels, chunks = self._labels(self.rows)[order], dict[str, ChunkRecord]()
        for array, values in zip(arrays, (nodes, times, labels, codes), strict=True):
            for block in range(array.layout.blocks):
                chunks |= array.write(block, values[slice(*array.layout.bounds(block))])
        found = _counts(times, codes, has_label(labels), self.clock)
        if has_edges:
            found["times"]["edge_period"] = " to ".join(map(self.clock.show, edges))
        return Receipt(chunks=chunks, found=found)

    def _refuse_repeats(self, nodes: NDArray[Any], times: NDArray[Any], rows: NDArray[Any]) -> None:
        is_repeat = (nodes[1:] == nodes[:-1]) & (times[1:] == times[:-1])
        if self.columns and is_repeat.any():
            at, place = int(is_repeat.argmax()), self.columns.table.place
            raise InputError(
                f"{place(int(rows[at + 1]))}: the id {show(self.nodes.id_of(nodes[at]))} at "
                f"{self.clock.show(times[at])} is a duplicate of {place(int(rows[at]))}. A node "
                "has one row for each time, with any several labels joined by `;`."
            )


def _counts(
    times: NDArray[Any], codes: NDArray[Any], is_labelled: NDArray[np.bool_], clock: Clock
) -> dict[str, Any]:
    """`times` are in order."""
    found: dict[str, Any] = {"unlabelled_nodes": np.count_nonzero(~is_labelled)}
    periods = {}
    for split in Split:
        name, its = split.name.lower(), times[codes == split]
        if len(its):
            periods[name] = " to ".join(dict.fromkeys(map(clock.show, its[[0, -1]].tolist())))
        if split != Split.NONE:
            found[name] = len(its)
            found[f"{name}_labelled"] = np.count_nonzero(is_labelled & (codes == split))
    training, others = times[codes == Split.TRAIN], times[codes > Split.TRAIN]
    found["times"] = {
        "periods": periods,
        "training_end": float(training[-1] if len(training) else times[0]),
        "has_early_tests": bool(len(training) and len(others) and others[0] < training[-1]),
    }
    return found
