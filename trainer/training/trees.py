"""Gradient-boosted trees, on a row's inputs side by side.

LightGBM is imported only to grow them. That takes a second and, on a Mac, OpenMP's library.
"""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Manifest
from hopmill.errors import InputError
from trainer.data.batches import Tensors, flattened
from trainer.data.hop_inputs import HopSettings
from trainer.data.inputs import Inputs
from trainer.settings import Range, SearchSpace
from trainer.training.forest import Forest
from trainer.training.learner import History, Learner
from trainer.training.state import Control, Weights
from trainer.training.training_set import TrainingSet


class TreeSettings(HopSettings):
    rounds: int | None = Field(
        None,
        ge=1,
        description="The maximum number of boosting rounds. If unset, larger data gets fewer.",
    )
    shrinkage: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The learning rate of the boosted trees. If unset, it is higher when there "
        "are fewer rounds.",
    )
    leaves: int = Field(31, ge=2, le=4096, description="The maximum number of leaves in a tree.")
    leaf_size: int | None = Field(
        None,
        ge=1,
        description="The minimum number of training nodes in a tree's leaf. Default: 1% of the "
        "training nodes, kept between 3 and 20.",
    )
    column_share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The fraction of the inputs that each tree may use. If unset, it is lower "
        "when there are more inputs.",
    )

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        leaf_size = min(max(num_train // 100, 3), 20)
        return super().adaptive_defaults(num_train) | {"leaf_size": leaf_size}

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {
            "shrinkage": Range(0.02, 0.3, is_log=True),
            "leaves": Range(4, 128, is_log=True),
            "leaf_size": Range(2, 100, is_log=True),
            "column_share": Range(0.03, 0.8, is_log=True),
        }


class Trees(Learner):
    settings: TreeSettings

    def __init__(self, settings: TreeSettings, inputs: Inputs, seed: int, work: float) -> None:
        """Unless the settings give the rounds, it takes as many as `work` pays for."""
        super().__init__(settings, inputs, seed)
        self.work, self.start = work, torch.zeros(self.task.num_outputs)
        self.shrinkage, self._texts = 0.0, list[str]()

    def plant(self, texts: list[str]) -> None:
        """Take these boosters, in LightGBM's own format, which holds only numbers."""
        self._texts = texts
        vars(self).pop("forest", None)

    @cached_property
    def forest(self) -> Forest:
        return Forest(self._texts, self.task.free_outputs)

    def fit(self, data: TrainingSet, control: Control) -> History:
        from trainer.training.boosting import Boosting

        return Boosting(self, data, control).run()

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        from trainer.training.boosting import Boosting

        Boosting(self, data, control, epochs).run()

    def outputs_of(self, scores: Tensor) -> Tensor:
        return self.start + functional.pad(scores, (len(self.start) - scores.shape[1], 0))

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.outputs_of(self.forest.scores(as_matrix(tensors))).to(tensors[0].device)
        return outputs, outputs[:, :0]

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        free = direction[:, -self.task.free_outputs :].cpu().numpy()
        return self.forest.contributions(as_matrix(tensors), free).to(direction.device)

    def give_embeddings(self) -> None:
        raise InputError("Trees have no embeddings. Leave out --embeddings, or use --model auto.")

    def weights(self) -> Weights:
        packed = bytearray(zlib.compress("\0".join(self._texts).encode(), level=1))
        return {
            "start": self.start,
            "shrinkage": torch.tensor(self.shrinkage, dtype=torch.float64),
            "trees": torch.frombuffer(packed, dtype=torch.uint8),
        }

    def load_weights(self, weights: Weights) -> None:
        self.start, self.shrinkage = weights["start"], weights["shrinkage"].item()
        joined = zlib.decompress(weights["trees"].numpy().tobytes()).decode()
        self.plant([text for text in joined.split("\0") if text])

    def num_parameters(self) -> int:
        """Its leaves."""
        lines = (line for text in self._texts for line in text.splitlines())
        return sum(int(line.partition("=")[2]) for line in lines if line.startswith("num_leaves="))


def as_matrix(tensors: Tensors) -> NDArray[np.float32]:
    return flattened(tensors).cpu().numpy()
