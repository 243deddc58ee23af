"""What the hops will cost, from the graph's counts alone."""

import math

from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Budget
from pipeline.engine.bundles import BLOCKS_PER_UNIT
from pipeline.engine.stage import Estimate
from pipeline.stages.geometry import Geometry
from pipeline.stages.neighbor2seq.reach import reach_steps
from pipeline.stages.neighbor2seq.sizing import Sizing
from pipeline.stages.stored_csr import MAX_BLOCK_GROUPS

CORE_SECONDS_PER_ENTRY = 4e-9  # For each slab and hop.
CACHED_NODES = 30_000_000  # Past this, finding a row's page takes longer than reading the row.
CORE_SECONDS_PER_ENTRY_COLUMN = 0.25e-9
CORE_SECONDS_PER_BYTE_WRITTEN = 2e-9


def count_units(sizing: Sizing, blocks: int, targets: int) -> int:
    geometry, hops = sizing.geometry, sizing.settings.hops
    files_per_hop = 1 + (sizing.settings.dtype == "float16")
    # The bundle: later hops, mass and degrees; then what follows ingest's blocks.
    bundle_blocks = [blocks] * (hops * files_per_hop + 2) + [geometry.labels.blocks] * 2
    bundle_blocks += [geometry.features.blocks, 1] * files_per_hop
    steps = reach_steps(hops, targets, geometry.shape.nodes)
    return (
        len(steps) * ceil_div(blocks, ceil_div(blocks, MAX_BLOCK_GROUPS))
        + hops * (geometry.features.lanes + 1) * blocks
        + sum(ceil_div(count, BLOCKS_PER_UNIT) for count in bundle_blocks)
    )


def estimate_hops(sizing: Sizing, entries: int, budget: Budget, keep_bytes: int) -> Estimate:
    geometry, settings = sizing.geometry, sizing.settings
    shape, hops = geometry.shape, settings.hops
    targets = shape.nodes if settings.rows == "all" else shape.targets
    fits = budget.allows(sizing.hop_memory(1), workers=1)
    per_slab = sizing.lanes_per_slab(budget) if fits else 1
    lanes, lane_bytes = geometry.features.lanes, geometry.features.row_bytes

    # By hop, from the first. A slab has the other rows of two hops on disk at a time.
    shares = _reached_shares(geometry, entries, targets, hops)[::-1]
    other_bytes = [(share * shape.nodes - targets) * lane_bytes for share in shares]
    two_hops_bytes = per_slab * sum(other_bytes[:2])
    hop_bytes = targets * lane_bytes
    target_bytes = hops * (lanes * hop_bytes + 4 * targets)
    # The last slab's first two hops have their other rows, and its later hops no target rows yet.
    hopping_bytes = int(target_bytes + two_hops_bytes - max(hops - 3, 0) * per_slab * hop_bytes)
    value_bytes = 2 * shape.features + 2 if settings.dtype == "float16" else 4 * shape.features
    bundle_bytes = targets * ((hops + 1) * (value_bytes + 4) + 20 + shape.label_columns)

    written_bytes = target_bytes + bundle_bytes + lanes * sum(other_bytes)
    seconds_per_entry = (ceil_div(lanes, per_slab) + 1) * CORE_SECONDS_PER_ENTRY
    seconds_per_entry *= 1 + 3 * (shape.nodes > CACHED_NODES)
    seconds_per_entry += shape.features * CORE_SECONDS_PER_ENTRY_COLUMN
    blocks = geometry.expected_csr_blocks(entries)
    units = count_units(sizing, blocks, targets)
    return Estimate(
        units=units,
        files=2 * units + 2 * per_slab * blocks * (targets < shape.nodes) + 2 * hops * (lanes + 1),
        memory=[sizing.reach_memory, sizing.hop_memory(per_slab), sizing.bundle_memory],
        peak_disk_bytes=max(hopping_bytes, target_bytes + bundle_bytes),
        final_disk_bytes=bundle_bytes + target_bytes * (target_bytes <= keep_bytes),
        result_bytes=bundle_bytes,
        scratch_bytes=max(hopping_bytes, target_bytes),
        core_seconds=sum(shares) * entries * seconds_per_entry
        + written_bytes * CORE_SECONDS_PER_BYTE_WRITTEN,
        details={"slab_columns": min(per_slab * geometry.lane_columns, shape.features)},
    )


def _reached_shares(geometry: Geometry, entries: int, targets: int, hops: int) -> list[float]:
    """Of the nodes within 0, 1, ... steps of a target, were the edges drawn at random."""
    nodes = geometry.shape.nodes
    shares = [targets / nodes]
    while len(shares) < hops:
        shares.append(1 - (1 - shares[0]) * math.exp(-shares[-1] * entries / nodes))
    return shares[:hops]
