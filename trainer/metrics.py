"""Each task's loss and scores."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainer.bundle import Task

METRICS: dict[Task, str] = {"multiclass": "accuracy", "binary": "roc_auc", "multilabel": "micro_f1"}


def mean_loss(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    if task == "multilabel":
        return functional.binary_cross_entropy_with_logits(logits, labels.float())
    return functional.cross_entropy(logits, labels.long())


class Scorer:
    """The task's metrics and loss, added up over batches. Keeps at most a float a row."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._rows = self._correct = self._predicted_plus_true = 0
        self._loss = 0.0
        self._margins: list[Tensor] = []
        self._positives: list[Tensor] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        if not len(labels):
            return
        self._rows += len(labels)
        self._loss += mean_loss(self._task, logits, labels).item() * len(labels)
        if self._task == "multilabel":
            self._correct += int(((logits > 0) & (labels == 1)).sum())
            self._predicted_plus_true += int((logits > 0).sum() + labels.sum())
        else:
            self._correct += int((logits.argmax(dim=1) == labels).sum())
        if self._task == "binary":
            # Probabilities saturate at 1, and would tie rows that the margin still tells apart.
            self._margins.append(logits[:, 1] - logits[:, 0])
            self._positives.append(labels == 1)

    def scores(self) -> dict[str, float]:
        """Only those that the rows define: none without rows, no ranking with only one class."""
        if not self._rows:
            return {}
        scores = {"loss": self._loss / self._rows}
        if self._task == "multilabel":
            return {"micro_f1": 2 * self._correct / max(self._predicted_plus_true, 1)} | scores
        scores = {"accuracy": self._correct / self._rows} | scores
        if (
            self._task == "binary"
            and 0 < (positive := torch.cat(self._positives)).sum() < self._rows
        ):
            return _ranking_scores(torch.cat(self._margins).numpy(), positive.numpy()) | scores
        return scores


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
