"""What a stage's plan is made of. These are plain values: making one does nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from hopmill.bundle import FileRecord
from pipeline.engine.arrays import StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt

T = TypeVar("T")
Receipts = Mapping[str, Receipt]


@dataclass(frozen=True)
class Work:
    """What one thread does at a time: a unit, or several that are cheaper together.

    It must be safe to run twice. Work with no units leaves its result in memory, and always runs.
    """

    units: Sequence[str]
    compute: Callable[[], Sequence[Receipt]]  # A receipt for each unit.
    reads: Sequence[StoredArray] = ()  # As the phase's, but checked only if this has to run.
    stream: str | None = None  # The work of one stream runs one piece at a time, in order.
    bundle_bytes: int = 0  # For a forecast: what it adds to a bundle's files.

    def is_pending(self, receipts: Receipts) -> bool:
        return not self.units or not receipts.keys() >= set(self.units)

    def run(self) -> list[Receipt]:
        named = zip(self.units, self.compute(), strict=True)
        return [receipt.model_copy(update={"unit": name}) for name, receipt in named]


def unit(name: str, compute: Callable[[], Receipt]) -> Work:
    return Work([name], lambda: [compute()])


def units(name: str, numbers: Iterable[int], compute: Callable[[int], Receipt]) -> list[Work]:
    """The units `<name>-<number>`, each of which calls `compute(number)`."""
    return [unit(f"{name}-{number}", partial(compute, number)) for number in numbers]


@dataclass(frozen=True, kw_only=True)
class BundleFile(ABC):
    """A file that a phase adds to a bundle. bundle_files.py has the usual kinds."""

    dtype: str
    shape: tuple[int, ...]
    reads: Sequence[StoredArray] = ()  # Scratch, which may have been freed.
    # Of all that decides its content, where that is less than what decides the whole bundle.
    fingerprint: str | None = None

    @property
    def expected_bytes(self) -> int:
        return math.prod(self.shape) * (
            np.dtype(self.dtype).itemsize if self.dtype != "string" else 8
        )

    @abstractmethod
    def work(self, path: Path) -> list[Work]: ...

    @abstractmethod
    def is_intact(self, path: Path, receipts: Receipts) -> bool:
        """Whether the file still holds what the receipts of its finished units say."""

    def create(self, path: Path) -> None:  # noqa: B027
        """Make it ready for its work."""

    @abstractmethod
    def record(self, path: Path, receipts: Receipts) -> FileRecord:
        """Its entry in the manifest, once it is written."""


@dataclass(frozen=True)
class Phase:
    """Work that may run side by side. Any whose units all have receipts is skipped."""

    title: str
    work: Sequence[Work]
    memory: Memory
    # Checked before any work, so that one repair brings back all that is missing.
    reads: Sequence[StoredArray] = ()
    writes: Sequence[StoredArray] = ()  # The arrays that it may be the first to write to.
    frees: Sequence[StoredArray] = ()  # Scratch of its own build that no later phase reads.
    is_last_to_read_inputs: bool = False  # Their scratch need not wait for the stage to end.
    files: Mapping[str, BundleFile] = field(default_factory=dict)  # Those it adds to a bundle.
    keeps_freed_memory: bool = False  # See `budget.keep_freed_memory`.
    chains: Sequence["Chain"] = ()  # In place of work.

    # The rest is only for a forecast, which runs nothing.
    guess: Mapping[str, Any] = field(default_factory=dict)  # What each unit is taken to find.
    worst_guess: Mapping[str, Any] = field(default_factory=dict)  # What would take most memory.
    core_seconds: float = 0.0  # Of computing. The time to write is added to it.
    unshared_seconds: float = 0.0  # The part of it that is one stream, for one core.
    notes: Mapping[str, int] = field(default_factory=dict)  # Figures for `pipeline plan` to show.


def bringing_back(arrays: Sequence[StoredArray]) -> Phase:
    """Has the units run again whose chunks of these have gone. The plan then starts afresh."""
    return Phase("checking", [Work([], list)] if arrays else [], Memory(), reads=arrays)


# Yields a phase, goes on when that phase is complete, and in the end returns a T.
Phases = Generator[Phase, None, T]
# Plans phases that all run in one process, and so may hand on what they hold in memory. If that
# process dies, it is called again. A phase's chains are independent: a cluster runs one a worker.
Chain = Callable[[], Iterator[Phase]]


class Plan(Generic[T]):
    """Phases to loop over, which then has the value that they returned."""

    def __init__(self, phases: Phases[T]) -> None:
        self._phases = phases

    def __iter__(self) -> Iterator[Phase]:
        self.value: T = yield from self._phases
