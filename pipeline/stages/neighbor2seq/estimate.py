"""What the hops will cost, from the graph's counts alone."""

import math
from dataclasses import replace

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
    bundle_units = sum(ceil_div(count, BLOCKS_PER_UNIT) for count in bundle_blocks)
    return _hop_units(sizing, blocks, targets) + hops * blocks + bundle_units


def count_label_units(labels: Sizing, blocks: int, groups: int) -> int:
    files = 1 + labels.settings.hops * (1 + (labels.settings.dtype == "float16"))
    return groups * _hop_units(labels, blocks, 0) + files * ceil_div(blocks, BLOCKS_PER_UNIT)


def estimate_hops(sizing: Sizing, entries: int, budget: Budget, keep_bytes: int) -> Estimate:
    shape, hops, targets = sizing.geometry.shape, sizing.settings.hops, _targets(sizing)
    cost, blocks = (
        _Cost(sizing, entries, budget, targets),
        sizing.geometry.expected_csr_blocks(entries),
    )
    mass_bytes = 4 * hops * targets
    target_bytes = cost.target_bytes + mass_bytes
    bundle_bytes = targets * ((hops + 1) * (_row_bytes(sizing) + 4) + 20 + shape.label_columns)
    units, lanes = count_units(sizing, blocks, targets), sizing.geometry.features.lanes
    return Estimate(
        units=units,
        files=2 * units
        + 2 * cost.per_slab * blocks * (targets < shape.nodes)
        + 2 * hops * (lanes + 1),
        memory=[sizing.reach_memory, sizing.hop_memory(cost.per_slab), sizing.bundle_memory],
        peak_disk_bytes=target_bytes + max(cost.passing_bytes, bundle_bytes),
        final_disk_bytes=bundle_bytes + target_bytes * (target_bytes <= keep_bytes),
        result_bytes=bundle_bytes,
        scratch_bytes=target_bytes + max(cost.passing_bytes, 0),
        core_seconds=cost.core_seconds
        + (bundle_bytes + mass_bytes) * CORE_SECONDS_PER_BYTE_WRITTEN,
        details={"slab_columns": min(cost.per_slab * sizing.geometry.lane_columns, shape.features)},
    )


def with_label_hops(features: Estimate, labels: Sizing, entries: int, budget: Budget) -> Estimate:
    """They run after the features' hops, whose target rows are then still on disk."""
    targets, groups = _targets(labels), labels.settings.label_folds + 1
    cost = _Cost(labels, entries, budget, ceil_div(targets, groups))
    target_bytes = groups * cost.target_bytes
    bundle_bytes = targets * (labels.settings.hops * _row_bytes(labels) + 1)
    units = count_label_units(labels, labels.geometry.expected_csr_blocks(entries), groups)
    return replace(
        features,
        units=features.units + units,
        files=features.files + 2 * units,
        memory=[*features.memory, labels.reach_memory, labels.hop_memory(cost.per_slab)],
        peak_disk_bytes=features.peak_disk_bytes
        + target_bytes
        + max(cost.passing_bytes, bundle_bytes),
        final_disk_bytes=features.final_disk_bytes + bundle_bytes,
        result_bytes=features.result_bytes + bundle_bytes,
        scratch_bytes=features.scratch_bytes + target_bytes + max(cost.passing_bytes, 0),
        core_seconds=features.core_seconds
        + groups * cost.core_seconds
        + bundle_bytes * CORE_SECONDS_PER_BYTE_WRITTEN,
    )


class _Cost:
    """Of taking all the columns through all the hops, for so many targets."""

    def __init__(self, sizing: Sizing, entries: int, budget: Budget, targets: int) -> None:
        geometry, shape, hops = sizing.geometry, sizing.geometry.shape, sizing.settings.hops
        fits = budget.allows(sizing.hop_memory(1), workers=1)
        self.per_slab = per_slab = sizing.lanes_per_slab(budget) if fits else 1
        lanes, lane_bytes = geometry.features.lanes, geometry.features.row_bytes

        # By hop, from the first. A slab has the other rows of two hops on disk at a time.
        shares = _reached_shares(geometry, entries, targets, hops)[::-1]
        other_bytes = [(share * shape.nodes - targets) * lane_bytes for share in shares]
        hop_bytes = targets * lane_bytes
        self.target_bytes = hops * lanes * hop_bytes
        # The last slab's first two hops have their other rows, and its later ones no targets yet.
        self.passing_bytes = int(per_slab * (sum(other_bytes[:2]) - max(hops - 3, 0) * hop_bytes))

        seconds_per_entry = (ceil_div(lanes, per_slab) + 1) * CORE_SECONDS_PER_ENTRY
        seconds_per_entry *= 1 + 3 * (shape.nodes > CACHED_NODES)
        seconds_per_entry += shape.features * CORE_SECONDS_PER_ENTRY_COLUMN
        written_bytes = self.target_bytes + lanes * sum(other_bytes)
        self.core_seconds = (
            sum(shares) * entries * seconds_per_entry
            + written_bytes * CORE_SECONDS_PER_BYTE_WRITTEN
        )


def _hop_units(sizing: Sizing, blocks: int, targets: int) -> int:
    geometry, hops = sizing.geometry, sizing.settings.hops
    steps = reach_steps(hops, targets, geometry.shape.nodes)
    reach_units = len(steps) * ceil_div(blocks, ceil_div(blocks, MAX_BLOCK_GROUPS))
    return reach_units + hops * geometry.features.lanes * blocks


def _targets(sizing: Sizing) -> int:
    shape = sizing.geometry.shape
    return shape.nodes if sizing.settings.rows == "all" else shape.targets


def _row_bytes(sizing: Sizing) -> int:
    columns = sizing.geometry.shape.features
    return 2 * columns + 2 if sizing.settings.dtype == "float16" else 4 * columns


def _reached_shares(geometry: Geometry, entries: int, targets: int, hops: int) -> list[float]:
    """Of the nodes within 0, 1, ... steps of a target, were the edges drawn at random."""
    nodes = geometry.shape.nodes
    shares = [targets / nodes]
    while len(shares) < hops:
        shares.append(1 - (1 - shares[0]) * math.exp(-shares[-1] * entries / nodes))
    return shares[:hops]
