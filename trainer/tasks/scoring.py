"""Adds up a split's outputs, batch by batch, into scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


class ClassCounts(NamedTuple):
    """How many rows have each class, are given it, and both. Classes are the last axis."""

    true: NDArray[Any]
    predicted: NDArray[Any]
    correct: NDArray[Any]

    @property
    def f1(self) -> NDArray[np.float64]:
        return np.asarray(2 * self.correct / np.maximum(self.true + self.predicted, 1))

    @property
    def macro_f1(self) -> NDArray[np.float64]:
        """The mean over the classes that occur or are predicted."""
        seen = (self.true + self.predicted > 0).sum(axis=-1)
        return np.asarray(self.f1.sum(axis=-1) / np.maximum(seen, 1))

    @property
    def micro_f1(self) -> NDArray[np.float64]:
        return ClassCounts(*(counts.sum(axis=-1) for counts in self)).f1


class Scores(NamedTuple):
    by_metric: dict[str, float]
    threshold: float = 0.0  # The one that they were taken at.
    class_counts: ClassCounts | None = None
    confusion: Sequence[tuple[int, int, int]] = ()  # True class, predicted class, rows.


class Scorer(ABC):
    """Works where the batches are, so that adding one never waits for the device."""

    def __init__(self, loss: Loss) -> None:
        self._loss, self._rows, self._total_loss = loss, 0, torch.zeros((), dtype=torch.float64)

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        if len(labels):
            self._rows += len(labels)
            self._total_loss = self._total_loss + self._loss(outputs, labels).double() * len(labels)
            self._add(outputs, labels)

    def scores(self) -> Scores:
        """The task's metrics, and the mean `loss`."""
        scores, loss = self._scores(), self._total_loss.item() / self._rows
        return scores._replace(by_metric=scores.by_metric | {"loss": loss})

    @abstractmethod
    def _add(self, outputs: Tensor, labels: Tensor) -> None: ...

    @abstractmethod
    def _scores(self) -> Scores: ...


class RowScorer(Scorer):
    """Keeps each row's label and one number, `condense(outputs)`, and scores them at the end."""

    def __init__(
        self,
        loss: Loss,
        condense: Callable[[Tensor], Tensor],
        score: Callable[[NDArray[Any], NDArray[Any]], Scores],
    ) -> None:
        super().__init__(loss)
        self._condense, self._score = condense, score
        self._batches: list[tuple[Tensor, Tensor]] = []

    def _add(self, outputs: Tensor, labels: Tensor) -> None:
        # A view of the labels would hold on to the batch's whole buffer.
        self._batches.append((self._condense(outputs), labels.clone()))

    def _scores(self) -> Scores:
        numbers, labels = (torch.cat(x).cpu().numpy() for x in zip(*self._batches, strict=True))
        return self._score(numbers, labels)
