"""What the engine asks of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec

from pipeline.engine.arrays import StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt

Inputs = Mapping[str, Build]
P = ParamSpec("P")


@dataclass(frozen=True)
class Task:
    """Computes some units, and returns a receipt for each. It must be safe to run twice."""

    units: Sequence[str]
    run: Callable[[], Sequence[Receipt]]
    stream: str | None = None  # Tasks of one stream run one at a time, in order.

    @classmethod
    def single(
        cls,
        unit: str,
        compute: Callable[Concatenate[str, P], Receipt],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> "Task":
        """The task of one unit, which calls `compute(unit, ...)`."""
        return cls([unit], lambda: [compute(unit, *args, **kwargs)])


@dataclass(frozen=True)
class Phase:
    """Tasks that may run together. Those whose units are all done are skipped."""

    title: str
    tasks: Sequence[Task]
    memory: Memory
    reads: Sequence[StoredArray] = ()  # Checked first, so that one repair restores all it needs.
    prepare: Sequence[Callable[[], None]] = ()  # Fills the memory that the tasks share.


Phases = Generator[Phase, None, Outcome]


@dataclass(frozen=True)
class Estimate:
    """A stage's cost, from the graph's counts alone."""

    units: int
    files: int  # The most that it has at any time.
    memory: Sequence[Memory]  # Of each kind of phase.
    peak_disk_bytes: int  # The most that it adds to the disk at any time.
    final_disk_bytes: int  # What it has added in the end, less what it has freed.
    result_bytes: int  # What it adds that is not scratch.
    scratch_bytes: int  # The most scratch that exists while it runs.
    core_seconds: float
    details: Mapping[str, int] = field(default_factory=dict)
    # Of the phases whose size rests on a guess, should the graph prove the worst for them.
    worst_memory: Sequence[Memory] = ()


class Stage(ABC):
    name: str
    format_version: int
    results: Sequence[str] = ()  # The arrays that later stages read. Any other is scratch.
    bundle_kind: ClassVar[str | None] = None

    @property
    @abstractmethod
    def needs(self) -> Sequence[str]:
        """The stages whose builds it reads."""

    @abstractmethod
    def identity_settings(self) -> dict[str, Any]:
        """The settings that change its result, by their full names."""

    @abstractmethod
    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        """A fingerprint for each thing that it reads."""

    @abstractmethod
    def estimate(self, done: Inputs) -> Estimate:
        """`done` has the builds of the earlier stages that are finished."""

    @abstractmethod
    def phases(self, build: Build, inputs: Inputs) -> Phases:
        """Yield each phase. The generator resumes only when that phase is complete.

        After a crash or a repair it starts again from the top, and must plan the same units.
        """

    @abstractmethod
    def describe(self, facts: Mapping[str, Any]) -> str:
        """One line about a finished build."""

    def tidy(self, build: Build, inputs: Inputs) -> None:  # noqa: B027
        """Free what the finished build has no more use for. Called on every run."""

    def is_guessing(self, finished: str) -> bool:
        """Whether its estimate rested on a guess, which that stage's end has now settled."""
        return False

    def check_can_run(self) -> None:  # noqa: B027
        """Raise if something outside the store that it needs has gone."""

    @property
    @abstractmethod
    def bundle_path(self) -> Path | None: ...
