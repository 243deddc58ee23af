"""In inductive mode, a stage that also runs on the training nodes' own graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.engine.builds import Build
from pipeline.engine.stage import Estimate, Inputs, Phases, Stage
from pipeline.stages.base import TRAINING_SUFFIX, GraphStage, training_inputs


class OnTrainingGraph(Stage):
    """The stage as it is, but reading the `_train` form of each stage that it needs."""

    bundle_path = None

    def __init__(self, stage: GraphStage) -> None:
        self._stage = stage
        self.name, self.format_version = stage.name + TRAINING_SUFFIX, stage.format_version
        self.results = stage.results

    @property
    def needs(self) -> Sequence[str]:
        return [name + TRAINING_SUFFIX for name in self._stage.needs]

    def identity_settings(self) -> dict[str, Any]:
        return self._stage.identity_settings()

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return self._stage.input_fingerprints(training_inputs(inputs))

    def estimate(self, done: Inputs) -> Estimate:
        return self._stage.estimate(training_inputs(done))

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        return self._stage.phases(build, training_inputs(inputs))

    def tidy(self, build: Build, inputs: Inputs) -> None:
        self._stage.tidy(build, training_inputs(inputs))

    def describe(self, facts: Mapping[str, Any]) -> str:
        return self._stage.describe(facts)
