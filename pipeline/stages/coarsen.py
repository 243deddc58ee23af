"""coarsen: one coarse node a part, with its members' mean features and its edges to other parts.

A coarse node is also joined to each of its members. Those edges are never stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.settings import Settings
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div, join_lanes
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.kernels.coarsen import add_by_part, mark_joined_parts
from pipeline.kernels.csr import Indices
from pipeline.stages.base import Context
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.partition.labelling import count_labels
from pipeline.stages.partition.stage import PartitionSettings, count_parts, read_parts
from pipeline.stages.stored_csr import MAX_BLOCK_GROUPS, StoredCsr
from pipeline.stages.undirected import GraphSize, UndirectedStage

CORE_SECONDS_PER_ENTRY = 6e-9
CORE_SECONDS_PER_VALUE = 2e-9


class CoarsenSettings(Settings):
    enabled: bool


@dataclass(frozen=True)
class CoarseNodes:
    features: NDArray[np.float32]  # (coarse nodes, features)
    edges: NDArray[np.int32]  # (pairs, 2), the smaller part first, sorted.

    @classmethod
    def of(cls, coarsen: Build, columns: int) -> "CoarseNodes":
        features = np.empty((coarsen.outcome.facts["coarse_nodes"], columns), np.float32)
        if not len(features):
            return cls(features, np.empty((0, 2), np.int32))
        stored = coarsen.array("features")
        join_lanes((stored.read(0, lane) for lane in range(stored.layout.lanes)), features)
        return cls(features, coarsen.array("edges").read(0))


def most_coarse(context: Context, size: GraphSize) -> tuple[int, int]:
    """The most coarse nodes and coarse edges that the settings can give."""
    if not context.config.section("coarsen", CoarsenSettings).enabled:
        return 0, 0
    parts = count_parts(context.config.section("partition", PartitionSettings), size.nodes)
    return parts, min(parts * (parts - 1), size.entries) // 2


class Coarsen(UndirectedStage):
    name = "coarsen"
    format_version = 1
    results = ("features", "edges")
    settings_type = CoarsenSettings
    settings: CoarsenSettings

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return {
            "the parts": inputs["partition"].outcome.outputs["parts"],
            "the features": inputs["ingest"].outcome.outputs["features"],
        }

    def estimate(self, done: Inputs) -> Estimate:
        size = self.expected_size(done)
        (parts, pairs), shape = most_coarse(self.context, size), size.geometry.shape
        size_bytes = 4 * parts * shape.features + 8 * pairs
        seconds = size.entries * CORE_SECONDS_PER_ENTRY
        seconds += shape.nodes * shape.features * CORE_SECONDS_PER_VALUE
        return Estimate(
            units=size.geometry.features.lanes + min(size.blocks, MAX_BLOCK_GROUPS) + 1,
            files=2 * (size.geometry.features.lanes + MAX_BLOCK_GROUPS),
            memory=[self._memory(size)],
            worst_memory=[self._memory(self.worst_size(done))],
            result_bytes=size_bytes,
            scratch_bytes=MAX_BLOCK_GROUPS * parts**2 // 8,
            peak_disk_bytes=size_bytes + MAX_BLOCK_GROUPS * parts**2 // 8,
            final_disk_bytes=size_bytes,
            core_seconds=seconds if parts else 0,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        outputs = {"coarse nodes": build.fingerprint}
        if not self.settings.enabled:
            return Outcome(outputs=outputs, facts={"coarse_nodes": 0, "coarse_edges": 0})
        csr, size = StoredCsr.of(self.undirected(inputs)), self.size(inputs)
        part, parts = read_parts(inputs["partition"]), inputs["partition"].outcome.facts["parts"]
        features = ingested_features(self.context.dataset, inputs["ingest"])
        groups = csr.block_groups()
        one_block = ArrayLayout.whole("float32", parts).model_dump(include={"rows", "block_rows"})
        build.declare(
            {
                "features": features.layout.model_copy(update=one_block),
                "joined": ArrayLayout.ragged("uint8", len(groups), parts, ceil_div(parts, 8)),
                "edges": ArrayLayout.ragged("int32", 1, most_coarse(self.context, size)[1], 2),
            }
        )
        means, joined, edges = map(build.array, ("features", "joined", "edges"))
        tasks = [
            Task.single(f"features-{lane}", _write_means, features, part, means, lane)
            for lane in range(features.layout.lanes)
        ] + [
            Task.single(f"joined-{index}", _mark, csr, blocks, part, parts, joined, index)
            for index, blocks in enumerate(groups)
        ]
        build.expect_units(len(tasks) + 1)
        yield Phase("reading the graph", tasks, self._memory(size))
        task = Task.single("edges", _write_edges, joined, edges)
        yield Phase("listing the edges", [task], self._memory(size), [joined])
        build.free(["joined"])
        facts = {"coarse_nodes": parts, "coarse_edges": edges.offsets(0)[-1]}
        return Outcome(outputs=outputs, facts=facts)

    def describe(self, facts: Mapping[str, Any]) -> str:
        return f"{facts['coarse_nodes']:,} coarse nodes, {facts['coarse_edges']:,} coarse edges."

    def _memory(self, size: GraphSize) -> Memory:
        (parts, pairs), features = most_coarse(self.context, size), size.geometry.features
        mean_bytes = (features.block_rows + 5 * parts) * features.row_bytes
        edge_bytes = size.block_bytes + parts**2 // 4 + 16 * pairs
        return Memory(shared_bytes=4 * size.nodes, task_bytes=max(mean_bytes, edge_bytes))


def _write_means(
    unit: str, features: StoredArray, part: Indices, means: StoredArray, lane: int
) -> Receipt:
    sums = np.zeros((means.layout.rows, *means.layout.row_shape))
    for block in range(features.layout.blocks):
        add_by_part(features.read(block, lane), part[slice(*features.layout.bounds(block))], sums)
    sums /= count_labels(part, len(sums))[:, None]
    return Receipt(unit=unit, chunks=means.write(0, sums, lane))


def _mark(
    unit: str,
    csr: StoredCsr,
    blocks: range,
    part: Indices,
    parts: int,
    joined: StoredArray,
    index: int,
) -> Receipt:
    marks = np.zeros((parts, *joined.layout.row_shape), np.uint8)
    for block in blocks:
        mark_joined_parts(*csr.read(block), csr.row_starts[block], part, marks)
    return Receipt(unit=unit, chunks=joined.write(index, marks))


def _write_edges(unit: str, joined: StoredArray, edges: StoredArray) -> Receipt:
    pairs = []
    for own, row in enumerate(joined.read_union()):
        others = np.flatnonzero(np.unpackbits(row, bitorder="little")).astype(np.int32)
        pairs.append(np.stack([np.full_like(others, own), others], axis=1))
    return Receipt(unit=unit, chunks=edges.write(0, np.concatenate(pairs)))
