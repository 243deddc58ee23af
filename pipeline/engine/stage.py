"""What the engine asks of a stage. pipeline/stages/base.py answers most of it for a graph."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, Field

from pipeline.engine.builds import Build, Identity, input_name
from pipeline.engine.phases import Phases
from pipeline.engine.published import bundle_problem

Builds = Mapping[str, Build]  # Those of the earlier stages, by build name.


class Result(BaseModel, frozen=True, arbitrary_types_allowed=True):
    """What a stage hands on. The fields that a subclass adds are saved with the build."""

    build: Build = Field(exclude=True)

    @classmethod
    def of(cls, build: Build) -> Self:
        return cls(build=build, **build.outcome.facts)

    @property
    def facts(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


ResultT = TypeVar("ResultT", bound=Result)


class Stage(ABC, Generic[ResultT]):
    name: ClassVar[str] = ""  # Its entry in stages.yaml.
    result_type: type[ResultT]
    format_version: int = 1  # Raise it when the same settings and inputs give another result.
    outputs: ClassVar[Sequence[str]]  # The things that it makes, each of which has a fingerprint.
    build_name: str  # In the store and in messages.
    parents: Sequence[str]  # The names of the builds that it reads.
    bundle_path: Path | None = None

    @abstractmethod
    def identity_settings(self) -> dict[str, Any]:
        """The settings that change its result, by their full names."""

    @abstractmethod
    def would_read(self, build_name: str, output: str) -> bool: ...

    @abstractmethod
    def phases(self, build: Build, builds: Builds) -> Phases[ResultT]:
        """The plan. It changes nothing on disk, and reads records but no data.

        After a crash or a repair it is made again from the top, and must name the same units.
        """

    def forecast_phases(self, build: Build, builds: Builds) -> Phases[ResultT]:
        """Differs only for a stage that cannot be planned without reading its data."""
        return self.phases(build, builds)

    def outputs_read(self, builds: Builds) -> Iterator[tuple[Build, str]]:
        for build in (builds[name] for name in self.parents):
            made = build.outcome.outputs
            yield from ((build, output) for output in made if self.would_read(build.name, output))

    def input_fingerprints(self, builds: Builds) -> dict[str, str]:
        read = self.outputs_read(builds)
        return {input_name(output): build.outcome.outputs[output] for build, output in read}

    def output_fingerprints(self, result: ResultT) -> dict[str, str]:
        """A later stage stays valid for as long as those that it reads stay the same."""
        return dict.fromkeys(self.outputs, result.build.fingerprint)

    def identity(self, builds: Builds) -> Identity:
        return Identity(
            stage=self.build_name,
            format_version=self.format_version,
            settings=self.identity_settings(),
            inputs=self.input_fingerprints(builds),
        )

    def describe(self, result: ResultT) -> str:
        """One line about a finished build."""
        return ", ".join(f"{name} {value}" for name, value in result.facts.items())

    def work_left(self, build: Build) -> str | None:
        """Why a finished build has more to do, if it has."""
        return bundle_problem(self.bundle_path, build.fingerprint) if self.bundle_path else None

    def check_can_run(self) -> None:
        """Raise if it needs something outside the store, and that has gone."""

    def announce(self) -> None:
        """Say anything that is worth knowing as its work starts."""

    def manifest_fields(self, build: Build, builds: Builds) -> dict[str, Any]:
        """For a stage that writes a bundle: all but the fingerprint and the files."""
        raise NotImplementedError
