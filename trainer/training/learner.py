"""What `fit`, `tune`, `evaluate` and `predict` ask of a model, however it learns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from hopmill.bundle import Bundle
from hopmill.errors import HopmillError
from trainer.data.extremes import extreme_value_advice
from trainer.data.inputs import Inputs
from trainer.data.loaders import Loader
from trainer.data.rows import Rows
from trainer.tasks import task_of
from trainer.tasks.thresholds import margin_of
from trainer.training.control import Control
from trainer.training.history import Epoch, History
from trainer.training.outputs import Outputs, outputs_of, score
from trainer.training.training_set import TrainingSet

Weights = dict[str, Tensor]  # Only tensors, so that loading a checkpoint runs no pickled code.


class DivergedError(HopmillError):
    pass


class Learner(ABC):
    """One seed of a model. A subclass writes `fit`, `infer`, `weights` and `load_weights`."""

    def __init__(self, settings: Any, inputs: Inputs, seed: int) -> None:
        """The settings are adapted. Every random draw must follow from the seed."""
        self.settings, self.inputs, self.seed = settings, inputs, seed
        self.task = task_of(inputs.trained_on)
        self.scoring_batch_size = inputs.shape.scoring_batch_size()

    @abstractmethod
    def fit(self, data: TrainingSet, control: Control) -> History:
        """Learn from the training rows, and end in the state that validated best.

        Its inputs are already fitted. If it learns in one go, its history has one epoch.
        """

    @abstractmethod
    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's outputs and embeddings, in float32."""

    @abstractmethod
    def weights(self) -> Weights:
        """All that it has learned."""

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Take its own entries. Those of its inputs are among them."""

    def to(self, device: torch.device) -> Self:
        """Use the device, if it can. By default it stays on the CPU."""
        return self

    def describe(self, data: TrainingSet) -> str:
        """What it will train on, for the user. It may refuse the data here, before any work."""
        return f"{len(data.train_rows):,} nodes"

    def precision(self, device: torch.device) -> str:
        """The dtype that it trains in."""
        return "float32"

    def attention(self, *tensors: Tensor) -> Tensor | None:
        """The weight that each node gives each hop, (batch, length), if it has one."""
        return None

    def num_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights().values())

    def outputs(self, loader: Loader, rows: Rows) -> Iterator[Outputs]:
        """`loader` is from its inputs."""
        return outputs_of(self.infer, loader, rows, self.scoring_batch_size)

    def validate(self, outputs: Iterable[Outputs], bundle: Bundle) -> Epoch:
        """An epoch's validation entries, from its outputs for the validation rows."""
        metric, chosen = self.settings.metric, self.settings.threshold
        threshold = None if chosen == "validation" else margin_of(chosen)
        scores = score(self.task.scorer(metric, threshold), outputs)
        if not math.isfinite(loss := scores.by_metric["loss"]):
            advice = extreme_value_advice(bundle) or "Lower learning_rate."
            raise DivergedError(f"The validation loss is no longer finite. {advice}")
        return {
            "valid_loss": loss,
            "valid": scores.by_metric[metric],
            "threshold": scores.threshold,
        }

    def state_dict(self) -> Weights:
        """Its weights and its inputs' statistics, for a checkpoint."""
        return on_cpu(self.inputs.state_dict() | self.weights())

    def load_state_dict(self, state: Weights) -> None:
        load_from(state, self.inputs)
        self.load_weights(state)


def on_cpu(weights: Weights) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}


def load_from(state: Weights, module: torch.nn.Module) -> None:
    """Give the module its own entries of a state that may hold others."""
    module.load_state_dict({name: state[name] for name in module.state_dict()})
