"""Carries out the stages' plans, in order, and repairs what they find unreadable on the way."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hopmill.errors import HopmillError
from hopmill.progress import say
from hopmill.sizes import format_duration
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.builds import Build, Outcome, WritableBuild
from pipeline.engine.bundle_writer import BundleWriter
from pipeline.engine.execute import Executor
from pipeline.engine.peaks import watching_memory
from pipeline.engine.phases import Chain, Phase, Plan
from pipeline.engine.spares import Spare, Spares
from pipeline.engine.stage import Stage
from pipeline.engine.store import Store

MAX_REPAIRS = 2  # Of the same thing, in one command.


@dataclass
class StageReport:
    """What one command has done to a stage, over all its attempts."""

    units_expected: int = 0  # In all, by the latest forecast.
    units_run: set[str] = field(default_factory=set)
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    is_announced: bool = False

    def note_memory(self, peak_bytes: int) -> None:
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_bytes)


@dataclass
class Runner:
    spares: Spares  # It has the stages.
    store: Store
    executor: Executor
    reports: Mapping[str, StageReport]
    on_ready: Callable[[Build, bool], None]  # Also told whether the stage had to run.
    wait: bool  # For another run that is writing a stage.

    def __post_init__(self) -> None:
        self._builds: dict[str, WritableBuild] = {}
        self._damage: Counter[Path] = Counter()
        self._wanted: Counter[tuple[Path, int]] = Counter()

    def run(self) -> dict[str, WritableBuild]:
        while True:
            try:
                for stage in self.spares.stages:
                    self._ensure(stage)
            except UnreadableChunksError as error:
                unreadable = error.chunks
            else:
                return self._builds
            gc.collect()  # Dask's frames and the error refer to one another, and may hold a slab.
            self._revoke_writers(unreadable)

    def _ensure(self, stage: Stage[Any]) -> None:
        name, identity = stage.build_name, stage.identity(self._builds)
        if not _is_done(stage, self.store.find(identity)):
            stage.check_can_run()
        build = self._builds[name] = self.store.claim(identity)
        report, has_run = self.reports[name], False

        if not _is_done(stage, build):
            with self.store.writing(build, self.wait):
                if has_run := not _is_done(stage, build):  # Or another run has just done it.
                    started = time.monotonic()
                    try:
                        with watching_memory(report.note_memory):
                            self._write(stage, build, report)
                    finally:
                        report.seconds += time.monotonic() - started
        self._free_large(self.spares.at_end(stage, self._builds))

        if has_run or not report.is_announced:
            report.is_announced = True
            how = f"done in {format_duration(report.seconds)}" if has_run else "up to date"
            if has_run and (reused := build.record.units_total - len(report.units_run)) > 0:
                how += f", with {reused:,} units kept from before"
            say(f"{name}: {how}. {stage.describe(stage.result_type.of(build))}".rstrip())
        self.on_ready(build, has_run)

    def _write(self, stage: Stage[Any], build: WritableBuild, report: StageReport) -> None:
        stage.announce()
        build.reopen(report.units_expected or build.record.units_total)
        bundle = stage.bundle_path and BundleWriter(stage.bundle_path, build)
        plan = Plan(stage.phases(build, self._builds))

        def looked_after(chain: Chain) -> Iterator[Phase]:
            """Its phases, with what has to be done before and after the work of each."""
            for phase in chain():
                build.declare(phase.writes)
                if bundle:
                    bundle.add(phase.files)
                yield replace(phase, chains=[partial(looked_after, each) for each in phase.chains])
                build.free(phase.frees)
                if phase.is_last_to_read_inputs:
                    self._free_large(self.spares.among_inputs(stage, self._builds))

        self.executor.run(looked_after(plan.__iter__), build, report.units_run)
        if bundle:
            bundle.publish(stage.manifest_fields(build, self._builds))
        build.finish(Outcome(outputs=stage.output_fingerprints(plan.value), facts=plan.value.facts))

    def _free_large(self, spares: Iterable[Spare]) -> None:
        for name, arrays in spares:
            if arrays and self.store.presence.other() is None:  # Or it may be reading them now.
                self._builds[name].free(arrays, self.spares.keep_bytes)

    def _revoke_writers(self, unreadable: Sequence[Path]) -> None:
        for stage, build in zip(self.spares.stages, self._builds.values(), strict=False):
            if chunks := [chunk for chunk in unreadable if chunk.is_relative_to(build.path)]:
                stage.check_can_run()
                with self.store.writing(build, wait=True):
                    self._announce_repair(build, chunks)
                    build.revoke_writers(chunks)

    def _announce_repair(self, build: Build, chunks: Sequence[Path]) -> None:
        damaged = [chunk for chunk in chunks if chunk.parent.name not in build.record.freed]
        self._damage.update(damaged)
        if worn := [chunk for chunk in damaged if self._damage[chunk] > MAX_REPAIRS]:
            raise HopmillError(f"{worn[0]} is damaged again after it was rebuilt. Check the disk.")
        is_scratch = all(chunk.parent.name not in build.record.results for chunk in damaged)
        if damaged and is_scratch and build.record.has_scratch_elsewhere:
            say(f"{build.name}: some of its --scratch data is gone. Rebuilding.")
        elif damaged:
            more = f", and so are {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
            say(f"{damaged[0]} is missing or damaged{more}. Rebuilding.")
        elif chunks[0].parent.name in build.record.results:  # It is read in place.
            self._damage.update(chunks)
            if self._damage[chunks[0]] > MAX_REPAIRS:
                raise HopmillError(
                    f"The raw files give other values for {chunks[0].parent.name} each time that "
                    "they are read. Check their disk, or add --set ingest.copy_features=true."
                )
            say(f"{build.name}: reading the {chunks[0].parent.name} from the raw files again.")
        else:
            # Scratch may be wanted, freed and wanted again, but only while other units get done.
            key = chunks[0].parent, sum(len(each.units_run) for each in self.reports.values())
            self._wanted[key] += 1
            if self._wanted[key] > MAX_REPAIRS:
                raise HopmillError(
                    f"{key[0]} is always freed before it is read. Scratch is for its own stage, "
                    "and belongs under `frees` only of the last phase that reads it."
                )
            say(f"{build.name}: rebuilding scratch data that was freed and is needed again.")


def _is_done(stage: Stage[Any], build: Build | None) -> bool:
    return build is not None and build.record.finished and not stage.work_left(build)
