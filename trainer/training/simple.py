"""Two models with nothing to tune: a constant, and label propagation."""

import time

import torch
from torch import Tensor

from trainer.data.batches import Tensors
from trainer.data.inputs import Inputs
from trainer.data.narrowed import Narrowed
from trainer.data.rows import fixed_sample
from trainer.training.learner import HELD_OUTPUTS, History, Learner
from trainer.training.state import Control, Weights
from trainer.training.training_set import TrainingSet


class Simple(Learner):
    """It learns all that it needs in `refit`, in one go, and is then validated once."""

    def fit(self, data: TrainingSet, control: Control) -> History:
        started = time.perf_counter()
        self.refit(data, 1, control)
        scores = self.validate(self.inputs.loader(data.valid_bundle), data)
        return History([{"seconds": time.perf_counter() - started} | scores])


class Constant(Simple):
    """Every node gets the training labels' shares, or their mean."""

    def __init__(self, settings: object, inputs: Inputs, seed: int) -> None:
        super().__init__(settings, inputs, seed)
        self._outputs = torch.zeros(self.task.num_outputs)

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        labels = data.train_bundle.array("labels")
        rows = fixed_sample(data.train_rows, HELD_OUTPUTS // labels[0].size)
        self._outputs = self.task.constant_outputs(torch.from_numpy(labels[rows]))

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._outputs.to(tensors[0].device).repeat(len(tensors[0]), 1)
        return outputs, outputs[:, :0]

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        return direction.new_zeros(len(direction), self.inputs.shape.values)

    def weights(self) -> Weights:
        return {"outputs": self._outputs}

    def load_weights(self, weights: Weights) -> None:
        self._outputs = weights["outputs"]


class Propagation(Simple):
    """A node gets the shares, or the mean, of the training labels that reach it."""

    inputs: Narrowed

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        """The label hops hold all that it knows."""

    def weights(self) -> Weights:
        return {}

    def load_weights(self, weights: Weights) -> None:
        """It has none."""

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.task.outputs_of_shares(self.inputs.whole.label_shares(tensors[1][:, -1]))
        return outputs, outputs[:, :0]

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        found = direction.new_zeros(len(direction), self.inputs.shape.values)
        moved = self.infer(*tensors)[0] - self.infer(*typical)[0].mean(dim=0)
        found[:, -self.inputs.shape.label_width] = (moved * direction).sum(dim=1)
        return found
