from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.engine.arrays import ceil_div
from pipeline.engine.builds import Build, Outcome
from pipeline.engine.bundles import BLOCKS_PER_UNIT, BundleWriter
from pipeline.engine.stage import Estimate, Inputs, Phases
from pipeline.stages.base import GraphStage, training_inputs
from pipeline.stages.csr import effective_settings, most_entries
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.ingest.writing import ingested_shape
from pipeline.stages.neighbor2seq.bundle import bundle_arrays
from pipeline.stages.neighbor2seq.propagation import Propagation
from pipeline.stages.neighbor2seq.reach import find_depths, reach_steps
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.sizing import Sizing
from pipeline.stages.neighbor2seq.view import View
from pipeline.stages.stored_csr import MAX_BLOCK_GROUPS, StoredCsr
from pipeline.stages.targets import Targets, describe_task, id_table, target_fingerprints

CORE_SECONDS_PER_ENTRY = 6e-9  # For each slab and hop.
CORE_SECONDS_PER_ENTRY_COLUMN = 0.25e-9
CORE_SECONDS_PER_BYTE_WRITTEN = 2.5e-9


class Neighbor2Seq(GraphStage):
    name = "neighbor2seq"
    format_version = 1
    bundle_kind = "hops"
    settings_type = Neighbor2SeqSettings
    settings: Neighbor2SeqSettings

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        # The training graph follows from these.
        return {
            "the graph": inputs["csr"].outcome.outputs["graph"],
            "the features": inputs["ingest"].outcome.outputs["features"],
            **target_fingerprints(inputs["ingest"]),
        }

    def estimate(self) -> Estimate:
        """Takes every row to be needed, but in the last hop."""
        shape, hops = self.context.shape, self.settings.hops
        geometry = self.geometry(shape)
        entries = most_entries(geometry, effective_settings(self.context))
        block_entries = min(geometry.csr_block_entries, entries)
        sizing = Sizing(geometry, self.settings, geometry.csr_block_rows, block_entries)
        fits = self.context.budget.allows(sizing.hop_memory(1), workers=1)
        per_slab = sizing.lanes_per_slab(self.context.budget) if fits else 1
        targets = shape.nodes if self.settings.rows == "all" else shape.targets

        lanes, lane_bytes = geometry.features.lanes, geometry.features.row_bytes
        target_bytes = hops * targets * (lanes * lane_bytes + 4)
        other_bytes = (shape.nodes - targets) * lane_bytes  # Of one lane and hop.
        scratch_bytes = min(max(hops - 1, 0), 2) * per_slab * other_bytes
        bundle_bytes = targets * ((hops + 1) * (shape.features + 1) * 4 + 20 + shape.label_columns)
        is_kept = target_bytes <= self.store_settings.keep_bytes
        full_hops = max(hops - 1 + targets / shape.nodes, 0)
        written_bytes = target_bytes + bundle_bytes + max(hops - 1, 0) * lanes * other_bytes
        seconds_per_entry = (ceil_div(lanes, per_slab) + 1) * CORE_SECONDS_PER_ENTRY
        seconds_per_entry += shape.features * CORE_SECONDS_PER_ENTRY_COLUMN
        return Estimate(
            units=self._units(geometry, geometry.expected_csr_blocks(entries), targets),
            memory=[sizing.reach_memory, sizing.hop_memory(per_slab), sizing.bundle_memory],
            peak_disk_bytes=target_bytes + max(scratch_bytes, bundle_bytes),
            final_disk_bytes=bundle_bytes + is_kept * target_bytes,
            core_seconds=full_hops * entries * seconds_per_entry
            + written_bytes * CORE_SECONDS_PER_BYTE_WRITTEN,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        views, ingest = self._views(inputs), inputs["ingest"]
        ids = id_table([view.in_whole_graph for view in views])
        build.expect_units(
            len(ids)
            + sum(self._units(v.sizing.geometry, len(v.csr.blocks), v.targets.total) for v in views)
        )
        for view in views:
            depths = yield from find_depths(build, view)
            yield from Propagation(build, view, depths).phases(self.context.budget)

        assert self.bundle_path is not None
        bundle = BundleWriter(self.bundle_path, build, views[-1].sizing.bundle_memory)
        if not bundle.is_published():
            reads = [build.array(name) for name in _target_arrays(build)]
            yield bundle.write(bundle_arrays(build, views), ids, reads)
            task = describe_task(ingest, trained_on=views[0].targets.ingest)
            settings = self.bundle_settings(build, inputs)
            bundle.publish(kind=self.bundle_kind, settings=settings, **task)
        facts = {
            "targets": sum(view.targets.total for view in views),
            "hops": self.settings.hops,
            "operator": self.settings.operator,
        }
        return Outcome(outputs={"hops": build.fingerprint}, facts=facts)

    def _views(self, inputs: Inputs) -> list[View]:
        def view(prefix: str, builds: Inputs, own: Targets, in_whole_graph: Targets) -> View:
            csr, geometry = StoredCsr.of(builds["csr"]), self.geometry(ingested_shape(own.ingest))
            largest = (int(np.diff(starts).max()) for starts in (csr.row_starts, csr.entry_starts))
            features = ingested_features(self.context.dataset, own.ingest)
            sizing = Sizing(geometry, self.settings, *largest)
            return View(prefix, csr, features, own, in_whole_graph, sizing)

        targets = Targets.chosen(inputs["ingest"], self.name, self.settings.rows)
        if not self.is_inductive:
            return [view("", inputs, targets, targets)]
        own, train = training_inputs(inputs), Targets.training(inputs["ingest"])
        others = Targets(inputs["ingest"], targets.mask & ~train.mask)
        return [
            view("train-", own, Targets.every_node(own["ingest"]), train),
            view("", inputs, others, others),
        ]

    def tidy(self, build: Build, inputs: Inputs) -> None:
        build.free(_target_arrays(build), self.store_settings.keep_bytes)

    def describe(self, facts: Mapping[str, Any]) -> str:
        return (
            f"Hops 0 to {facts['hops']} of {facts['targets']:,} nodes, operator "
            f"{facts['operator']}, in {self.bundle_path}."
        )

    def _units(self, geometry: Geometry, blocks: int, targets: int) -> int:
        hops, steps = (
            self.settings.hops,
            reach_steps(self.settings.hops, targets, geometry.shape.nodes),
        )
        # The bundle: later hops, mass and degrees; then what follows ingest's blocks.
        bundle_blocks = [blocks] * (hops + 2) + [geometry.labels.blocks] * 2
        bundle_blocks += [geometry.features.blocks, geometry.split.blocks]
        return (
            len(steps) * ceil_div(blocks, ceil_div(blocks, MAX_BLOCK_GROUPS))
            + hops * (geometry.features.lanes + 1) * blocks
            + sum(ceil_div(count, BLOCKS_PER_UNIT) for count in bundle_blocks)
        )


def _target_arrays(build: Build) -> list[str]:
    return [name for name in build.record.arrays if name.endswith("-targets")]
