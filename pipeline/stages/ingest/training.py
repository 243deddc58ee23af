"""ingest on the training view: the training nodes and the edges between them, as a graph.

It is renumbered and cut into blocks by its own counts. So nothing that is built on it can depend on
any other node, not even by way of a block boundary.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import COUNT_NAMES
from hopmill.errors import InputError
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.bundle_files import Blocks
from pipeline.engine.phases import Phase, Phases, units
from pipeline.engine.shared import Shared
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.storing import ARRAYS, Storing
from pipeline.stages.ingest.writing import content_fingerprints, store_graph
from pipeline.stages.ingested import Ingested
from pipeline.stages.targets import Targets
from pipeline.stages.views import WHOLE, View


@dataclass
class _Selection(Table):
    """The rows that are kept of each block of a stored array, end to end."""

    columns: int
    kept: Blocks
    select: Callable[[int], NDArray[Any]]  # Gives a block's rows that are kept.
    block_bytes: int
    name: str = "the training graph"

    def read_bytes(self, rows: int) -> int:
        return self.block_bytes + 16 * rows * self.columns

    def read(self, start: int, stop: int) -> NDArray[Any]:
        starts = list(accumulate(self.kept.sizes.get(), initial=0))
        pieces = [np.empty((0, self.columns), np.int8)]
        for block in range(bisect_right(starts, start) - 1, len(starts) - 1):
            if (first := starts[block]) < min(stop, starts[block + 1]):
                pieces.append(self.select(block)[max(start - first, 0) : stop - first])
        return np.concatenate(pieces)


class TrainingIngest(GraphStage[Ingested]):
    name = "ingest"
    settings_type = IngestSettings
    settings: IngestSettings
    result_type = Ingested
    depends_on = ("edges", "features", "split")
    outputs = ARRAYS

    def needs_on(self, view: View) -> dict[str, View]:
        return {self.name: WHOLE}

    def identity_settings(self) -> dict[str, Any]:
        return {"store.chunk_bytes": int(self.context.config.store.chunk_bytes)}

    def output_fingerprints(self, result: Ingested) -> dict[str, str]:
        return content_fingerprints(result)

    def plan(self, build: Build, graph: Graph) -> Phases[Ingested]:
        whole, edges = graph.geometry, graph.ingested.edges
        training = Targets.of(graph.ingested, [Split.TRAIN])
        if not (nodes := training.total):
            raise InputError("No node is in the training split. Add --set inductive=false.")
        features = training.rows_of(graph.features)
        ranks = Shared(lambda: training.mask.get().cumsum(dtype=whole.index_dtype))  # From 1.
        # The counts of rows would tell of edges to other nodes, so they are counted again.
        columns = whole.shape.features - (len(COUNT_NAMES) if self.settings.edge_counts else 0)

        def training_edges(block: int) -> NDArray[Any]:
            pairs, is_train = edges.read(block), training.mask.get()
            return np.asarray(ranks.get()[pairs[is_train[pairs[:, 0]] & is_train[pairs[:, 1]]]] - 1)

        def training_features(block: int) -> NDArray[Any]:
            (rows,) = features.produce(block)
            return rows[:, :columns]

        def training_split(_block: int) -> NDArray[Any]:
            return np.broadcast_to(Split.TRAIN, (nodes, 1))

        def count(block: int) -> Receipt:
            return Receipt(found={"kept": len(training_edges(block))})

        shared_bytes = graph.nodes * (2 + whole.index_bytes)
        work_bytes = 4 * edges.layout.block_rows * edges.layout.row_bytes
        work_bytes = max(work_bytes, graph.joined_features_bytes)
        work = units("count", range(edges.layout.blocks), count)
        memory, every_edge = Memory(shared_bytes, work_bytes), {"kept": edges.layout.block_rows}
        yield Phase("counting the edges", work, memory, reads=[edges], guess=every_edge)

        kept = Blocks.of([build.found(each.units[0])["kept"] for each in work])
        raw = RawGraph(
            GraphShape(nodes, min(kept.rows, whole.shape.edges), columns, nodes),
            _Selection(2, kept, training_edges, work_bytes),
            [_Selection(columns, features.blocks, training_features, work_bytes)],
            labels=None,  # Bundles take them from the whole graph's.
            split=_Selection(1, Blocks.of([nodes]), training_split, 0),
            counts_from="the split",
            held_bytes=shared_bytes,
        )
        # The whole graph's features are filled and encoded already, by the training nodes.
        settings = self.settings.model_copy(update={"missing_features": "error", "encode": False})
        storing = Storing(build, raw, settings, whole.min_chunk_bytes)
        return (yield from store_graph(storing, edges_from=[edges]))

    def describe(self, result: Ingested) -> str:
        shape = result.shape
        return f"{shape.nodes:,} training nodes, and {shape.edges:,} edges between them."
