from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hopmill.errors import InputError
from hopmill.wording import counted
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, input_name
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.bundle_plan import BundlePlan
from pipeline.engine.phases import Phases, Work
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Builds, Result
from pipeline.stages.base import LIKE, Context, GraphStage
from pipeline.stages.bundling import ROW_OUTPUTS, BundleStage, RowSet, id_table
from pipeline.stages.graph import Graph
from pipeline.stages.neighbor2seq.chains import BundleWork, hop_phases
from pipeline.stages.neighbor2seq.columns import SEGMENTS_PER_BLOCK
from pipeline.stages.neighbor2seq.features import FeatureHops
from pipeline.stages.neighbor2seq.half import exponents_name, in_half_precision
from pipeline.stages.neighbor2seq.label_count import LabelHopCount, count_label_hops
from pipeline.stages.neighbor2seq.labels import GROUP_BYTES_PER_NODE, LabelHops
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.sizing import BOOKKEEPING_BYTES_PER_ROW
from pipeline.stages.timed_hops.stage import TimedHops
from pipeline.stages.views import WHOLE, View


class Hops(Result, frozen=True):
    targets: int
    hops: int
    label_hops: int
    operator: str
    label_hops_reason: str | None = None  # Why there are no more.


class Neighbor2Seq(BundleStage[Hops]):
    name = "neighbor2seq"
    settings_type = Neighbor2SeqSettings
    settings: Neighbor2SeqSettings
    result_type = Hops
    depends_on = ("graph", "features", *ROW_OUTPUTS)
    outputs = ("hops",)
    bundle_kind = "hops"
    repeats_training_rows = False
    takes_timed_rows = True

    @classmethod
    def on(cls, view: View, context: Context) -> GraphStage[Any]:
        return (TimedHops if context.config.has_timed_rows else cls)(view, context)

    def identity_settings(self) -> dict[str, Any]:
        settings, like = super().identity_settings(), self.context.like
        if settings.pop("neighbor2seq.half_lives") != "auto":
            raise InputError("neighbor2seq.half_lives is for timed rows, whose labels have `time`.")
        if like and self.settings.label_hops == "auto":
            settings[LIKE] = like.label_hops
        return settings

    def plan_bundle(
        self, build: Build, bundle: BundlePlan, row_sets: Sequence[RowSet]
    ) -> Phases[Hops]:
        graph = row_sets[-1].graph
        label_hops, reason = self._label_hops(graph)
        settings = self.settings.model_copy(update={"label_hops": label_hops})
        files, budget = _stacked([rows.arrays() for rows in row_sets]), self.context.budget
        memory, work = self._bundle_memory(graph, label_hops), []
        kinds: list[type[FeatureHops | LabelHops]] = [FeatureHops, LabelHops]
        for kind, key in zip(kinds, self._fingerprints(build, label_hops), strict=False):
            each_view = [
                kind(build, rows, "train-" if rows.graph.view.training else "", settings, budget)
                for rows in row_sets
            ]
            parts = [hops.arrays() for hops in each_view]
            arrays = _stacked(parts)
            if settings.dtype == "float16":
                first = row_sets[0].graph
                arrays = in_half_precision(
                    arrays, first.features, first.ingested.node_types.values()
                )
            arrays = {name: replace(array, fingerprint=key) for name, array in arrays.items()}
            writers = yield from bundle.opening(arrays, memory)
            for hops, lacking in zip(each_view, _lacking(build, parts, writers), strict=True):
                lost_seconds = self.context.config.store.lost_seconds
                yield from hop_phases(hops.demands(lacking), budget, lost_seconds)
            work += [each for file in writers.values() for each in file]
        last = bundle.phase(files | id_table(row_sets), memory)
        yield replace(last, work=[*last.work, *(w for w in work if w.is_pending(build.receipts))])
        return Hops(
            build=build,
            targets=sum(rows.targets.total for rows in row_sets),
            label_hops_reason=reason,
            **settings.model_dump(include={"hops", "label_hops", "operator"}),
        )

    def manifest_fields(self, build: Build, builds: Builds) -> dict[str, Any]:
        names = ("hops_fingerprint", "label_hops_fingerprint")
        label_hops = self._label_hops(self.graph(WHOLE, builds)).hops
        fingerprints = dict(zip(names, self._fingerprints(build, label_hops), strict=False))
        return super().manifest_fields(build, builds) | fingerprints

    def describe(self, result: Hops) -> str:
        labels = f", and label hops 1 to {result.label_hops}," if result.label_hops else ""
        summary = (
            f"Hops 0 to {result.hops}{labels} of {counted(result.targets, 'node')}, operator "
            f"{result.operator}, in {self.bundle_path}."
        )
        if reason := result.label_hops_reason:
            has = counted(result.label_hops, "label hop") if result.label_hops else "no label hops"
            summary += f" It has {has}: {reason}."
        return summary

    def _label_hops(self, graph: Graph) -> LabelHopCount:
        return count_label_hops(self.settings, graph, self.context.like)

    def _fingerprints(self, build: Build, label_hops: int) -> list[str]:
        """Of all that decides a hop's rows and, if there are any, a label hop's.

        How many hops follow it does not, and neither kind depends on the other's columns.
        """
        identity = build.record.identity

        def of(outputs: Sequence[str], ignored: Sequence[str]) -> str:
            settings = identity.settings | {f"{self.name}.{key}": None for key in ignored}
            settings.pop(LIKE, None)
            inputs = [identity.inputs[input_name(output)] for output in outputs]
            return fingerprint([self.format_version, settings, inputs])

        has_split_rows = self.settings.rows == "split" or self.context.config.inductive
        counts = ["hops", "label_hops"]
        hops = of(["graph", "features", *["split"] * has_split_rows], [*counts, "label_folds"])
        return [hops, of(["graph", "labels", "split"], counts)] if label_hops else [hops]

    def _bundle_memory(self, graph: Graph, label_hops: int) -> Memory:
        geometry, settings = graph.geometry, self.settings
        mass_bytes = graph.block_rows * (8 * settings.hops + BOOKKEEPING_BYTES_PER_ROW)
        segment_bytes = geometry.joined_features_bytes // SEGMENTS_PER_BLOCK
        # The units of hop 0 take whole blocks. In inductive mode it has up to twice as many.
        hop_0_units = geometry.features.blocks * (1 + self.context.config.inductive)
        return Memory(
            shared_bytes=(2 + GROUP_BYTES_PER_NODE * bool(label_hops)) * graph.nodes,
            work_bytes=max(segment_bytes, mass_bytes, 2 * geometry.chunk_bytes),
            large_work_count=hop_0_units * (2 if settings.dtype == "float16" else 1),
            large_work_bytes=graph.joined_features_bytes,
        )


def _stacked(each_view: Sequence[Mapping[str, BundleArray]]) -> dict[str, BundleArray]:
    return {name: BundleArray.stacked([each[name] for each in each_view]) for name in each_view[0]}


def _lacking(
    build: Build,
    each_view: Sequence[Mapping[str, BundleArray]],
    writers: Mapping[str, Sequence[Work]],
) -> Iterator[dict[str, BundleWork]]:
    """For each view, the files that lack rows of it, with the work that writes each block."""
    firsts: Counter[str] = Counter()
    for arrays in each_view:
        lacking: dict[str, BundleWork] = {}
        for name, array in arrays.items():
            # A file that another bundle has already has no work.
            files = [*filter(None, (writers[name], writers.get(exponents_name(name))))]
            by_block = [*zip(*files, strict=True)]
            if array.blocks_per_unit == 1:
                by_block = by_block[firsts[name] :][: array.blocks.count]
            if any(work.is_pending(build.receipts) for block in by_block for work in block):
                lacking[name] = dict(enumerate(by_block))
            firsts[name] += array.blocks.count
        yield lacking
