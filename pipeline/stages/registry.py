"""From the entries of stages.yaml to the stages that a command has to bring up to date."""

from collections.abc import Iterable
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from hopmill.errors import InputError
from hopmill.settings import check_known
from pipeline.config import Config
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.views import TRAINING, VIEWS, WHOLE, View

NO_ONE_GRAPH = (
    "SEIGNN's stages need one graph for all the rows, and each timed row sees only the edges "
    "before its time. For one time, leave labels.time out and give that time as ingest.as_of."
)


class Registry:
    """The stage `name` is the class of that name in `pipeline/stages/<name>[/stage].py`."""

    def __init__(self, config: Config) -> None:
        for need in (need for needs in config.needs.values() for need in needs):
            check_known(need, config.needs, "stage")
        self.types = {name: _find(name) for name in TopologicalSorter(config.needs).static_order()}
        # Every build that there can be, each after those that it can need.
        self.builds = {
            view.build_name(name): (name, view)
            for name, stage in self.types.items()
            for view in map(stage.view_for, VIEWS)
        }
        for name, stage in self.types.items():  # A mistake is refused, whichever stages are wanted.
            listed = {key for key in config.values if key.startswith(f"{name}.")}
            if odd := listed ^ {f"{name}.{key}" for key in stage.settings_type.model_fields}:
                raise InputError(f"{min(odd)} must be in both stages.yaml and its settings_type.")
            config.section(name, stage.settings_type)
            if name != "ingest" and "ingest" not in config.needs[name]:
                raise InputError(f"In stages.yaml, {name} must have ingest among its needs.")
            made = [output for need in config.needs[name] for output in self.types[need].outputs]
            for output in stage.depends_on or ():
                check_known(output, made, f"output in {name}'s depends_on:")

    def build_names(self, name: str) -> list[str]:
        """All that a value of --stage stands for: a stage on each of its views, or one build."""
        if name not in self.builds:
            check_known(name, self.types, "stage")
        return [build for build, (stage, _) in self.builds.items() if name in (stage, build)]

    def unsuited(self, config: Config) -> list[str]:
        """The stages that cannot run with these settings."""
        types = self.types if config.has_timed_rows else {}
        return [name for name, stage in types.items() if not stage.takes_timed_rows]

    def stages(self, context: Context, wanted: Iterable[str]) -> list[GraphStage[Any]]:
        """Those wanted and all that they need, in order."""
        found: dict[str, GraphStage[Any]] = {}

        def add(name: str, view: View) -> None:
            if name in self.unsuited(context.config):
                raise InputError(f"{name} cannot run: {NO_ONE_GRAPH}")
            if view.build_name(name) not in found:
                stage = found[view.build_name(name)] = self.types[name].on(view, context)
                for need, need_view in stage.inputs:
                    add(need, need_view)
                    add(need, WHOLE)

        for name, view in (self.builds[self.build_names(each)[0]] for each in wanted):
            add(name, view)
            if view == WHOLE and context.config.inductive:
                add(name, self.types[name].view_for(TRAINING))
        return [found[name] for name in self.builds if name in found]


def _find(name: str) -> type[GraphStage[Any]]:
    path = f"pipeline.stages.{name}"
    if spec := find_spec(path):
        module = import_module(f"{path}.stage" if spec.submodule_search_locations else path)
        for each in vars(module).values():
            is_defined_here = isinstance(each, type) and each.__module__ == module.__name__
            if is_defined_here and issubclass(each, GraphStage) and each.name == name:
                return each  # type: ignore[no-any-return]
    raise InputError(
        f"stages.yaml has the stage {name}, so pipeline/stages/{name}.py must define a GraphStage "
        f"with name = {name!r}."
    )
