"""The models that `--model` can name, and how one is set up on a bundle and trained."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.settings import validate
from trainer.data.hop_inputs import HopInputs
from trainer.data.inputs import Inputs
from trainer.data.label_summary import SummaryInputs
from trainer.data.subgraph_inputs import SubgraphInputs
from trainer.devices import as_current, explaining_memory
from trainer.models.base import LayeredSettings
from trainer.models.baselines import Gamlp, Mlp, MlpSettings, Sgc, SgcSettings, Sign
from trainer.models.neighbor2seq import Attn, AttnSettings, Conv, ConvSettings
from trainer.models.seignn import Seignn, SeignnSettings
from trainer.settings import ModelSettings
from trainer.tasks import task_of
from trainer.training.auto import Auto, AutoSettings, TreeEnsemble
from trainer.training.learner import History, Learner
from trainer.training.loop import TorchLearner
from trainer.training.state import Control
from trainer.training.training_set import TrainingSet
from trainer.training.trees import TreeSettings


class Model(NamedTuple):
    """Its settings, what it reads, and how it learns."""

    settings_type: type[ModelSettings]
    inputs_type: type[Inputs]
    learner_type: Callable[[Any, Any, int], Learner]

    def new_learner(self, settings: ModelSettings, manifest: Manifest, seed: int) -> Learner:
        """Untrained, on the CPU, and sized for the bundle that `manifest` describes."""
        return self.learner_type(settings, self.inputs_type(settings, manifest), seed)


MODELS = {
    "auto": Model(AutoSettings, SummaryInputs, Auto),
    "trees": Model(TreeSettings, SummaryInputs, TreeEnsemble),
    "conv": Model(ConvSettings, HopInputs, partial(TorchLearner, Conv)),
    "attn": Model(AttnSettings, HopInputs, partial(TorchLearner, Attn)),
    "mlp": Model(MlpSettings, HopInputs, partial(TorchLearner, Mlp)),
    "sgc": Model(SgcSettings, HopInputs, partial(TorchLearner, Sgc)),
    "sign": Model(LayeredSettings, HopInputs, partial(TorchLearner, Sign)),
    "gamlp": Model(LayeredSettings, HopInputs, partial(TorchLearner, Gamlp)),
    "seignn": Model(SeignnSettings, SubgraphInputs, partial(TorchLearner, Seignn)),
}
# By kind of bundle. A dataset that has both gets the first.
DEFAULT_MODELS = {"hops": "conv", "subgraphs": "seignn"}
OWN_TABLES_MODEL = "auto"


def default_model(manifest: Manifest) -> str:
    """A published graph gets its paper's model, and a user's own tables the best that there is."""
    is_own = manifest.own_tables and manifest.kind == "hops"
    return OWN_TABLES_MODEL if is_own else DEFAULT_MODELS[manifest.kind]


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
        for key, unused in (("class_weights", "none"), ("self_training", 0)):
            if not task.has_classes and getattr(settings, key, unused) != unused:
                raise InputError(f"{key} is for classes, and not for {task.name}. Leave it out.")
        settings = settings.model_copy(update={"metric": self.metric})
        self.settings = settings.adapted(len(self.data.train_rows))

        # Making a learner now refuses what the bundle or the memory lacks, before any work.
        with explaining_memory(device, self.settings.memory_advice(device)):
            learner = model.new_learner(self.settings, bundle.manifest, seed=0)
        self.description, self.precision = learner.describe(self.data), learner.precision(device)
        self.input_shape = learner.inputs.shape

    @contextmanager
    def working(self) -> Iterator[None]:
        """On its device, with advice if that runs out of memory."""
        advice = self.settings.memory_advice(self.device)
        with explaining_memory(self.device, advice), as_current(self.device):
            yield

    def train(self, seed: int, control: Control) -> tuple[Learner, History]:
        """`fit`, `tune` and the Python API all come here."""
        data, manifest = self.data, self.bundle.manifest
        with self.working():
            learner = self.model.new_learner(self.settings, manifest, seed).to(self.device)
            learner.inputs.fit(data.train_bundle, data.train_rows)
            return learner, learner.fit(data, control)
