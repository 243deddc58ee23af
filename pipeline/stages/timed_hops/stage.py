from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hopmill.columns import Column
from hopmill.errors import InputError
from hopmill.wording import as_typed, counted
from pipeline.engine.arrays import floor_power_of_two
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build
from pipeline.engine.bundle_plan import BundlePlan
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Builds, Result
from pipeline.stages import stored_rows
from pipeline.stages.base import LIKE, Context
from pipeline.stages.bundling import ROW_OUTPUTS, BundleStage, RowSet
from pipeline.stages.ingest.direction import describe_ordered
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.stored_csr import configured_direction
from pipeline.stages.timed_hops.columns import TimedColumns
from pipeline.stages.timed_hops.files import SweptFiles, id_bytes, row_files
from pipeline.stages.timed_hops.fitting import Fitter
from pipeline.stages.timed_hops.lanes import LaneCutter
from pipeline.stages.timed_hops.sweep import Sweep, cut_steps, rows_passed
from pipeline.stages.timeline import Timeline
from pipeline.stages.views import View

# The values that suit timed rows, and why no other does.
FIXED: dict[str, tuple[list[object], str]] = {
    "inductive": ([False], "a row already sees nothing after its time"),
    "neighbor2seq.label_hops": (
        [0, "auto"],
        "a label tells what came after its row's time, and label hops would leak that",
    ),
    "neighbor2seq.rows": (["all"], "the table of labels says which rows there are"),
    "neighbor2seq.dtype": (["float32"], "decayed sums span a wider range than float16 has"),
}


class TimedHopsResult(Result, frozen=True):
    targets: int
    hops: int
    half_lives: list[str]
    features: int


class TimedHops(BundleStage[TimedHopsResult]):
    name = "neighbor2seq"
    settings_type = Neighbor2SeqSettings
    settings: Neighbor2SeqSettings
    result_type = TimedHopsResult
    depends_on = ("graph", "features", *ROW_OUTPUTS)
    outputs = ("hops",)
    bundle_kind = "hops"
    repeats_training_rows = False

    def __init__(self, view: View, context: Context) -> None:
        super().__init__(view, context)
        chosen = {f"{self.name}.{key}": value for key, value in self.settings.model_dump().items()}
        chosen["inductive"] = context.config.inductive
        for key, (allowed, reason) in FIXED.items():
            if chosen[key] not in allowed:
                raise InputError(
                    f"{key} cannot be {as_typed(chosen[key])} for timed rows: {reason}. Leave the "
                    "setting out."
                )

    def identity_settings(self) -> dict[str, Any]:
        settings = super().identity_settings()
        settings["csr.direction"] = configured_direction(self.context.config)
        if like := self.context.like:
            settings[LIKE] = fingerprint(like.model_dump(mode="json", include={"columns"}))
        return settings

    def plan_bundle(
        self, build: Build, bundle: BundlePlan, row_sets: Sequence[RowSet]
    ) -> Phases[TimedHopsResult]:
        graph, context = row_sets[-1].graph, self.context
        stored, timeline, rows = graph.ingested, graph.result(Timeline), graph.ingested.timed_rows
        assert rows is not None
        yield (fitter := Fitter.of(build, graph, context)).phase()
        columns = self._columns(fitter)

        times, blocks = stored.build.array(stored_rows.TIMES), len(timeline.sizes)
        work = [unit("steps", partial(rows_passed, times, timeline))]
        even = {"passed": [rows.count * block // blocks for block in range(1, blocks)]}
        memory = Memory(work_bytes=graph.geometry.chunk_bytes)
        yield Phase("placing the rows", work, memory, [times], guess=even)
        most_rows = floor_power_of_two(graph.geometry.chunk_bytes / (4 * len(columns)))
        steps = cut_steps(build.found("steps")["passed"], rows.count, most_rows)

        direction = configured_direction(context.config)
        cutter = LaneCutter(graph, rows.clock, self.settings.hops, direction)
        sweep = Sweep(build, graph, timeline, steps)
        swept = SweptFiles(sweep, columns, cutter.lanes(columns), cutter.degree())
        key, lanes = self._fingerprint(build), [*swept.lanes, swept.degree]
        arrays = {name: replace(array, fingerprint=key) for name, array in swept.arrays().items()}
        if bundle.needs_computing(arrays):
            yield from sweep.phases(lanes, context.budget, context.config.store.lost_seconds)
        memory = Memory(id_bytes(stored, rows), swept.work_bytes + 4 * graph.geometry.chunk_bytes)
        notes = {"timed_rows": rows.count, "timed_features": len(columns), "lanes": len(lanes)}
        yield replace(bundle.phase({**arrays, **row_files(stored, rows)}, memory), notes=notes)
        return TimedHopsResult(
            build=build,
            targets=rows.count,
            hops=self.settings.hops,
            half_lives=list(map(rows.clock.show_duration, fitter.half_lives)),
            features=len(columns),
        )

    def manifest_fields(self, build: Build, builds: Builds) -> dict[str, Any]:
        graph = self.graph(self.view, builds)
        columns = self._columns(Fitter.of(build, graph, self.context))
        return super().manifest_fields(build, builds) | {
            "is_timed": True,
            "columns": columns,
            "feature_names": [column.name for column in columns],
            "binary_features": False,
            "hops_fingerprint": self._fingerprint(build),
        }

    def describe(self, result: TimedHopsResult) -> str:
        summary = (
            f"Hops 0 to {result.hops} of {counted(result.targets, 'timed row')}, with "
            f"{counted(result.features, 'feature')} and the half-lives "
            f"{', '.join(result.half_lives)}, in {self.bundle_path}."
        )
        unused = (f"{self.name}.{key}" for key in ("operator", "self_loops", "label_folds"))
        if given := [key for key in unused if key in self.context.config.given]:
            summary += f" Timed rows make no use of {' or '.join(given)}."
        if ordered := describe_ordered(result.build):
            summary += f" In the training period {ordered}."
        return summary

    def _columns(self, fitter: Fitter) -> list[Column]:
        like, ingest = self.context.like, self.context.config.section("ingest", IngestSettings)
        columns = TimedColumns(
            fitter.stored, fitter.rows.clock, fitter.half_lives, fitter.undirected
        )
        if like and not fitter.stored.build.is_guess:
            return columns.of_run(like)
        return columns.fitted(fitter.scales, not ingest.numbers_only, ingest.encode)

    def _fingerprint(self, build: Build) -> str:
        """Of all that decides a hop's rows. How many hops follow it does not."""
        identity = build.record.identity
        settings = identity.settings | {f"{self.name}.hops": None}
        return fingerprint([self.format_version, settings, identity.inputs])
