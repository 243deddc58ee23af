"""ingest on the training view: the training nodes and the edges between them, as a graph.

The nodes of the types that are not predicted all stay.

It is renumbered and cut into blocks by its own counts. So nothing that is built on it can depend on
any other node, not even by way of a block boundary.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import COUNT_NAMES, ENCODE, Column, Preparation
from hopmill.errors import InputError
from hopmill.wording import counted
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.bundle_files import Blocks
from pipeline.engine.phases import Phase, Phases, units
from pipeline.engine.shared import Shared
from pipeline.sources.base import GraphShape, RawGraph, RawRelation, Table
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.storing import ARRAYS, Storing, numbered_names
from pipeline.stages.ingest.writing import content_fingerprints, store_graph
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_edges import Span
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
        whole, geometry, edges = graph.ingested, graph.geometry, graph.ingested.stored_edges
        if not whole.train:
            raise InputError("No node is in the training split. Add --set inductive=false.")
        training = Targets.of(whole, [Split.TRAIN], with_other_types=True)
        features = training.rows_of(graph.features)
        ranks = Shared(lambda: training.mask.get().cumsum(dtype=geometry.index_dtype))  # From 1.
        # Counts and statistics would tell of edges to other nodes, so they are made again.
        statistics = _statistics(whole)
        columns = (
            whole.shape.features
            - len(statistics)
            - len(COUNT_NAMES) * self.settings.adds_plain_counts
        )

        def training_edges(span: Span) -> NDArray[Any]:
            rows, is_train = edges.read_rows(span), training.mask.get()
            pairs = rows[:, :2].astype(geometry.index_dtype, copy=False)
            is_kept = is_train[pairs[:, 0]] & is_train[pairs[:, 1]]
            rows = rows[is_kept]
            rows[:, :2] = ranks.get()[pairs[is_kept]] - 1
            return np.asarray(rows)

        def training_features(block: int) -> NDArray[Any]:
            (rows,) = features.produce(block)
            return rows[:, :columns]

        def training_split(_block: int) -> NDArray[Any]:
            return np.broadcast_to(Split.TRAIN, (whole.train, 1))

        def count(number: int) -> Receipt:
            return Receipt(found={"kept": len(training_edges(edges.spans[number]))})

        shared_bytes = graph.nodes * (2 + geometry.index_bytes)
        work_bytes = max(4 * edges.span_bytes, graph.joined_features_bytes)
        work = units("count", range(len(edges.spans)), count)
        memory, every_edge = Memory(shared_bytes, work_bytes), {"kept": edges.span_rows}
        yield Phase("counting the edges", work, memory, reads=edges.arrays, guess=every_edge)

        relations = []
        for place, relation in enumerate(edges.relations):
            spans = list(edges.spans_of(place))
            kept = Blocks.of([build.found(work[span.number].units[0])["kept"] for span in spans])
            width = 2 + len(relation.values) + edges.is_weighted
            select = partial(lambda spans, at: training_edges(spans[at]), spans)
            relations.append(
                RawRelation(
                    **asdict(replace(relation, rows=min(kept.rows, relation.rows))),
                    table=_Selection(width, kept, select, work_bytes),
                    weight=width - 1 if edges.is_weighted else None,
                )
            )
        rows, others = sum(each.rows for each in relations), whole.shape.other_nodes
        raw = RawGraph(
            GraphShape(training.total, rows, columns, whole.train, other_nodes=others),
            relations,
            [_Selection(columns, features.blocks, training_features, work_bytes)],
            labels=None,  # Bundles take them from the whole graph's.
            split=_Selection(1, Blocks.of([whole.train]), training_split, 0),
            counts_from="the split",
            held_bytes=shared_bytes,
            node_types=whole.node_types | dict.fromkeys([*whole.node_types][:1], whole.train),
        )
        # The whole graph's features are filled and encoded already, by the training nodes.
        changes = {"missing_features": "error", "encode": any(each.curve for each in statistics)}
        like = Preparation(
            kind="hops",
            settings={ENCODE: True},
            columns=[*(Column(name=name) for name in numbered_names(columns)), *statistics],
        )
        settings = self.settings.model_copy(update=changes)
        storing = Storing(build, raw, settings, geometry.min_chunk_bytes, like)
        return (yield from store_graph(storing, edges_from=edges.arrays))

    def describe(self, result: Ingested) -> str:
        shape = result.shape
        nodes = counted(result.train, "training node")
        if shape.other_nodes:
            nodes += f", {counted(shape.other_nodes, 'node')} of other types"
        return f"{nodes}, and {counted(shape.edges, 'edge')} between them."


def _statistics(whole: Ingested) -> list[Column]:
    """They are the last of its columns."""
    count, columns = whole.counts["edge_statistics"], whole.columns or []
    return [Column(**fields) for fields in columns[len(columns) - count :]]
