"""A run's seeds as one model."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.batches import Tensors
from trainer.training.learner import Predictor


class Averaged(Predictor):
    """The mean of their probabilities, or of their numbers. The first gives the embeddings.

    Scaling draws no random numbers, so one batch serves them all.
    """

    def __init__(self, seeds: Sequence[Predictor]) -> None:
        super().__init__(seeds[0].settings, seeds[0].inputs)
        self._seeds, self.scoring_batch_size = seeds, seeds[0].scoring_batch_size

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs, embeddings = zip(*(seed.predict(*tensors) for seed in self._seeds), strict=True)
        return self.task.average(torch.stack(outputs)), embeddings[0]

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        found = [seed.explain(tensors, direction, typical) for seed in self._seeds]
        return torch.stack(found).mean(dim=0)

    @property
    def can_explain(self) -> bool:
        return self._seeds[0].can_explain

    def give_embeddings(self) -> None:
        self._seeds[0].give_embeddings()

    def notes_on(self, bundle: Bundle) -> list[str]:
        return self._seeds[0].notes_on(bundle)

    def to(self, device: torch.device) -> Self:
        for seed in self._seeds:
            seed.to(device)
        return self
