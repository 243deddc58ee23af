"""Adds up a split's outputs, batch by batch, into scores, and chooses the best threshold.

A threshold is kept as a margin: the logit of a probability. Probabilities saturate at 1, and would
tie rows that margins tell apart.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

Loss = Callable[[Tensor, Tensor], Tensor]
Keep = Callable[[Tensor, Tensor], None]

CANDIDATES = np.arange(-512, 513) / 32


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


class PredictionGroup(NamedTuple):
    """Rows whose predicted numbers are close: their count, and their means."""

    nodes: int
    prediction: float
    label: float
    error: float  # Absolute.


class Scores(NamedTuple):
    by_metric: dict[str, float]
    threshold: float = 0.0  # The one that they were taken at.
    class_counts: ClassCounts | None = None
    confusion: Sequence[tuple[int, int, int]] = ()  # True class, predicted class, rows.
    by_prediction: Sequence[PredictionGroup] = ()  # From the lowest up.


class Scorer:
    """Works where the batches are, so that adding one never waits for the device."""

    def __init__(self, loss: Loss, keep: Keep, finish: Callable[[], Scores]) -> None:
        """`finish` gives the task's metrics, from what `keep` has kept of each batch."""
        self._loss, self._keep, self._finish = loss, keep, finish
        self._rows, self._total_loss = 0, torch.zeros((), dtype=torch.float64)

    @classmethod
    def of_rows(
        cls, loss: Loss, condense: Callable[..., Tensor], score: Callable[..., Scores]
    ) -> Self:
        """Keeps one number a row, `condense(outputs)`, and ends with `score(numbers, labels)`."""
        kept = []

        def keep(outputs: Tensor, labels: Tensor) -> None:
            # A view of the labels would hold on to the batch's whole buffer.
            kept.append((condense(outputs), labels.clone()))

        def finish() -> Scores:
            return score(*(torch.cat(side).cpu().numpy() for side in zip(*kept, strict=True)))

        return cls(loss, keep, finish)

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        if len(labels):
            self._rows += len(labels)
            self._total_loss = self._total_loss + self._loss(outputs, labels).double() * len(labels)
            self._keep(outputs, labels)

    def scores(self) -> Scores:
        """The task's metrics, and the mean `loss`."""
        scores, loss = self._finish(), self._total_loss.item() / self._rows
        return scores._replace(by_metric=scores.by_metric | {"loss": loss})


def margin_of(probability: float) -> float:
    return math.log(probability / (1 - probability))


def probability_of(margin: float) -> float:
    return 1 / (1 + math.exp(-margin))


def mean_margin(margins: Tensor) -> Tensor:
    """That of the mean of their probabilities, along the first axis."""
    if len(margins) == 1:
        return margins[0]
    return logsigmoid(margins).logsumexp(dim=0) - logsigmoid(-margins).logsumexp(dim=0)


class ThresholdCounts:
    """Each class's counts at every candidate threshold, in memory that does not grow with rows."""

    def __init__(self, threshold: float | None) -> None:
        """A given threshold is the only candidate."""
        self.candidates = CANDIDATES if threshold is None else np.array([threshold])
        # Its axes: how many candidates a margin exceeds; whether the row has the class; the class.
        self._histogram: Tensor | None = None

    def add(self, margins: Tensor, is_true: Tensor) -> None:
        """Both are (batch, classes)."""
        classes = margins.shape[1]
        if self._histogram is None:
            shape = len(self.candidates) + 1, 2, classes
            self._histogram = torch.zeros(shape, dtype=torch.int64, device=margins.device)
            self._boundaries = torch.tensor(self.candidates).to(margins)
        exceeded = torch.bucketize(margins, self._boundaries)
        columns = torch.arange(classes, device=margins.device)
        cells = ((2 * exceeded + is_true) * classes + columns).ravel()
        self._histogram.view(-1).index_add_(0, cells, torch.ones_like(cells))

    def counts(self) -> ClassCounts:
        """Each is (candidates, classes)."""
        assert self._histogram is not None, "rows must be added first"
        at_least = self._histogram.cpu().numpy()[::-1].cumsum(axis=0)[::-1]
        predicted, correct = at_least[1:].sum(axis=1), at_least[1:, 1]
        return ClassCounts(np.broadcast_to(at_least[0, 1], correct.shape), predicted, correct)

    def best(self, counts: ClassCounts, by_metric: dict[str, NDArray[Any]], metric: str) -> Scores:
        """At the candidate that scores best by `metric`. A tie goes to the nearest to even odds."""
        is_best = by_metric[metric] == by_metric[metric].max()
        best = np.where(is_best, np.abs(self.candidates), np.inf).argmin()
        scores = {name: float(values[best]) for name, values in by_metric.items()}
        at_best = ClassCounts(*(x[best] for x in counts))
        return Scores(scores, float(self.candidates[best]), at_best)
