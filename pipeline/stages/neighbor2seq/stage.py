from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hopmill.errors import InputError
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.builds import Build, Outcome
from pipeline.engine.bundles import BundleArray, BundleWriter, Donor
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases
from pipeline.sources.base import GraphShape
from pipeline.sources.synthetic import SyntheticSource
from pipeline.stages.base import GraphStage, training_inputs
from pipeline.stages.csr import effective_settings, most_entries
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.ingest.writing import ingested_shape
from pipeline.stages.neighbor2seq.bundle import hop_arrays, label_arrays, row_arrays
from pipeline.stages.neighbor2seq.estimate import (
    count_label_units,
    count_units,
    estimate_hops,
    with_label_hops,
)
from pipeline.stages.neighbor2seq.labels import ARRAY_MARK, LabelHops
from pipeline.stages.neighbor2seq.propagation import Propagation
from pipeline.stages.neighbor2seq.reach import find_depths
from pipeline.stages.neighbor2seq.reuse import DONORS_MASS, adopt_hops, adopted_mass, find_donors
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.sizing import Sizing
from pipeline.stages.neighbor2seq.view import View
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.targets import Targets, describe_task, id_table, target_fingerprints

CHECKED_BYTES_PER_SECOND = 1e9
GUESSED_CLASSES = 15  # For a plan, until ingest has counted them.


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

    def estimate(self, done: Inputs) -> Estimate:
        sizing = self._sizing(self.context.shape)
        entries = most_entries(sizing.geometry, effective_settings(self.context))
        if "csr" in done:
            sizing = worst = _with_blocks_of(StoredCsr.of(done["csr"]), sizing)
        else:  # One block may also hold a node that is joined to every other.
            with_hub = sizing.block_entries + sizing.geometry.shape.nodes
            worst = replace(sizing, block_entries=min(with_hub, entries))
        estimate, sizings = self._estimate_features(sizing, entries, done), [worst]
        if self.settings.label_hops:
            classes = self._expected_classes(done)
            labels = sizing.of_labels(classes)
            estimate = with_label_hops(estimate, labels, entries, self.context.budget)
            sizings.append(worst.of_labels(classes))
        memories = [each for sized in sizings for each in (sized.reach_memory, sized.hop_memory(1))]
        return replace(estimate, worst_memory=memories)

    def is_guessing(self, finished: str) -> bool:
        return finished == "ingest" and self.settings.label_hops > 0

    def _expected_classes(self, done: Inputs) -> int:
        dataset = self.context.dataset
        if "ingest" in done:
            return len(done["ingest"].outcome.facts["classes"])
        if isinstance(dataset.source, SyntheticSource):
            return dataset.source.spec.classes
        if dataset.settings_name in KNOWN_DATASETS:
            return KNOWN_DATASETS[dataset.settings_name].counts.classes
        return max(dataset.shape.label_columns, GUESSED_CLASSES)

    def _estimate_features(self, sizing: Sizing, entries: int, done: Inputs) -> Estimate:
        estimate = estimate_hops(
            sizing, entries, self.context.budget, self.store_settings.keep_bytes
        )
        if not ({"ingest", "csr"} <= done.keys() and any(self._donors(done))):
            return estimate
        shape = sizing.geometry.shape
        rows = shape.nodes if self.settings.rows == "all" else shape.targets
        own_bytes = rows * (24 + 4 * self.settings.hops + shape.label_columns)
        units = count_units(replace(sizing, settings=self._without_hops()), 1, rows)
        return Estimate(
            units=units,
            files=2 * units,
            memory=[sizing.bundle_memory],
            peak_disk_bytes=own_bytes,
            final_disk_bytes=own_bytes,
            result_bytes=own_bytes,
            scratch_bytes=0,
            core_seconds=estimate.result_bytes / CHECKED_BYTES_PER_SECOND,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        views, ingest = self._views(inputs), inputs["ingest"]
        ids = id_table([view.in_whole_graph for view in views])
        units = (
            count_units(view.sizing, len(view.csr.blocks), view.targets.total) for view in views
        )
        labels = self._label_hops(build, views)
        label_units = (
            count_label_units(part.sizing, len(view.csr.blocks), len(part.groups))
            for part, view in zip(labels, views, strict=False)
        )
        build.expect_units(len(ids) + sum(units) + sum(label_units))

        assert self.bundle_path is not None
        bundle = BundleWriter(self.bundle_path, build, views[-1].sizing.bundle_memory)
        is_published, hops = bundle.is_published(), None
        if build.is_replica:  # It follows what the driver has chosen.
            is_adopted = bundle.staged(DONORS_MASS).exists()
            hops = adopted_mass(bundle, self.settings.hops) if is_adopted else None
        elif not is_published:
            bundle.staged(DONORS_MASS).unlink(missing_ok=True)
            adoptions = (
                adopt_hops(bundle, each, self.settings.hops) for each in self._donors(inputs)
            )
            hops = next(filter(None, adoptions), None)
        feature_arrays = [name for name in build.scratch_arrays if ARRAY_MARK not in name]
        if hops is not None:
            build.free(feature_arrays)
        elif not is_published or feature_arrays:  # Or some of its chunks are to be repaired.
            hops = yield from self._compute(build, views)
        for part in labels:
            yield from part.phases(self.context.budget)
        if hops is not None and not is_published:
            hops |= label_arrays(labels) if labels else {}
            yield bundle.write(row_arrays(views) | hops, ids)
            bundle.publish(
                **self.provenance(build, inputs),
                hops_fingerprint=self._hops_fingerprint(inputs),
                **describe_task(ingest, trained_on=views[0].targets.ingest),
            )
        facts = {
            "targets": sum(view.targets.total for view in views),
            "hops": self.settings.hops,
            "label_hops": self.settings.label_hops,
            "operator": self.settings.operator,
        }
        return Outcome(outputs={"hops": build.fingerprint}, facts=facts)

    def tidy(self, build: Build, inputs: Inputs) -> None:
        self.free_unless_small(build, (n for n in build.record.arrays if n.endswith("-targets")))

    def describe(self, facts: Mapping[str, Any]) -> str:
        labels = f", and label hops 1 to {facts['label_hops']}," * bool(facts["label_hops"])
        return (
            f"Hops 0 to {facts['hops']}{labels} of {facts['targets']:,} nodes, operator "
            f"{facts['operator']}, in {self.bundle_path}."
        )

    def _compute(
        self, build: Build, views: Sequence[View]
    ) -> Generator[Phase, None, dict[str, BundleArray]]:
        for view in views:
            depths = yield from find_depths(build, view)
            yield from Propagation(build, view, depths).phases(self.context.budget)
        return hop_arrays(build, views)

    def _label_hops(self, build: Build, views: Sequence[View]) -> list[LabelHops]:
        if not self.settings.label_hops:
            return []
        facts = views[0].in_whole_graph.ingest.outcome.facts
        if not (facts["classes"] and facts["train"]):
            raise InputError(
                "neighbor2seq.label_hops needs training nodes with labels, and this dataset has "
                "none. Give them their labels, or leave the setting at 0."
            )
        return [LabelHops(build, view) for view in views]

    def _views(self, inputs: Inputs) -> list[View]:
        def view(prefix: str, builds: Inputs, own: Targets, in_whole_graph: Targets) -> View:
            csr, planned = StoredCsr.of(builds["csr"]), self._sizing(ingested_shape(own.ingest))
            sizing = _with_blocks_of(csr, planned)
            features = ingested_features(self.context.dataset, own.ingest)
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

    def _sizing(self, shape: GraphShape) -> Sizing:
        geometry = self.geometry(shape)
        entries = most_entries(geometry, effective_settings(self.context))
        block_entries = min(geometry.csr_block_entries, entries)
        return Sizing(geometry, self.settings, geometry.csr_block_rows, block_entries)

    def _without_hops(self) -> Neighbor2SeqSettings:
        return self.settings.model_copy(update={"hops": 0})

    def _hops_fingerprint(self, inputs: Inputs) -> str:
        """Of all that decides a hop's rows. The labels do not, nor how many hops follow it."""
        read = self.input_fingerprints(inputs)
        has_split_rows = self.settings.rows == "split" or self.is_inductive
        names = ["the graph", "the features", *["the split"] * has_split_rows]
        ignored = (f"{self.name}.{key}" for key in ("hops", "label_hops", "label_folds"))
        settings = self.identity_settings() | dict.fromkeys(ignored)
        return fingerprint([self.format_version, settings, [read[name] for name in names]])

    def _donors(self, inputs: Inputs) -> Iterator[Donor]:
        bundles = self.context.dataset.folder.bundles
        return find_donors(bundles, self._hops_fingerprint(inputs), self.settings.hops)


def _with_blocks_of(csr: StoredCsr, planned: Sizing) -> Sizing:
    rows, entries = (int(np.diff(each).max()) for each in (csr.row_starts, csr.entry_starts))
    # Never less than the plan took them for, or the slab could be wider than it said.
    return replace(
        planned,
        block_rows=max(rows, planned.block_rows),
        block_entries=max(entries, planned.block_entries),
    )
