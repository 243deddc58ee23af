"""ppr: each target's nodes of highest personalised PageRank, and the subgraphs bundle.

Pushes read the graph at random, so they go through a mapped file, whose pages the system can
reclaim. The bundle holds just such a file, so its graph is written first and serves for both.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.bundle import TRAINING_PREFIX
from hopmill.settings import Settings
from hopmill.wording import counted
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div, ceil_power_of_two
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.bundle_files import Blocks, BundleArray
from pipeline.engine.bundle_plan import BundlePlan
from pipeline.engine.phases import Phase, Phases, units
from pipeline.engine.shared import Shared
from pipeline.kernels import ppr as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.bundling import ROW_OUTPUTS, BundleStage, RowSet, WhichRows, id_table
from pipeline.stages.coarsen import Coarsen
from pipeline.stages.geometry import index_dtype_for
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import count_labels
from pipeline.stages.partition.stage import Partition
from pipeline.stages.stored_csr import StoredCsr, UnweightedResult
from pipeline.stages.targets import Targets

MIN_LIST_BLOCKS, MAX_LIST_BLOCKS = 16, 1024
UNIT_EDGES_PUSHED = 500_000_000
CORE_SECONDS_PER_EDGE_PUSHED = 0.7e-9


class PprSettings(Settings):
    top_k: int = Field(
        ge=1,
        le=4096,
        description="The number of nodes in each target node's list, ranked by personalised "
        "PageRank (PPR).",
    )
    alpha: float = Field(
        ge=0.001, le=1, description="The probability that PPR's random walk restarts at each step."
    )
    epsilon: float = Field(
        ge=1e-12,
        le=1,
        description="The accuracy of PPR. A node's score is too low by at most this times its "
        "degree.",
    )
    rows: WhichRows

    def most_reached(self, nodes: int) -> int:
        return kernels.most_reached(nodes, self.alpha, self.epsilon, self.top_k)


class PprLists(UnweightedResult, frozen=True):
    targets: int
    top_k: int
    lists_with_coarse_nodes: int | None  # Unknown if the lists came from another bundle.


def load_graph(bundle: Path, prefix: str = "") -> kernels.CoarsenedGraph:
    indptr, indices, part, pairs, coarse_features = (
        _mapped(bundle / f"{prefix}{name}.npy")
        for name in ("indptr", "indices", "part", "coarse_edges", "coarse_features")
    )
    nodes, parts = len(indptr) - 1, len(coarse_features)
    part = part if parts else part[:0]
    rows, columns = np.concatenate([pairs, pairs[:, ::-1]]).T
    members, joined = count_labels(part, parts), np.bincount(rows, minlength=parts)
    coarse_indptr = np.concatenate([[0], (members + joined).cumsum()])
    coarse_indices = np.empty(coarse_indptr[-1], index_dtype_for(nodes + parts))
    kernels.fill_members(part, coarse_indptr.copy(), coarse_indices)
    # A coarse edge's place is its rank by row, plus all the members up to its row's.
    order = np.argsort(rows, kind="stable")
    places = np.arange(len(rows)) + members.cumsum()[rows[order]]
    coarse_indices[places] = np.int64(nodes) + columns[order]
    degrees = np.empty(nodes + parts, np.uint8)
    kernels.fill_degrees(indptr, int(parts > 0), degrees)
    kernels.fill_degrees(coarse_indptr, 0, degrees[nodes:])
    return kernels.CoarsenedGraph(indptr, indices, part, coarse_indptr, coarse_indices, degrees)


def top_lists(
    graph: kernels.CoarsenedGraph, targets: NDArray[np.int64], settings: PprSettings
) -> tuple[Indices, NDArray[np.float32]]:
    """Each target's best nodes, and their scores."""
    nodes = np.empty((len(targets), settings.top_k), graph.coarse_indices.dtype)
    scores = np.empty(nodes.shape, np.float32)
    space = kernels.PushSpace.for_nodes(settings.most_reached(len(graph.degrees)))
    order = np.argsort(kernels.twin_keys(graph, targets))
    kernels.top_scores(
        graph, space, targets, order, settings.alpha, settings.epsilon, nodes, scores
    )
    return nodes, scores


class Ppr(BundleStage[PprLists]):
    name = "ppr"
    settings_type = PprSettings
    settings: PprSettings
    result_type = PprLists
    depends_on = ("coarse nodes", *ROW_OUTPUTS)  # The first follows from graph and features.
    reads_undirected = True
    outputs = ("subgraphs",)
    bundle_kind = "subgraphs"
    repeats_training_rows = True

    def plan_bundle(
        self, build: Build, bundle: BundlePlan, row_sets: Sequence[RowSet]
    ) -> Phases[PprLists]:
        for rows in reversed(row_sets):
            graph, prefix = rows.graph, TRAINING_PREFIX if rows.graph.view.training else ""
            coarse, geometry = graph.result(Coarsen), graph.geometry
            dtype = index_dtype_for(graph.nodes + coarse.coarse_nodes)
            lists = [
                build.new_scratch(f"{prefix}ppr_nodes", self._list_layout(rows, dtype)),
                build.new_scratch(f"{prefix}ppr_scores", self._list_layout(rows, "float32")),
            ]
            list_bytes = lists[0].layout.block_rows * (self.settings.top_k * 12 + 24)
            copy_bytes = graph.joined_features_bytes, graph.block_bytes, 2 * geometry.chunk_bytes
            # The targets, each node's part and degree, each part's members, and the coarse graph.
            shared_bytes = graph.nodes * (7 + geometry.index_bytes) + 8 * rows.targets.total
            shared_bytes += 100 * coarse.coarse_edges
            shared_bytes += 4 * coarse.coarse_nodes * geometry.shape.features
            memory = Memory(shared_bytes, max(list_bytes, *copy_bytes))

            arrays = {prefix + name: array for name, array in _graph_arrays(rows).items()}
            yield bundle.phase(arrays | ({} if prefix else id_table([rows])), memory)
            copies = {f"{array.name}.npy": _copy_of(array) for array in lists}
            if bundle.needs_computing(copies):
                yield self._pushing(rows, bundle.staging, prefix, lists, shared_bytes, list_bytes)
            yield bundle.phase(copies, memory)
        counts = build.all_found("with_coarse")
        return PprLists(
            build=build,
            targets=row_sets[-1].targets.total,
            top_k=self.settings.top_k,
            lists_with_coarse_nodes=sum(counts) if counts else None,
            ignored_weights=row_sets[-1].graph.csr.is_weighted,
        )

    def describe(self, result: PprLists) -> str:
        count, coarse = result.lists_with_coarse_nodes, ""
        if count is not None:
            coarse = f" {count / result.targets:.0%} with a coarse node among them,"
        return result.with_weights_note(
            f"Lists of the top {result.top_k} by PPR for {counted(result.targets, 'node')},"
            f"{coarse} in {self.bundle_path}."
        )

    def _pushing(
        self,
        rows: RowSet,
        bundle: Path,
        prefix: str,
        lists: Sequence[StoredArray],
        shared_bytes: int,
        list_bytes: int,
    ) -> Phase:
        graph, settings, real_nodes = rows.graph, self.settings, rows.graph.nodes
        coarse_nodes = graph.result(Coarsen).coarse_nodes and graph.result(Partition).parts_asked
        space_bytes = kernels.PushSpace.bytes_for(settings.most_reached(real_nodes + coarse_nodes))
        push_graph = Shared(load_graph, bundle, prefix)

        def push(block: int) -> Receipt:
            targets = _mapped(bundle / f"{prefix}node_index.npy")
            chosen = np.array(targets[slice(*lists[0].layout.bounds(block))])
            nodes, scores = top_lists(push_graph.get(), chosen, settings)
            return Receipt(
                chunks=lists[0].write(block, nodes) | lists[1].write(block, scores),
                found={f"{prefix}with_coarse": int((nodes.max(axis=1) >= real_nodes).sum())},
            )

        edges_pushed = rows.targets.total * self._edges_pushed(graph)
        return Phase(
            "pushing",
            units(f"{prefix}push", range(lists[0].layout.blocks), push),
            Memory(shared_bytes, space_bytes + list_bytes),
            writes=lists,
            core_seconds=edges_pushed * CORE_SECONDS_PER_EDGE_PUSHED,
        )

    def _edges_pushed(self, graph: Graph) -> int:
        """The bound for one target or, on a small graph, enough sweeps to converge."""
        alpha, epsilon = self.settings.alpha, self.settings.epsilon
        sweeps = 1 - math.log(epsilon) / alpha
        return math.ceil(min(1 / (alpha * epsilon), sweeps * (graph.csr.entries + 2 * graph.nodes)))

    def _list_layout(self, rows: RowSet, dtype: str) -> ArrayLayout:
        """Units of about a second, enough to share out, and not so many as to swamp a folder."""
        targets, chunk_bytes = rows.targets.total, rows.graph.geometry.min_chunk_bytes
        by_work = UNIT_EDGES_PUSHED // self._edges_pushed(rows.graph)
        by_count = max(min(chunk_bytes // 2048, targets // MIN_LIST_BLOCKS), 16)
        unit_rows = max(min(by_work, by_count), ceil_div(targets, MAX_LIST_BLOCKS))
        block_rows = ceil_power_of_two(min(unit_rows, targets))
        return ArrayLayout(
            dtype=dtype, rows=targets, block_rows=block_rows, columns=self.settings.top_k
        )


def _graph_arrays(rows: RowSet) -> Mapping[str, BundleArray]:
    graph, columns = rows.graph, rows.graph.ingested.shape.features
    coarse = graph.result(Coarsen)
    return {
        **rows.arrays(),
        **_csr_arrays(graph.csr),
        "node_index.npy": rows.node_numbers(in_view=True),
        "features.npy": Targets.of(graph.ingested).rows_of(graph.features),
        "part.npy": BundleArray.whole("int32", (graph.nodes,), graph.result(Partition).read),
        "coarse_features.npy": BundleArray.whole(
            "float32", (coarse.coarse_nodes, columns), lambda: coarse.read_features(columns)
        ),
        "coarse_edges.npy": BundleArray.whole("int32", (coarse.coarse_edges, 2), coarse.read_edges),
    }


def _csr_arrays(csr: StoredCsr) -> Mapping[str, BundleArray]:
    def offsets(block: int) -> Iterator[NDArray[Any]]:
        # Each block's first offset is the last of the block before.
        yield csr.indptr.read(block)[bool(block) :] + csr.entry_starts[block]

    offset_blocks = Blocks.of(np.diff([-1, *csr.row_starts[1:]]).tolist())
    entry_blocks = Blocks.of(np.diff(csr.entry_starts).tolist())
    return {
        "indptr.npy": BundleArray.of("int64", (), offset_blocks, offsets),
        "indices.npy": BundleArray.of(
            csr.indices.layout.dtype, (), entry_blocks, lambda block: [csr.indices.read(block)]
        ),
    }


def _copy_of(array: StoredArray) -> BundleArray:
    layout = array.layout
    blocks = Blocks.of([len(range(*layout.bounds(block))) for block in range(layout.blocks)])
    return BundleArray.of(
        layout.dtype, layout.row_shape, blocks, lambda b: [array.read(b)], [array]
    )


def _mapped(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, mmap_mode="r"))
