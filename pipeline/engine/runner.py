"""Brings stages up to date, in order, and repairs what they find unreadable on the way."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hopmill.errors import HopmillError
from hopmill.progress import say
from hopmill.sizes import format_duration
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.builds import Build
from pipeline.engine.execute import Executor
from pipeline.engine.peaks import watching_memory
from pipeline.engine.stage import Inputs, Stage
from pipeline.engine.store import Store
from pipeline.engine.survey import identify, unfinished_reason

# Scratch can be wanted, freed and wanted again by successive repairs. Damage must not repeat.
MAX_DAMAGE_COUNT = 2


@dataclass
class StageReport:
    """What one command has done to a stage, over all its attempts."""

    fresh_units: set[str] = field(default_factory=set)
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    is_announced: bool = False

    def note_memory(self, peak_bytes: int) -> None:
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_bytes)


class Runner:
    def __init__(
        self,
        stages: Sequence[Stage],
        store: Store,
        executor: Executor,
        reports: dict[str, StageReport],
        on_finished: Callable[[str], None],
        wait: bool,
    ) -> None:
        self._stages, self._store, self._executor = stages, store, executor
        self._reports, self._on_finished, self._wait = reports, on_finished, wait
        self._builds: dict[str, Build] = {}
        self._damage: Counter[Path] = Counter()

    def run(self) -> dict[str, Build]:
        while True:
            try:
                self._executor.restart()
                for stage in self._stages:
                    self._ensure(stage)
            except UnreadableChunksError as error:
                self._revoke_writers(error.chunks)
            else:
                return self._builds

    def _ensure(self, stage: Stage) -> None:
        inputs = {name: self._builds[name] for name in stage.needs}
        identity = identify(stage, inputs)
        if not _is_done(stage, self._store.find(identity)):
            stage.check_can_run()
        build = self._builds[stage.name] = self._store.claim(identity, stage.results)
        report = self._reports.setdefault(stage.name, StageReport())
        build.fresh_units, has_run = report.fresh_units, False

        if not _is_done(stage, build):
            with self._store.writing(build, self._wait):
                if has_run := not _is_done(stage, build):  # Or another run has just done it.
                    self._write(stage, build, inputs, report)
        stage.tidy(build, inputs)

        if has_run or not report.is_announced:
            report.is_announced = True
            how = f"done in {format_duration(report.seconds)}" if has_run else "up to date"
            if has_run and (reused := build.record.units_total - len(report.fresh_units)) > 0:
                how += f", with {reused:,} units kept from before"
            say(f"{stage.name}: {how}. {stage.describe(build.outcome.facts)}")
        if has_run:
            self._on_finished(stage.name)

    def _write(self, stage: Stage, build: Build, inputs: Inputs, report: StageReport) -> None:
        started = time.monotonic()
        build.reopen()
        phases = stage.phases(build, inputs)
        try:
            with watching_memory(report.note_memory):
                while True:
                    self._executor.run_phase(next(phases), build, inputs)
        except StopIteration as stop:
            build.finish(stop.value)
        finally:
            phases.close()
            report.seconds += time.monotonic() - started

    def _revoke_writers(self, unreadable: Sequence[Path]) -> None:
        for stage in self._stages[: len(self._builds)]:
            build = self._builds[stage.name]
            if chunks := [chunk for chunk in unreadable if chunk.is_relative_to(build.path)]:
                stage.check_can_run()
                with self._store.writing(build, wait=True):
                    self._announce_repair(build, chunks)
                    build.revoke_writers(chunks)

    def _announce_repair(self, build: Build, chunks: Sequence[Path]) -> None:
        damaged = [chunk for chunk in chunks if chunk.parent.name not in build.record.freed]
        self._damage.update(damaged)
        if worn := [chunk for chunk in damaged if self._damage[chunk] > MAX_DAMAGE_COUNT]:
            raise HopmillError(f"{worn[0]} is damaged again after it was rebuilt. Check the disk.")
        is_scratch = all(chunk.parent.name not in build.record.results for chunk in damaged)
        if damaged and is_scratch and build.record.has_scratch_elsewhere:
            say(f"{build.record.identity.stage}: some of its --scratch data is gone. Rebuilding.")
        elif damaged:
            more = f", and so are {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
            say(f"{damaged[0]} is missing or damaged{more}. Rebuilding.")
        else:
            stage = build.record.identity.stage
            say(f"{stage}: rebuilding scratch data that was freed and is needed again.")


def _is_done(stage: Stage, build: Build | None) -> bool:
    return build is not None and build.record.finished and not unfinished_reason(stage, build)
