"""The memory of each kind of phase, and the widest slab that the budget allows."""

from dataclasses import dataclass, replace

from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.bundles import BLOCKS_PER_UNIT
from pipeline.kernels.hops import padded_width
from pipeline.stages.geometry import Geometry
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings

# A task's lists of rows and nodes, their degrees, offsets and scales.
BOOKKEEPING_BYTES_PER_ROW = 80
SEGMENTS_PER_BLOCK = 16
GROUP_BYTES_PER_NODE = 5
LABEL_LOAD_CHUNKS = 5  # A block of labels, and the lists of its training nodes.


@dataclass(frozen=True)
class Sizing:
    geometry: Geometry
    settings: Neighbor2SeqSettings
    block_rows: int  # Of the largest CSR block.
    block_entries: int
    group_bytes: int = 0  # For each node, to say which labels it gives and which it gets.

    def of_labels(self, classes: int) -> "Sizing":
        """The same graph, with the label hops in the features' place."""
        shape = replace(self.geometry.shape, features=classes + 1)
        return replace(
            self,
            geometry=replace(self.geometry, shape=shape),
            settings=self.settings.model_copy(update={"hops": self.settings.label_hops}),
            group_bytes=GROUP_BYTES_PER_NODE,
        )

    @property
    def segment_rows(self) -> int:
        """The bundle is put together so many rows at a time: few enough to stay in cache."""
        return max(self.geometry.features.block_rows // SEGMENTS_PER_BLOCK, 1)

    @property
    def reach_memory(self) -> Memory:
        nodes = self.geometry.shape.nodes
        return Memory((3 + self.group_bytes) * nodes, nodes // 8 + self._block_bytes(copies=1))

    def hop_memory(self, lanes: int) -> Memory:
        geometry = self.geometry
        columns = lanes * geometry.lane_columns
        node_bytes = 4 * padded_width(columns) + 1 + 4 * (self.settings.operator == "symmetric")
        load_bytes = geometry.features.block_rows * (geometry.features.row_bytes + 8)
        if self.group_bytes:
            node_bytes += self.group_bytes
            load_bytes = LABEL_LOAD_CHUNKS * geometry.chunk_bytes
        compute_bytes = self._block_bytes(copies=2) + self.block_rows * 4 * columns
        return Memory(geometry.shape.nodes * node_bytes, max(load_bytes, compute_bytes))

    @property
    def bundle_memory(self) -> Memory:
        geometry = self.geometry
        mass_bytes = self.block_rows * (8 * self.settings.hops + BOOKKEEPING_BYTES_PER_ROW)
        segment_bytes = geometry.joined_features_bytes // SEGMENTS_PER_BLOCK
        # The units of hop 0 take whole blocks. In inductive mode it has up to twice as many.
        units = ceil_div(2 * geometry.features.blocks, BLOCKS_PER_UNIT)
        return Memory(
            shared_bytes=(2 + GROUP_BYTES_PER_NODE * bool(self.settings.label_hops))
            * geometry.shape.nodes,
            task_bytes=max(segment_bytes, mass_bytes, 2 * geometry.chunk_bytes),
            large_tasks=units * (1 + (self.settings.dtype == "float16")),
            large_task_bytes=geometry.joined_features_bytes,
        )

    def lanes_per_slab(self, budget: Budget) -> int:
        """As few slabs as leave room for every worker that fits, and those of even width."""
        lanes, workers = self.geometry.features.lanes, budget.workers_for(self.hop_memory(1))
        most = max(n for n in range(1, lanes + 1) if budget.allows(self.hop_memory(n), workers))
        return ceil_div(lanes, ceil_div(lanes, most))

    def _block_bytes(self, copies: int) -> int:
        entry_bytes = copies * self.block_entries * self.geometry.index_bytes
        return entry_bytes + self.block_rows * BOOKKEEPING_BYTES_PER_ROW
