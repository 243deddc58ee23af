"""Chooses the threshold above which a class is predicted.

A threshold is kept as a margin: the logit of a probability. Probabilities saturate at 1, and would
tie rows that margins tell apart.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.tasks.scoring import ClassCounts

CANDIDATES = np.arange(-512, 513) / 32


def margin_of(probability: float) -> float:
    return math.log(probability / (1 - probability))


def probability_of(margin: float) -> float:
    return 1 / (1 + math.exp(-margin))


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

    def best(self, scores: NDArray[Any]) -> int:
        """The place of the candidate that scores best. A tie goes to the nearest to even odds."""
        return int(np.where(scores == scores.max(), np.abs(self.candidates), np.inf).argmin())
