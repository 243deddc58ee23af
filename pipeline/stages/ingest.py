"""ingest: checks the raw graph and stores it as edges, features, labels and split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.progress import say
from hopmill.settings import Settings
from pipeline.dataset import Dataset
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.kernels.csr import MAX_NODES
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.stages import raw_values
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.geometry import Geometry
from trainer.bundle import NO_LABEL, Split

MAX_COLUMNS = 100_000
SPLIT_BLOCK_ROWS = 1 << 18
CORE_SECONDS_PER_BYTE = 4e-9

BlockWriter = Callable[[str, Table, StoredArray, int, NDArray[Any]], Receipt]


class IngestSettings(Settings):
    unknown_endpoints: Literal["error", "drop"]
    undirected_edges: bool


def ingested_shape(ingest: Build) -> GraphShape:
    return GraphShape(**ingest.outcome.facts["shape"])


class Ingest(GraphStage):
    name = "ingest"
    format_version = 1
    settings: IngestSettings

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = context.config.section(self.name, IngestSettings)

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return self.context.dataset.contents

    def check_can_run(self) -> None:
        self.context.dataset.require_source()

    def estimate(self) -> Estimate:
        dataset = self.context.dataset
        geometry = self.geometry(_within_limits(dataset.shape))
        layouts = _layouts(geometry).values()
        size_bytes = sum(layout.rows * layout.row_bytes * layout.lanes for layout in layouts)
        return Estimate(
            units=sum(layout.blocks for layout in layouts),
            memory=[_memory(geometry, dataset.source.graph if dataset.source else None)],
            peak_disk_bytes=size_bytes,
            final_disk_bytes=size_bytes,
            core_seconds=size_bytes * CORE_SECONDS_PER_BYTE,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        dataset = self.context.dataset
        source = dataset.require_source()
        graph = source.graph
        geometry = self.geometry(_within_limits(graph.shape))
        layouts = _layouts(geometry)
        build.declare(layouts)
        checks = [Task.single(f"check-{name}", _check, run) for name, run in graph.checks.items()]
        # The quick tables go first, so that a mistake in them does not wait for the slow ones.
        quick = [
            Task.single("split", _write_split, graph, build.array("split")),
            *_table_tasks("labels", graph, graph.labels, build, _write_labels),
        ]
        drop = self.settings.unknown_endpoints == "drop"
        write_edges = partial(_write_edges, graph.shape.nodes, drop)
        slow = [
            *_table_tasks("features", graph, graph.features, build, _write_features),
            *_table_tasks("edges", graph, graph.edges, build, write_edges),
        ]
        build.expect_units(len(checks) + len(quick) + len(slow))
        say(f"ingest: reading {source.name}")
        for title, tasks in {
            "labels and split": quick,
            "features and edges": slow + checks,
        }.items():
            guarded = [replace(task, run=partial(_run_guarded, task, dataset)) for task in tasks]
            yield Phase(title, guarded, _memory(geometry, graph))

        shape = graph.shape
        return Outcome(
            outputs={
                name: fingerprint([shape.nodes, layout.model_dump(), build.array(name).checksums()])
                for name, layout in layouts.items()
            },
            facts={
                "shape": asdict(shape),
                "classes": _classes(build, shape),
                "binary_features": not build.total("real_valued"),
                "unlabelled_nodes": build.total("unlabelled"),
                "dropped_edges": build.total("dropped"),
                **{name: build.total(name) for name in ("train", "valid", "test")},
            },
        )

    def tidy(self, build: Build, inputs: Inputs) -> None:
        self.context.dataset.remember(ingested_shape(build), build.outcome.outputs)

    def describe(self, facts: Mapping[str, Any]) -> str:
        shape = GraphShape(**facts["shape"])
        dropped, unlabelled = facts["dropped_edges"], facts["unlabelled_nodes"]
        return (
            f"{shape.nodes:,} nodes, {shape.edges:,} edges"
            f"{f' ({dropped:,} dropped for an unknown endpoint)' if dropped else ''}, "
            f"{shape.features:,} features, {len(facts['classes']):,} classes"
            f"{f', {unlabelled:,} nodes without a label' if unlabelled else ''}; "
            f"{facts['train']:,} train, {facts['valid']:,} valid, {facts['test']:,} test."
        )


def _within_limits(shape: GraphShape) -> GraphShape:
    limits = {"nodes": MAX_NODES, "features": MAX_COLUMNS, "label_columns": MAX_COLUMNS}
    for name, limit in limits.items():
        if not 1 <= (count := getattr(shape, name)) <= limit:
            raise InputError(
                f"The graph has {count:,} {name.replace('_', ' ')}; it may have 1 to {limit:,}."
            )
    return shape


def _layouts(geometry: Geometry) -> dict[str, ArrayLayout]:
    return {
        "edges": geometry.edges,
        "features": geometry.features,
        "labels": geometry.labels,
        "split": geometry.split,
    }


def _memory(geometry: Geometry, graph: RawGraph | None) -> Memory:
    """A block as it is read, its converted copy, and the masks of the checks."""

    def block_bytes(layout: ArrayLayout, table: Table | None, bytes_per_value: int) -> int:
        values = layout.block_rows * (layout.columns or 1)
        read_bytes = table.read_bytes(layout.block_rows + 1) if table else values * 8
        return read_bytes + values * bytes_per_value

    edges, features, labels = (graph.edges, graph.features, graph.labels) if graph else [None] * 3
    splits = graph.splits.values() if graph else ()
    split_bytes = max((table.read_bytes(SPLIT_BLOCK_ROWS) for table in splits), default=0)
    task_bytes = max(
        block_bytes(geometry.edges, edges, 14),
        block_bytes(geometry.features, features, 9),
        block_bytes(geometry.labels, labels, 20),
        geometry.shape.nodes + split_bytes + 64 * SPLIT_BLOCK_ROWS,
    )
    return Memory(task_bytes=task_bytes)


def _run_guarded(task: Task, dataset: Dataset) -> Sequence[Receipt]:
    """No receipt is written for bytes other than those that the build's fingerprint stands for."""
    try:
        return task.run()
    finally:
        dataset.check_unchanged()


def _classes(build: Build, shape: GraphShape) -> list[int]:
    """0 to the largest label. But any two labels, such as 1 and 2, are just two classes."""
    if shape.label_columns > 1:
        return list(range(shape.label_columns))
    results = [receipt.result for receipt in build.receipts.values()]
    seen = {value for result in results for key, value in result.items() if key.startswith("class")}
    return sorted(seen) if len(seen) == 2 else list(range(max(seen, default=-1) + 1))


def _check(unit: str, check: Callable[[], None]) -> Receipt:
    check()
    return Receipt(unit=unit)


def _table_tasks(
    name: str, graph: RawGraph, table: Table, build: Build, write: BlockWriter
) -> list[Task]:
    array = build.array(name)
    rows, noun = array.layout.rows, "edges" if name == "edges" else "nodes"

    def run(unit: str, block: int) -> list[Receipt]:
        start, stop = array.layout.bounds(block)
        # One row more than there should be shows a table that is too long.
        values = table.read(start, stop + (stop == rows))
        if start + len(values) != stop:
            problem = (
                f"{table.place(rows)} is one too many"
                if start + len(values) > stop
                else f"{table.name} ends after {start + len(values):,} rows"
            )
            raise InputError(f"{problem}: {graph.counts_from} give {rows:,} {noun}.")
        return [write(unit, table, array, block, values)]

    # A table of no rows gets a unit too, which checks that it has none.
    units = [f"{name}-{block}" for block in range(max(array.layout.blocks, 1))]
    stream = name if table.sequential else None
    return [Task([unit], partial(run, unit, block), stream) for block, unit in enumerate(units)]


def _write_edges(
    nodes: int,
    drop: bool,
    unit: str,
    table: Table,
    array: StoredArray,
    block: int,
    values: NDArray[Any],
) -> Receipt:
    advice = " Fix the edge or, to leave such edges out, add --set ingest.unknown_endpoints=drop."
    start, _ = array.layout.bounds(block)
    edges = raw_values.known_nodes(table, start, values, nodes, drop, advice)
    dropped = len(values) - len(edges)
    return Receipt(unit=unit, chunks=array.write(block, edges), result={"dropped": dropped})


def _write_features(
    unit: str, table: Table, array: StoredArray, block: int, values: NDArray[Any]
) -> Receipt:
    features = raw_values.finite_features(table, array.layout.bounds(block)[0], values)
    (width,) = array.layout.row_shape
    chunks: dict[str, ChunkRecord] = {}
    chunk = np.empty((len(features), width), np.float32)
    for lane in range(array.layout.lanes):
        columns = features[:, lane * width : (lane + 1) * width]
        chunk[:, : columns.shape[1]], chunk[:, columns.shape[1] :] = columns, 0
        chunks |= array.write(block, chunk, lane)
    real_valued = not raw_values.is_binary(features)
    return Receipt(unit=unit, chunks=chunks, result={"real_valued": int(real_valued)})


def _write_labels(
    unit: str, table: Table, array: StoredArray, block: int, values: NDArray[Any]
) -> Receipt:
    convert = raw_values.class_labels if table.columns == 1 else raw_values.multiple_labels
    labels = convert(table, array.layout.bounds(block)[0], values)
    unlabelled = np.count_nonzero(labels == NO_LABEL) // table.columns
    # The largest three tell both how many classes there are, and whether there are only two.
    largest = np.unique(labels[labels != NO_LABEL])[-3:].tolist()
    result = {f"class{rank}": label for rank, label in enumerate(largest)}
    chunks = array.write(block, labels)
    return Receipt(unit=unit, chunks=chunks, result=result | {"unlabelled": int(unlabelled)})


def _write_split(unit: str, graph: RawGraph, array: StoredArray) -> Receipt:
    split_of = np.zeros(graph.shape.nodes, np.int8)
    sizes = {}
    for split, table in graph.splits.items():
        start = 0
        while len(values := table.read(start, start + SPLIT_BLOCK_ROWS)):
            nodes = raw_values.known_nodes(table, start, values, len(split_of))[:, 0].astype(int)
            repeated = np.ones(len(nodes), bool)
            repeated[np.unique(nodes, return_index=True)[1]] = False
            if (repeated := repeated | (split_of[nodes] != Split.NONE)).any():
                node = nodes[row := int(repeated.argmax())]
                other = graph.splits[Split(split_of[node] or split)]
                raise InputError(
                    f"{table.place(start + row)}: node {node} is already in {other.name}. "
                    "Splits must not overlap, and must list a node only once."
                )
            split_of[nodes] = split
            start += len(nodes)
            if len(nodes) < SPLIT_BLOCK_ROWS:
                break
        sizes[split.name.lower()] = start
    return Receipt(unit=unit, chunks=array.write(0, split_of), result=sizes)
