"""Each task's scores, and the threshold at which a class is predicted."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hopmill.bundle import Manifest, TaskKind
from trainer.config import Metric
from trainer.losses import mean_loss

# The first is the task's default.
METRICS: dict[TaskKind, tuple[Metric, ...]] = {
    "multiclass": ("accuracy", "macro_f1"),
    "binary": ("roc_auc", "average_precision", "f1", "accuracy"),
    "multilabel": ("micro_f1", "macro_f1"),
}
# A threshold is a margin, which is a probability's logit. These are those that validation tries.
MARGINS = np.arange(-512, 513) / 32


class ClassCounts(NamedTuple):
    """Classes are the last axis."""

    true: NDArray[Any]
    predicted: NDArray[Any]
    correct: NDArray[Any]

    @property
    def f1(self) -> NDArray[np.float64]:
        return np.asarray(2 * self.correct / np.maximum(self.true + self.predicted, 1))

    @property
    def macro_f1(self) -> NDArray[np.float64]:
        """Over the classes that occur or are predicted."""
        seen = (self.true + self.predicted > 0).sum(axis=-1)
        return np.asarray(self.f1.sum(axis=-1) / np.maximum(seen, 1))

    @property
    def micro_f1(self) -> NDArray[np.float64]:
        return ClassCounts(*(counts.sum(axis=-1) for counts in self)).f1


def margins_of(task: TaskKind, logits: Tensor) -> Tensor:
    """(batch, decisions). Probabilities saturate at 1, and would tie rows that these tell apart."""
    return logits[:, 1:] - logits[:, :1] if task == "binary" else logits


def margin_of(probability: float) -> float:
    return math.log(probability / (1 - probability))


def probability_of(margin: float) -> float:
    return 1 / (1 + math.exp(-margin))


class Scorer:
    """Adds up batches where they are, without waiting for the device. Keeps two numbers a row."""

    def __init__(self, manifest: Manifest, metric: Metric, threshold: float | None) -> None:
        """With no threshold, it finds the one that scores best."""
        self._task, self._classes, self._metric = manifest.task, len(manifest.classes), metric
        self._tried = MARGINS if threshold is None else np.array([threshold])
        self._rows, self._loss = 0, torch.zeros((), dtype=torch.float64)
        self._outputs: list[Tensor] = []  # Each row's margin or predicted class.
        self._labels: list[Tensor] = []
        # By how many thresholds a margin exceeds, whether the class is the row's, and the class.
        self._histogram: Tensor | None = None

    def add(self, logits: Tensor, labels: Tensor) -> None:
        if not len(labels):
            return
        self._rows += len(labels)
        self._loss = self._loss + mean_loss(logits, labels).double() * len(labels)
        margins = margins_of(self._task, logits)
        if self._task != "multilabel":
            self._outputs.append(margins[:, 0] if self._task == "binary" else logits.argmax(dim=1))
            self._labels.append(labels.clone())  # A view would hold on to the batch's buffer.
        if self._task != "multiclass":
            self._count(margins, labels.reshape(margins.shape))

    @property
    def threshold(self) -> float:
        """Of those that score best, the nearest to even odds. Ranking metrics go by F1."""
        if self._histogram is None or len(self._tried) == 1:
            return float(self._tried[np.abs(self._tried).argmin()])
        by_metric = self._decision_scores(self._counts_by_threshold())
        scores = by_metric[self._metric if self._metric in by_metric else "f1"]
        best = self._tried[scores == scores.max()]
        return float(best[np.abs(best).argmin()])

    def scores(self) -> dict[str, float]:
        """Only those that the rows define: none without rows, no ranking with only one class."""
        if not self._rows:
            return {}
        counts = self.class_counts()
        scores = {name: float(value) for name, value in self._decision_scores(counts).items()}
        if self._task == "binary" and counts.true.all():
            margins, labels = self._joined()
            scores = _ranking_scores(margins, labels == 1) | scores
        return scores | {"loss": self._loss.item() / self._rows}

    def class_counts(self) -> ClassCounts:
        if self._task == "multiclass":
            predicted, true = self._joined()
            chosen = true, predicted, true[true == predicted]
            return ClassCounts(*(np.bincount(each, minlength=self._classes) for each in chosen))
        place = self._tried.searchsorted(self.threshold)
        return ClassCounts(*(counts[place] for counts in self._counts_by_threshold()))

    def confusion(self) -> list[tuple[int, int, int]]:
        """Each true and predicted class that some rows have, and how many. Not for multilabel."""
        outputs, true = self._joined()
        predicted = outputs > np.float32(self.threshold) if self._task == "binary" else outputs
        pairs = true.astype(np.int64) * self._classes + predicted
        found = zip(*(each.tolist() for each in np.unique(pairs, return_counts=True)), strict=True)
        return [(*divmod(pair, self._classes), count) for pair, count in found]

    def _count(self, margins: Tensor, is_true: Tensor) -> None:
        decisions = margins.shape[1]
        if self._histogram is None:
            shape = len(self._tried) + 1, 2, decisions
            self._histogram = torch.zeros(shape, dtype=torch.int64, device=margins.device)
            self._boundaries = torch.tensor(self._tried).to(margins)
        exceeded = torch.bucketize(margins, self._boundaries)
        columns = torch.arange(decisions, device=margins.device)
        cells = ((2 * exceeded + is_true) * decisions + columns).ravel()
        self._histogram.view(-1).index_add_(0, cells, torch.ones_like(cells))

    def _counts_by_threshold(self) -> ClassCounts:
        assert self._histogram is not None
        at_least = self._histogram.cpu().numpy()[::-1].cumsum(axis=0)[::-1]
        predicted, correct = at_least[1:].sum(axis=1), at_least[1:, 1]
        true = np.broadcast_to(at_least[0, 1], correct.shape)
        counts = ClassCounts(true, predicted, correct)
        if self._task == "multilabel":
            return counts
        negative = (self._rows - each for each in (true, predicted, true + predicted - correct))
        return ClassCounts(*(np.hstack(pair) for pair in zip(negative, counts, strict=True)))

    def _decision_scores(self, counts: ClassCounts) -> dict[str, NDArray[np.float64]]:
        if self._task == "multilabel":
            return {"micro_f1": counts.micro_f1, "macro_f1": counts.macro_f1}
        accuracy = {"accuracy": counts.correct.sum(axis=-1) / self._rows}
        if self._task == "multiclass":
            return accuracy | {"macro_f1": counts.macro_f1}
        true, predicted, correct = (each[..., 1] for each in counts)
        return accuracy | {
            "f1": counts.f1[..., 1],
            "precision": correct / np.maximum(predicted, 1),
            "recall": correct / np.maximum(true, 1),
        }

    def _joined(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return torch.cat(self._outputs).cpu().numpy(), torch.cat(self._labels).cpu().numpy()


def _ranking_scores(margins: NDArray[np.float32], positive: NDArray[np.bool_]) -> dict[str, float]:
    """Areas under the ROC and precision-recall curves. Tied rows make one point of each."""
    _, threshold = np.unique(-margins, return_inverse=True)
    positives = np.bincount(threshold, weights=positive)
    negatives = np.bincount(threshold, weights=~positive)
    found = positives.cumsum()
    precision = found / (found + negatives.cumsum())
    return {
        "roc_auc": float(negatives @ (found - positives / 2) / (found[-1] * negatives.sum())),
        "average_precision": float(positives @ precision / found[-1]),
    }
