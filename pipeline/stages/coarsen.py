"""coarsen: one coarse node a part, with its members' mean features and its edges to other parts.

A coarse node is also joined to each of its members. Those edges are never stored.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.settings import Settings
from hopmill.wording import counted
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div, join_lanes
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, Work, unit, units
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.coarsen import add_by_part, mark_joined_parts
from pipeline.kernels.csr import Indices
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import count_labels
from pipeline.stages.partition.stage import Partition
from pipeline.stages.stored_csr import StoredCsr, UnweightedResult

MOST_LANES_AT_ONCE = 16
CORE_SECONDS_PER_ENTRY = 6e-9
CORE_SECONDS_PER_VALUE = 2e-9


class CoarsenSettings(Settings):
    enabled: bool = Field(
        description="Whether to add a coarse node for each part of the partition, as SEIGNN does."
    )


class CoarseNodes(UnweightedResult, frozen=True):
    coarse_nodes: int
    coarse_edges: int

    def read_features(self, columns: int) -> NDArray[np.float32]:
        features = np.empty((self.coarse_nodes, columns), np.float32)
        if self.coarse_nodes:
            stored = self.build.array("features")
            join_lanes((stored.read(0, lane) for lane in range(stored.layout.lanes)), features)
        return features

    def read_edges(self) -> NDArray[np.int32]:
        """(coarse_edges, 2), with the smaller part first, sorted."""
        return (
            self.build.array("edges").read(0) if self.coarse_nodes else np.empty((0, 2), np.int32)
        )


class Coarsen(GraphStage[CoarseNodes]):
    name = "coarsen"
    settings_type = CoarsenSettings
    settings: CoarsenSettings
    result_type = CoarseNodes
    depends_on = ("parts", "features")
    reads_undirected = True
    outputs = ("coarse nodes",)

    def plan(self, build: Build, graph: Graph) -> Phases[CoarseNodes]:
        if not self.settings.enabled:
            return CoarseNodes(build=build, coarse_nodes=0, coarse_edges=0)
        csr, features, partition = graph.csr, graph.features, graph.result(Partition)
        part, parts, groups = Shared(partition.read), partition.parts, len(csr.block_groups())
        most_pairs = min(partition.parts_asked * (partition.parts_asked - 1), csr.entries) // 2
        one_block = ArrayLayout.whole("float32", parts).model_dump(include={"rows", "block_rows"})
        means = build.new_array("features", features.layout.model_copy(update=one_block))
        layout = ArrayLayout.ragged("uint8", groups, parts, ceil_div(parts, 8))
        joined = build.new_scratch("joined", layout, groups * parts)
        edges = build.new_array("edges", ArrayLayout.ragged("int32", 1, most_pairs, 2), most_pairs)

        # Features that are read in place may come a whole row at a time, so in as few passes as
        # keep the workers busy.
        lanes, size = range(means.layout.lanes), 1
        if graph.ingested.in_place:
            size = min(ceil_div(len(lanes), self.context.budget.workers), MOST_LANES_AT_ONCE)
        mean_bytes = (features.layout.block_rows + (3 + 2 * size) * parts) * means.layout.row_bytes
        mean_bytes += features.reader_bytes
        edge_bytes = graph.block_bytes + parts**2 // 4 + 16 * most_pairs
        memory = Memory(shared_bytes=4 * graph.nodes, work_bytes=max(mean_bytes, edge_bytes))
        work = [
            Work(
                [f"features-{lane}" for lane in some],
                partial(_average, features, part, means, some),
                reads=[features],
            )
            for some in (lanes[first:][:size] for first in lanes[::size])
        ]
        work += units("joined", range(groups), partial(_mark, csr, part, parts, joined))
        seconds = graph.nodes * graph.ingested.shape.features * CORE_SECONDS_PER_VALUE
        seconds += csr.entries * CORE_SECONDS_PER_ENTRY
        yield Phase("reading the graph", work, memory, writes=[means, joined], core_seconds=seconds)

        work = [unit("edges", partial(_list_edges, joined, edges))]
        yield Phase("listing the edges", work, memory, [joined], writes=[edges], frees=[joined])
        return CoarseNodes(
            build=build,
            coarse_nodes=parts,
            coarse_edges=edges.block_sizes()[0],
            ignored_weights=csr.is_weighted,
        )

    def describe(self, result: CoarseNodes) -> str:
        return result.with_weights_note(
            f"{counted(result.coarse_nodes, 'coarse node')}, "
            f"{counted(result.coarse_edges, 'coarse edge')}."
        )


def _average(
    features: StoredArray, part: Shared[Indices], means: StoredArray, lanes: range
) -> list[Receipt]:
    (width,), parts, space = means.layout.row_shape, means.layout.rows, Workspace()
    sums = np.zeros((parts, len(lanes) * width))
    for block in range(features.layout.blocks):
        of_block = part.get()[slice(*features.layout.bounds(block))]
        for rows, column, values in features.tiles(block, lanes, space):
            add_by_part(values, of_block[rows], sums[:, column:][:, : values.shape[1]])
    sums /= count_labels(part.get(), parts)[:, None]
    each_lane = zip(lanes, np.hsplit(sums, len(lanes)), strict=True)
    return [Receipt(chunks=means.write(0, values, lane)) for lane, values in each_lane]


def _mark(
    csr: StoredCsr, part: Shared[Indices], parts: int, joined: StoredArray, group: int
) -> Receipt:
    """Writes a bit for each pair of parts that an edge in this group of blocks joins."""
    marks = np.zeros((parts, *joined.layout.row_shape), np.uint8)
    for block in csr.block_groups()[group]:
        mark_joined_parts(*csr.read(block), csr.row_starts[block], part.get(), marks)
    return Receipt(chunks=joined.write(group, marks))


def _list_edges(joined: StoredArray, edges: StoredArray) -> Receipt:
    pairs = []
    for part, marks in enumerate(joined.read_union()):
        others = np.flatnonzero(np.unpackbits(marks, bitorder="little")).astype(np.int32)
        pairs.append(np.stack([np.full_like(others, part), others], axis=1))
    return Receipt(chunks=edges.write(0, np.concatenate(pairs)))
