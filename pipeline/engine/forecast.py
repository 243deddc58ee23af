"""What stages will cost, found by going through their plans with guesses in place of the work."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from pipeline.engine.arrays import StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, BuildRecord, Identity, Outcome, Receipt
from pipeline.engine.phases import Phase, Plan
from pipeline.engine.spares import Spare, Spares
from pipeline.engine.stage import Builds, Stage

CORE_SECONDS_PER_BYTE_WRITTEN = 2e-9
GUESSED = "guessed"  # The fingerprint of an output that has not been made yet.


@dataclass
class Cost:
    """One stage's."""

    units: int = 0
    # Each phase's seconds on one core, and the part of them that no other core can share.
    times: list[tuple[float, float]] = field(default_factory=list)
    memory: set[Memory] = field(default_factory=set)  # Of each kind of phase.
    notes: dict[str, int] = field(default_factory=dict)
    # The most that the run has added to the disk at any time in this stage: `files`, `kept_bytes`,
    # `scratch_bytes`, and `all_bytes`, which is those two at the same moment.
    peaks: Counter[str] = field(default_factory=Counter)

    def seconds(self, cores: int) -> float:
        return sum(max(whole / cores, unshared) for whole, unshared in self.times)


class Forecast:
    """`builds` are those that have a result. With `worst`, each guess is the one to fear."""

    def __init__(self, spares: Spares, builds: Builds, processes: int, worst: bool = False) -> None:
        self._spares, self._builds, self._worst = spares, dict(builds), worst
        self._processes = processes
        self._added: Counter[str] = Counter()
        self._sizes: dict[Path, Counter[str]] = {}  # Of each array met so far. Empty once freed.

    def of(self, stage: Stage[Any]) -> Cost:
        """The stages that it needs must have a result, or have been forecast."""
        # A stage with no parents reads raw files, which would take long to hash or may be absent.
        unknown = Identity(stage=stage.build_name, format_version=0, settings={}, inputs={})
        identity = stage.identity(self._builds) if stage.parents else unknown
        build, cost = Build(Path(GUESSED, stage.build_name), BuildRecord(identity=identity)), Cost()
        build.receipts, build.is_guess = {}, True
        for phase in (plan := Plan(stage.forecast_phases(build, self._builds))):
            self._pretend(phase, build, cost)
            if phase.is_last_to_read_inputs:
                self._free_large(self._spares.among_inputs(stage, self._builds))
        build.record.outcome = Outcome(
            outputs=dict.fromkeys(stage.outputs, GUESSED), facts=plan.value.facts
        )
        self._free_large(self._spares.at_end(stage, self._builds | {stage.build_name: build}))
        self._builds.setdefault(stage.build_name, build)
        return cost

    def _pretend(self, phase: Phase, build: Build, cost: Cost) -> None:
        # Chains that run side by side have their scratch on the disk at the same time.
        for first in range(0, len(phase.chains), self._processes):
            running = (plan() for plan in phase.chains[first:][: self._processes])
            for step in filter(None, chain.from_iterable(zip_longest(*running))):
                self._pretend(step, build, cost)

        names = [name for work in phase.work for name in work.units]
        # A unit with the name of an earlier one would be taken for done.
        is_new = len(set(names)) == len(names) and build.receipts.keys().isdisjoint(names)
        assert is_new, f"{build.name}, {phase.title}: each unit must have a name of its own"
        if guess := {**phase.guess, **(phase.worst_guess if self._worst else {})}:
            build.note(Receipt(unit=name, found=guess) for name in names)
        else:  # There can be very many, and so one empty receipt stands for all.
            build.receipts.update(dict.fromkeys(names, Receipt()))
        build.record = build.record_with(phase.writes)

        before_bytes = self._added["all_bytes"]
        for array in (*phase.reads, *(array for work in phase.work for array in work.reads)):
            # An input that was freed has to be made again.
            if array.path not in self._sizes:
                self._meet(array, is_new=bool(array.absent_chunks()))
        for array in phase.writes:
            if array.path not in self._sizes:
                self._meet(array, is_new=True)
        bundle_bytes = sum(work.bundle_bytes for work in phase.work)
        # Each unit has a receipt, and each array a file of metadata.
        self._added.update(kept_bytes=bundle_bytes, all_bytes=bundle_bytes)
        self._added["files"] += len(names) + len(phase.writes) + len(phase.files)

        written_bytes = self._added["all_bytes"] - before_bytes
        seconds = phase.core_seconds + written_bytes * CORE_SECONDS_PER_BYTE_WRITTEN
        cost.times.append((seconds, phase.unshared_seconds))
        cost.units += len(names)
        cost.memory.add(phase.memory)
        cost.notes |= phase.notes
        cost.peaks |= self._added
        self._free(phase.frees)

    def _meet(self, array: StoredArray, is_new: bool) -> None:
        size_bytes, kind = (
            array.expected_bytes,
            "scratch_bytes" if array.is_scratch else "kept_bytes",
        )
        files = array.layout.blocks * array.layout.lanes if size_bytes else 0
        self._sizes[array.path] = Counter(
            {kind: size_bytes, "all_bytes": size_bytes, "files": files}
        )
        if is_new:
            self._added.update(self._sizes[array.path])

    def _free_large(self, spares: Iterable[Spare]) -> None:
        for _, arrays in spares:
            size_bytes = sum(self._sizes.get(each.path, Counter())["all_bytes"] for each in arrays)
            if size_bytes > self._spares.keep_bytes:
                self._free(arrays)

    def _free(self, arrays: Sequence[StoredArray]) -> None:
        for array in arrays:
            self._added.subtract(self._sizes.get(array.path, Counter()))
            self._sizes[array.path] = Counter()
