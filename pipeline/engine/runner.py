"""Brings stages up to date, in order, and repairs what they find unreadable on the way."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hopmill.errors import HopmillError
from hopmill.progress import say
from hopmill.sizes import format_duration
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.execute import run_phase
from pipeline.engine.stage import Stage
from pipeline.engine.store import Store
from pipeline.engine.survey import identify, unfinished_reason

# Scratch can be wanted, freed and wanted again by successive repairs. Damage must not repeat.
MAX_DAMAGE_COUNT = 2


@dataclass
class StageReport:
    build: Build
    seconds: float = 0.0

    @property
    def units_run(self) -> int:
        return len(self.build.fresh_units)

    @property
    def units_reused(self) -> int:
        return self.build.record.units_total - self.units_run


class Runner:
    def __init__(self, stages: Sequence[Stage], store: Store, budget: Budget) -> None:
        self._stages, self._store, self._budget = stages, store, budget
        self._reports: dict[str, StageReport] = {}
        self._damage: Counter[Path] = Counter()
        self._announced: set[str] = set()

    def run(self) -> dict[str, StageReport]:
        while True:
            try:
                for stage in self._stages:
                    self._ensure(stage)
            except UnreadableChunksError as error:
                self._revoke_writers(error.chunks)
            else:
                self._store.commit({name: report.build for name, report in self._reports.items()})
                return self._reports

    def _ensure(self, stage: Stage) -> None:
        inputs = {name: self._reports[name].build for name in stage.needs}
        identity = identify(stage, inputs)
        found = self._store.find(identity)
        is_done = found and found.record.finished and not unfinished_reason(stage, found)
        if not is_done:
            stage.check_can_run()
        build = self._store.claim(identity)
        report = self._reports.setdefault(stage.name, StageReport(build))

        if not is_done:
            started = time.monotonic()
            build.reopen()
            phases = stage.phases(build, inputs)
            try:
                while True:
                    run_phase(next(phases), build, self._budget)
            except StopIteration as stop:
                build.finish(stop.value)
            finally:
                report.seconds += time.monotonic() - started
        stage.tidy(build, inputs)

        if not is_done or stage.name not in self._announced:
            self._announced.add(stage.name)
            how = "up to date" if is_done else f"done in {format_duration(report.seconds)}"
            if not is_done and report.units_reused:
                how += f", with {report.units_reused:,} units kept from before"
            say(f"{stage.name}: {how}. {stage.describe(build.outcome.facts)}")

    def _revoke_writers(self, unreadable: Sequence[Path]) -> None:
        for stage in self._stages[: len(self._reports)]:
            build = self._reports[stage.name].build
            chunks = [chunk for chunk in unreadable if chunk.is_relative_to(build.path)]
            if not chunks:
                continue
            stage.check_can_run()
            damaged = [chunk for chunk in chunks if chunk.parent.name not in build.record.freed]
            self._damage.update(damaged)
            if worn := [chunk for chunk in damaged if self._damage[chunk] > MAX_DAMAGE_COUNT]:
                raise HopmillError(
                    f"{worn[0]} is damaged again after it was rebuilt. Check the disk."
                )
            if damaged:
                more = f", and so are {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
                say(f"{damaged[0]} is missing or damaged{more}. Rebuilding.")
            else:
                say(f"{stage.name}: rebuilding scratch data that was freed and is needed again.")
            build.revoke_writers(chunks)
