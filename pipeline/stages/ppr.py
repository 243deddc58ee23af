"""ppr: each target's nodes of highest personalised PageRank, and the subgraphs bundle.

Pushes read the graph at random, so they go through a mapped file, whose pages the system can
reclaim. The bundle holds just such a file, so its graph is written first and serves for both.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.bundle import TRAINING_PREFIX
from hopmill.settings import Settings
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div, ceil_power_of_two
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.bundles import BLOCKS_PER_UNIT, BundleArray, BundleWriter
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.kernels import ppr as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.base import training_inputs
from pipeline.stages.coarsen import CoarseNodes, most_coarse
from pipeline.stages.geometry import index_dtype_for
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.partition.labelling import count_labels
from pipeline.stages.partition.stage import read_parts
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.targets import Targets, describe_task, id_table, target_fingerprints
from pipeline.stages.undirected import GraphSize, UndirectedStage

MIN_LIST_BLOCKS, MAX_LIST_BLOCKS = 16, 1024
UNIT_EDGES_PUSHED = 500_000_000
CORE_SECONDS_PER_EDGE_PUSHED = 1.5e-9
CORE_SECONDS_PER_BYTE_WRITTEN = 4e-9


class PprSettings(Settings):
    top_k: int = Field(ge=1, le=4096)
    alpha: float = Field(ge=0.001, le=1)
    epsilon: float = Field(ge=1e-12, le=1)
    rows: Literal["split", "all"]


@dataclass(frozen=True)
class PushGraph:
    """The graph with its coarse nodes, as `pipeline.kernels.ppr` takes it."""

    indptr: NDArray[np.int64]
    indices: Indices
    part: Indices
    coarse_indptr: NDArray[np.int64]
    coarse_indices: Indices

    @classmethod
    def of(
        cls, indptr: NDArray[np.int64], indices: Indices, part: Indices, coarse: CoarseNodes
    ) -> "PushGraph":
        nodes, parts = len(indptr) - 1, len(coarse.features)
        part = part if parts else part[:0]
        rows, columns = np.concatenate([coarse.edges, coarse.edges[:, ::-1]]).T
        members, joined = count_labels(part, parts), np.bincount(rows, minlength=parts)
        coarse_indptr = np.concatenate([[0], (members + joined).cumsum()])
        coarse_indices = np.empty(coarse_indptr[-1], index_dtype_for(nodes + parts))
        kernels.fill_members(part, coarse_indptr.copy(), coarse_indices)
        # A coarse edge's place is its rank by row, plus all the members up to its row's.
        order = np.argsort(rows, kind="stable")
        places = np.arange(len(rows)) + members.cumsum()[rows[order]]
        coarse_indices[places] = np.int64(nodes) + columns[order]
        return cls(indptr, indices, part, coarse_indptr, coarse_indices)

    def top_scores(
        self, targets: NDArray[np.int64], settings: PprSettings, table_bits: int
    ) -> tuple[Indices, NDArray[np.float32]]:
        nodes = np.empty((len(targets), settings.top_k), self.coarse_indices.dtype)
        scores = np.empty(nodes.shape, np.float32)
        graph = self.indptr, self.indices, self.part, self.coarse_indptr, self.coarse_indices
        alpha, epsilon = settings.alpha, settings.epsilon
        kernels.top_scores(*graph, targets, alpha, epsilon, table_bits, nodes, scores)
        return nodes, scores


class Ppr(UndirectedStage):
    name = "ppr"
    format_version = 1
    bundle_kind = "subgraphs"
    settings_type = PprSettings
    settings: PprSettings

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        # The training graph follows from these.
        return {
            "the coarse nodes": inputs["coarsen"].outcome.outputs["coarse nodes"],
            **target_fingerprints(inputs["ingest"]),
        }

    def estimate(self, done: Inputs) -> Estimate:
        size, worst, settings = self.expected_size(done), self.worst_size(done), self.settings
        geometry, shape = size.geometry, size.geometry.shape
        targets = shape.nodes if settings.rows == "all" else shape.targets
        list_bytes = targets * settings.top_k * (4 + geometry.index_bytes)
        graph_bytes = size.entries * geometry.index_bytes + shape.nodes * (12 + 4 * shape.features)
        bundle_bytes = graph_bytes + list_bytes + targets * (20 + shape.label_columns)
        bundle_bytes *= 1 + self.is_inductive  # At most.
        return Estimate(
            units=self._units(size, size.blocks, targets),
            memory=[self._push_memory(size, targets), self._bundle_memory(size, targets)],
            worst_memory=[self._push_memory(worst, targets), self._bundle_memory(worst, targets)],
            files=self._units(size, size.blocks, targets)
            + 2 * self._list_layout(size, targets).blocks,
            result_bytes=bundle_bytes,
            scratch_bytes=list_bytes,
            peak_disk_bytes=bundle_bytes + list_bytes,
            final_disk_bytes=bundle_bytes
            + (list_bytes if list_bytes <= self.store_settings.keep_bytes else 0),
            core_seconds=targets * self._edges_pushed(size) * CORE_SECONDS_PER_EDGE_PUSHED
            + bundle_bytes * CORE_SECONDS_PER_BYTE_WRITTEN,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        ingest = trained_on = inputs["ingest"]
        targets = Targets.chosen(ingest, self.name, self.settings.rows)
        # Each graph's prefix, builds and targets, and those in the whole graph.
        views, ids = [("", inputs, targets, targets)], id_table([targets])
        if self.is_inductive:
            trained_on = (own := training_inputs(inputs))["ingest"]
            views += [
                (TRAINING_PREFIX, own, Targets.every_node(trained_on), Targets.training(ingest))
            ]
        build.expect_units(
            len(ids)
            + sum(
                self._units(self.size(b), len(StoredCsr.of(self.undirected(b)).blocks), t.total)
                for _, b, t, _ in views
            )
        )
        assert self.bundle_path is not None
        memory = self._bundle_memory(self.size(inputs), targets.total)
        bundle = BundleWriter(self.bundle_path, build, memory)
        if bundle.is_published():  # Nothing reads its scratch again, so that needs no repair.
            build.free(build.scratch_arrays)
        else:
            yield bundle.write({}, ids)
            for view in views:
                yield from self._write_graph(build, bundle, *view)
            bundle.publish(**self.provenance(build, inputs), **describe_task(ingest, trained_on))
        facts = {
            "targets": targets.total,
            "top_k": self.settings.top_k,
            "lists_with_coarse_nodes": build.total("with_coarse"),
        }
        return Outcome(outputs={"subgraphs": build.fingerprint}, facts=facts)

    def _write_graph(
        self,
        build: Build,
        bundle: BundleWriter,
        prefix: str,
        inputs: Inputs,
        targets: Targets,
        in_whole_graph: Targets,
    ) -> Generator[Phase, None, None]:
        ingest, size = inputs["ingest"], self.size(inputs)
        csr, part = StoredCsr.of(self.undirected(inputs)), read_parts(inputs["partition"])
        coarse = CoarseNodes.of(inputs["coarsen"], size.geometry.shape.features)
        features = ingested_features(self.context.dataset, ingest)
        arrays = {
            **in_whole_graph.node_arrays(),
            "node_index": targets.node_arrays()["node_index"],
            "degree": targets.degrees(csr),
            **_graph_arrays(csr),
            "features": Targets.every_node(ingest).rows_of(features, "float32"),
            "part": BundleArray.whole(part),
            "coarse_features": BundleArray.whole(coarse.features),
            "coarse_edges": BundleArray.whole(coarse.edges),
        }
        yield bundle.write({prefix + name: array for name, array in arrays.items()})

        indptr, indices, nodes = (
            bundle.mapped(prefix + name) for name in ("indptr", "indices", "node_index")
        )
        graph = PushGraph.of(indptr, indices, part, coarse)
        dtypes = {"ppr_nodes": graph.coarse_indices.dtype.name, "ppr_scores": "float32"}
        layouts = {prefix + n: self._list_layout(size, targets.total, t) for n, t in dtypes.items()}
        build.declare(layouts)
        lists = [build.array(name) for name in layouts]
        tasks = [
            Task.single(
                f"{prefix}push-{block}", self._push, graph, size, nodes, lists, block, prefix
            )
            for block in range(lists[0].layout.blocks)
        ]
        yield Phase("pushing", tasks, self._push_memory(size, targets.total))
        del graph, tasks
        yield bundle.write({array.path.name: _copy_of(array) for array in lists})

    def tidy(self, build: Build, inputs: Inputs) -> None:
        self.free_unless_small(build, build.record.arrays)

    def describe(self, facts: Mapping[str, Any]) -> str:
        share = facts["lists_with_coarse_nodes"] / facts["targets"]
        return (
            f"The top {facts['top_k']} of {facts['targets']:,} nodes, {share:.0%} with a coarse "
            f"node among them, in {self.bundle_path}."
        )

    def _push(
        self,
        unit: str,
        graph: PushGraph,
        size: GraphSize,
        targets: NDArray[np.int64],
        lists: list[StoredArray],
        block: int,
        prefix: str,
    ) -> Receipt:
        own = np.array(targets[slice(*lists[0].layout.bounds(block))])
        nodes, scores = graph.top_scores(own, self.settings, self._table_bits(size))
        return Receipt(
            unit=unit,
            chunks=lists[0].write(block, nodes) | lists[1].write(block, scores),
            result={f"{prefix}with_coarse": int((nodes.max(axis=1) >= size.nodes).sum())},
        )

    def _edges_pushed(self, size: GraphSize) -> int:
        """The bound for one target or, on a small graph, enough sweeps to converge."""
        alpha, epsilon = self.settings.alpha, self.settings.epsilon
        sweeps = 1 - math.log(epsilon) / alpha
        return math.ceil(min(1 / (alpha * epsilon), sweeps * (size.entries + 2 * size.nodes)))

    def _table_bits(self, size: GraphSize) -> int:
        nodes = size.nodes + most_coarse(self.context, size)[0]
        return kernels.table_bits(
            nodes, size.max_degree, self.settings.alpha, self.settings.epsilon
        )

    def _list_layout(self, size: GraphSize, targets: int, dtype: str = "float32") -> ArrayLayout:
        """Units of about a second, enough to share out, and not so many as to swamp a folder."""
        by_work = UNIT_EDGES_PUSHED // self._edges_pushed(size)
        by_count = max(min(size.geometry.min_chunk_bytes // 2048, targets // MIN_LIST_BLOCKS), 16)
        rows = max(min(by_work, by_count), ceil_div(targets, MAX_LIST_BLOCKS))
        block_rows = ceil_power_of_two(min(rows, targets))
        return ArrayLayout(
            dtype=dtype, rows=targets, block_rows=block_rows, columns=self.settings.top_k
        )

    def _push_memory(self, size: GraphSize, targets: int) -> Memory:
        table_bytes = kernels.SLOT_BYTES << self._table_bits(size)
        list_bytes = self._list_layout(size, targets).block_rows * self.settings.top_k * 12
        return Memory(self._shared_bytes(size, targets), table_bytes + list_bytes)

    def _bundle_memory(self, size: GraphSize, targets: int) -> Memory:
        lists = self._list_layout(size, targets, "int64")
        task_bytes = max(
            size.geometry.joined_features_bytes,
            lists.block_rows * lists.row_bytes,
            size.block_bytes,
            2 * size.geometry.chunk_bytes,
        )
        return Memory(self._shared_bytes(size, targets), task_bytes)

    def _shared_bytes(self, size: GraphSize, targets: int) -> int:
        """The targets, each node's part, each part's members, and the coarse graph."""
        parts, pairs = most_coarse(self.context, size)
        node_bytes = size.nodes * (6 + size.geometry.index_bytes) + 8 * targets
        return node_bytes + 100 * pairs + 4 * parts * size.geometry.shape.features

    def _units(self, size: GraphSize, blocks: int, targets: int) -> int:
        geometry, pushes = size.geometry, self._list_layout(size, targets).blocks
        files = [blocks] * 3 + [pushes] * 2 + [1] * 4
        files += [geometry.features.blocks] + [geometry.labels.blocks] * 2
        return pushes + sum(ceil_div(count, BLOCKS_PER_UNIT) for count in files)


def _graph_arrays(csr: StoredCsr) -> dict[str, BundleArray]:
    def offsets(block: int) -> Iterator[NDArray[Any]]:
        # Each block's first offset is the last of the block before.
        yield csr.indptr.read(block)[bool(block) :] + csr.entry_starts[block]

    rows = [stop - start + (not start) for start, stop in pairwise(csr.row_starts)]
    entries = [stop - start for start, stop in pairwise(csr.entry_starts)]
    return {
        "indptr": BundleArray("int64", (), rows, offsets),
        "indices": BundleArray(
            csr.indices.layout.dtype, (), entries, lambda b: [csr.indices.read(b)]
        ),
    }


def _copy_of(array: StoredArray) -> BundleArray:
    layout = array.layout
    rows = [len(range(*layout.bounds(block))) for block in range(layout.blocks)]
    return BundleArray(
        layout.dtype, layout.row_shape, rows, lambda block: [array.read(block)], [array]
    )
