"""Trains one seed of a model. `fit`, `tune` and the Python API all come here."""

from collections.abc import Mapping
from typing import Any

import torch

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.settings import validate
from trainer.devices import as_current, explaining_memory
from trainer.tasks import task_of
from trainer.training.catalog import Model
from trainer.training.control import Control
from trainer.training.history import History
from trainer.training.learner import Learner
from trainer.training.training_set import TrainingSet


class Setup:
    """A model, its settings, a bundle and a device, checked against one another."""

    def __init__(
        self, model: Model, given: Mapping[str, Any], bundle: Bundle, device: torch.device
    ) -> None:
        self.model, self.bundle, self.device = model, bundle, device
        settings, task = validate(model.settings_type, given), task_of(bundle.manifest)
        self.data = TrainingSet.of(bundle, settings.scored_nodes)
        self.metric = settings.metric or task.metrics[0]
        if self.metric not in task.metrics:
            raise InputError(
                f"metric cannot be {self.metric} for {task.name} labels. "
                f"Choose from: {', '.join(task.metrics)}."
            )
        if settings.threshold != "validation" and not task.has_threshold:
            raise InputError("threshold is for two classes, or for several labels a node.")
        settings = settings.model_copy(update={"metric": self.metric})
        self.settings = settings.adapted(len(self.data.train_rows))

        # Making a learner now refuses what the bundle or the memory lacks, before any work.
        with explaining_memory(device, self.settings.memory_advice(device)):
            learner = model.new_learner(self.settings, bundle.manifest, seed=0)
        self.description, self.precision = learner.describe(self.data), learner.precision(device)
        self.input_shape = learner.inputs.shape


def train(setup: Setup, seed: int, control: Control) -> tuple[Learner, History]:
    device, data = setup.device, setup.data
    with explaining_memory(device, setup.settings.memory_advice(device)), as_current(device):
        learner = setup.model.new_learner(setup.settings, setup.bundle.manifest, seed).to(device)
        learner.inputs.fit(data.train_bundle, data.train_rows)
        return learner, learner.fit(data, control)
