"""From the entries of stages.yaml to the stages that a command has to bring up to date."""

from collections.abc import Iterable
from graphlib import TopologicalSorter
from importlib import import_module
from typing import Any

from hopmill.settings import check_known
from pipeline.config import Config
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.views import TRAINING, VIEWS, WHOLE, View


class Registry:
    """The stage `name` is the class of that name in `pipeline/stages/<name>[/stage].py`."""

    def __init__(self, config: Config) -> None:
        self.types = {name: _find(name) for name in TopologicalSorter(config.needs).static_order()}
        # Each comes after those that it can need.
        self.builds = {view.build_name(name): (name, view) for name in self.types for view in VIEWS}
        for name, stage in self.types.items():  # A bad setting is refused, whichever are wanted.
            config.section(name, stage.settings_type)

    def build_names(self, name: str) -> list[str]:
        """All that a value of --stage stands for: a stage on every view, or one build."""
        if name not in self.builds:
            check_known(name, self.types, "stage")
        return [view.build_name(name) for view in VIEWS] if name in self.types else [name]

    def stages(self, context: Context, wanted: Iterable[str]) -> list[GraphStage[Any]]:
        """Those wanted and all that they need, in order."""
        found: dict[str, GraphStage[Any]] = {}

        def add(name: str, view: View) -> None:
            if view.build_name(name) in found:
                return
            stage = found[view.build_name(name)] = self.types[name].on(view, context)
            for need, need_view in stage.inputs:
                add(need, need_view)
                add(need, WHOLE)

        for name, view in (self.builds[self.build_names(each)[0]] for each in wanted):
            add(name, view)
            if view == WHOLE and context.config.inductive and not found[name].bundle_path:
                add(name, TRAINING)
        return [found[name] for name in self.builds if name in found]


def _find(name: str) -> type[GraphStage[Any]]:
    module = import_module(f"pipeline.stages.{name}")
    if hasattr(module, "__path__"):
        module = import_module(f"{module.__name__}.stage")
    classes = (each for each in vars(module).values() if isinstance(each, type))
    stages = [c for c in classes if issubclass(c, GraphStage) and getattr(c, "name", "") == name]
    assert stages, f"{module.__file__} has no GraphStage with name = {name!r}"
    return next(stage for stage in stages if stage.__module__ == module.__name__)
