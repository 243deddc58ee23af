"""What a stage of the pipeline is. docs/design.md shows how to add one."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hopmill.columns import Preparation
from hopmill.settings import Settings
from pipeline.config import Config
from pipeline.dataset import Dataset
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.phases import Phases
from pipeline.engine.stage import Builds, ResultT, Stage
from pipeline.stages.graph import Graph
from pipeline.stages.stored_csr import configured_direction
from pipeline.stages.views import View

# Among a stage's settings, it stands for whatever else this option brings to that stage.
LIKE = "--like"


@dataclass
class Disk:
    is_short: bool = False  # The quickest plan has proved not to fit, so time is given for room.


@dataclass(frozen=True)
class Context:
    """What one command gives to all its stages."""

    dataset: Dataset
    config: Config
    budget: Budget
    variant: str | None
    like: Preparation | None
    stage_types: Mapping[str, "type[GraphStage[Any]]"]
    unusable_files: set[Path] = field(default_factory=set)  # See `BundlePlan`.
    disk: Disk = field(default_factory=Disk)


class GraphStage(Stage[ResultT]):
    settings_type: ClassVar[type[Settings]] = Settings
    # The outputs of its needs that decide its result. Default: all of them.
    depends_on: ClassVar[Collection[str] | None] = None
    reads_undirected: ClassVar[bool] = False  # Whatever `csr.direction` is.
    takes_timed_rows: ClassVar[bool] = False  # They have no CSR, as each sees other edges.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.outputs = vars(cls).get("outputs", [cls.name])  # By default one, named as it is.

    def __init__(self, view: View, context: Context) -> None:
        self.view, self.context = view, context
        self.settings = context.config.section(self.name, self.settings_type)
        self.build_name = view.build_name(self.name)
        self.parents = [need_view.build_name(need) for need, need_view in self.inputs]
        # Any other view that it reads follows from this one.
        self._deciding = {each.build_name(need) for need, each in self.needs_on(view).items()}

    @classmethod
    def view_for(cls, wanted: View) -> View:
        """Its own view, when a stage that needs it works on that one."""
        return View(training=wanted.training)

    @classmethod
    def on(cls, view: View, context: Context) -> "GraphStage[Any]":
        return cls(view, context)

    @abstractmethod
    def plan(self, build: Build, graph: Graph) -> Phases[ResultT]:
        """Yield each phase, and return the result. See `Stage.phases` for the rules."""

    def phases(self, build: Build, builds: Builds) -> Phases[ResultT]:
        return self.plan(build, self.graph(self.view, builds))

    @property
    def inputs(self) -> list[tuple[str, View]]:
        """The stages that it reads, each with its view."""
        return list(self.needs_on(self.view).items())

    def needs_on(self, view: View) -> dict[str, View]:
        config = self.context.config
        both_ways = self.reads_undirected and configured_direction(config) != "undirected"
        wanted, types = View(both_ways, view.training), self.context.stage_types
        return {need: types[need].view_for(wanted) for need in config.needs[self.name]}

    def graph(self, view: View, builds: Builds) -> Graph:
        needs = {need: builds[each.build_name(need)] for need, each in self.needs_on(view).items()}
        return Graph(view, needs, self.context.dataset, self.context.config.store.chunk_bytes)

    def would_read(self, build_name: str, output: str) -> bool:
        is_wanted = self.depends_on is None or output in self.depends_on
        return is_wanted and build_name in self._deciding

    def identity_settings(self) -> dict[str, Any]:
        settings = {
            f"{self.name}.{key}": value for key, value in self.settings.model_dump().items()
        }
        return settings | {"store.chunk_bytes": int(self.context.config.store.chunk_bytes)}
