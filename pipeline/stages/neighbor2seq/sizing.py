"""How wide a propagation's slabs are, and whether the budget holds two of them."""

from dataclasses import dataclass

from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Budget, Memory
from pipeline.kernels.hops import padded_width
from pipeline.stages.neighbor2seq.propagation import Propagation
from pipeline.stages.neighbor2seq.slab import sweep_bytes

BOOKKEEPING_BYTES_PER_ROW = 56  # A block's lists of rows and nodes, degrees, offsets and scales.
BALANCING_BYTES_PER_ROW = 32  # To scale its weights.
CORE_SECONDS_PER_ENTRY = 4e-9
CORE_SECONDS_PER_ENTRY_COLUMN = 0.25e-9
CORE_SECONDS_PER_VALUE_SPILT = 6e-9  # To write it, and to load it again.
CACHED_NODES = 30_000_000  # Past this, finding a row's page takes longer than reading the row.


@dataclass(frozen=True)
class Sizing:
    lanes: int  # In a slab.
    # With two, a hop is computed from one into the other. With one, it goes by way of the disk.
    buffers: int

    def buffer_size(self, propagation: Propagation) -> int:
        return propagation.graph.nodes * padded_width(self.lanes * propagation.lane_columns)

    def memory(self, propagation: Propagation, is_exact: bool = False) -> Memory:
        """Unless `is_exact`, for blocks as large as a forecast takes them to be."""
        graph, columns = propagation.graph, propagation.columns
        lane_columns, is_weighted = propagation.lane_columns, graph.csr.is_weighted
        # Each node's distance from a target, whether it is one, and its scale.
        node_bytes = 2 + 4 * propagation.operator.scales_nodes
        held_lanes = self.lanes if self.buffers == 1 else 1
        row_bytes = BOOKKEEPING_BYTES_PER_ROW + 4 * held_lanes * lane_columns
        row_bytes += BALANCING_BYTES_PER_ROW * is_weighted
        rows, entries = (
            graph.csr.largest_block if is_exact else (graph.block_rows, graph.block_entries)
        )
        compute_bytes = entries * (graph.geometry.index_bytes + 4 * is_weighted) + rows * row_bytes
        width = padded_width(self.lanes * lane_columns)
        compute_bytes += sweep_bytes(graph.nodes, width, is_weighted)
        segment_bytes = 4 * columns.segment_rows * self.lanes * lane_columns
        slab_bytes = 4 * self.buffers * self.buffer_size(propagation)
        return Memory(
            shared_bytes=slab_bytes + graph.nodes * node_bytes + columns.shared_bytes,
            work_bytes=max(columns.load_bytes, compute_bytes) + segment_bytes,
        )


def choose_sizing(propagation: Propagation, budget: Budget, processes: int) -> Sizing:
    """The quickest that leaves room for every worker that fits, and has work for every process."""
    least, lanes = Sizing(1, 1), len(propagation.lanes)
    if not budget.allows(least.memory(propagation), workers=1):
        return least  # The run is refused, with the budget that this needs.
    workers, candidates = budget.workers_for(least.memory(propagation)), []
    for buffers in (1, 2)[: propagation.hops]:
        sizings = (Sizing(count, buffers) for count in range(lanes, 0, -1))
        fitting = (each for each in sizings if budget.allows(each.memory(propagation), workers))
        if widest := next(fitting, None):
            slabs = ceil_div(ceil_div(lanes, widest.lanes), processes) * processes
            candidates.append(Sizing(ceil_div(lanes, slabs), buffers))
    return min(candidates, key=lambda each: core_seconds(propagation, each), default=least)


def core_seconds(propagation: Propagation, sizing: Sizing) -> float:
    """Of all its slabs."""
    reach, columns = propagation.new_reach(), sizing.lanes * propagation.lane_columns
    rows = [sum(reach.expected_rows(hop)) for hop in range(1, propagation.hops + 1)]
    seconds = propagation.columns.load_seconds(sizing.lanes)
    seconds += hop_seconds(propagation, sum(rows), sizing.lanes)
    if sizing.buffers == 1:
        seconds += sum(rows[:-1]) * columns * CORE_SECONDS_PER_VALUE_SPILT
    return seconds * ceil_div(len(propagation.lanes), sizing.lanes)


def hop_seconds(propagation: Propagation, rows: float, lanes: int) -> float:
    """On one core, for so many rows of a slab."""
    graph = propagation.graph
    entry_seconds = CORE_SECONDS_PER_ENTRY * (1 + 3 * (graph.nodes > CACHED_NODES))
    entry_seconds += lanes * propagation.lane_columns * CORE_SECONDS_PER_ENTRY_COLUMN
    return rows / graph.nodes * graph.csr.entries * entry_seconds
