"""ingest_train: the training nodes and the edges between them, as a graph of its own.

It is renumbered and cut into blocks by its own counts. So nothing that is built on it can depend on
any other node, not even by way of a block boundary.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import COUNT_NAMES
from hopmill.errors import InputError
from pipeline.engine.arrays import join_lanes
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.stages.base import TRAINING_SUFFIX, GraphStage
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.fitting import Fitting
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.writing import RESULTS, GraphWriter, estimate_writing, ingested_shape
from pipeline.stages.targets import Targets


class _Selection(Table):
    """The rows that are kept of each block of a stored array, end to end."""

    name = "the training graph"

    def __init__(
        self, columns: int, counts: Sequence[int], select: Callable[[int], NDArray[Any]], held: int
    ) -> None:
        self.columns, self._select, self._block_bytes = columns, select, held
        self._starts = list(accumulate(counts, initial=0))
        self.rows = self._starts[-1]

    def read_bytes(self, rows: int) -> int:
        return self._block_bytes + 16 * rows * self.columns

    def read(self, start: int, stop: int) -> NDArray[Any]:
        pieces = [np.empty((0, self.columns), np.int8)]
        for block in range(bisect_right(self._starts, start) - 1, len(self._starts) - 1):
            if (first := self._starts[block]) < min(stop, self._starts[block + 1]):
                pieces.append(self._select(block)[max(start - first, 0) : stop - first])
        return np.concatenate(pieces)


class TrainingIngest(GraphStage):
    name = f"ingest{TRAINING_SUFFIX}"
    format_version = 1
    results = RESULTS
    section = "ingest"
    settings_type = IngestSettings
    settings: IngestSettings

    @property
    def graph_needs(self) -> Sequence[str]:
        return ["ingest"]

    @property
    def _copying_settings(self) -> IngestSettings:
        """The whole graph's features are filled and encoded already, by the training nodes."""
        return self.settings.model_copy(update={"missing_features": "error", "encode": False})

    def identity_settings(self) -> dict[str, Any]:
        return {"store.chunk_bytes": int(self.store_settings.chunk_bytes)}

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        ingested = inputs["ingest"].outcome.outputs
        return {f"the {name}": ingested[name] for name in ("edges", "features", "split")}

    def estimate(self, done: Inputs) -> Estimate:
        """Takes every node to be a training node."""
        geometry = self.geometry(self.context.shape)
        writing = estimate_writing(geometry, self._copying_settings, None)
        selecting = _selecting_memory(geometry)
        memory = Memory(
            writing.memory[0].shared_bytes + selecting.shared_bytes,
            2 * writing.memory[0].most_task_bytes + selecting.task_bytes,
        )
        return replace(writing, units=writing.units + geometry.edges.blocks, memory=[memory])

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        ingest = inputs["ingest"]
        memory = _selecting_memory(whole := self.geometry(ingested_shape(ingest)))
        training = Targets.training(ingest)
        is_train, nodes = training.mask, training.total
        if not nodes:
            raise InputError("No node is in the training split. Add --set inductive=false.")
        numbers = is_train.cumsum(dtype=whole.index_dtype)
        numbers -= 1
        edges, features = ingest.array("edges"), ingested_features(self.context.dataset, ingest)
        # The counts of rows would tell of edges to other nodes, so they are counted again.
        columns = whole.shape.features - len(COUNT_NAMES) * self.settings.edge_counts

        def own_edges(block: int) -> NDArray[Any]:
            pairs = edges.read(block)
            return np.asarray(numbers[pairs[is_train[pairs[:, 0]] & is_train[pairs[:, 1]]]])

        def own_features(block: int) -> NDArray[Any]:
            mask = is_train[slice(*features.layout.bounds(block))]
            lanes = (features.read(block, lane)[mask] for lane in range(features.layout.lanes))
            return join_lanes(lanes, np.empty((np.count_nonzero(mask), columns), np.float32))

        def count(unit: str, block: int) -> Receipt:
            return Receipt(unit=unit, result={"kept": len(own_edges(block))})

        tasks = [Task.single(f"count-{b}", count, b) for b in range(edges.layout.blocks)]
        yield Phase("counting the edges", tasks, memory, [edges])
        counts = [build.receipts[task.units[0]].result["kept"] for task in tasks]
        rows = training.count_by_block(features.layout)
        graph = RawGraph(
            GraphShape(nodes, sum(counts), columns, nodes),
            _Selection(2, counts, own_edges, memory.task_bytes),
            [_Selection(columns, rows, own_features, memory.task_bytes)],
            labels=None,  # Bundles take them from the whole graph's.
            split=_Selection(1, [nodes], lambda _: np.broadcast_to(Split.TRAIN, (nodes, 1)), 0),
            counts_from="the split",
            held_bytes=memory.shared_bytes,
        )
        settings = self._copying_settings
        writer = GraphWriter(
            build, graph, self.geometry(settings.stored_shape(graph.shape)), Fitting(settings)
        )
        return (yield from writer.phases(reads=[edges]))

    def describe(self, facts: Mapping[str, Any]) -> str:
        shape = GraphShape(**facts["shape"])
        return f"{shape.nodes:,} training nodes, and {shape.edges:,} edges between them."


def _selecting_memory(whole: Geometry) -> Memory:
    edge_bytes = 4 * whole.edges.block_rows * whole.edges.row_bytes
    node_bytes = whole.shape.nodes * (2 + whole.index_bytes)
    return Memory(node_bytes, max(edge_bytes, whole.joined_features_bytes))
