"""Each task's loss and scores."""

from collections.abc import Iterable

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


def score(task: Task, outputs: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """The task's metrics and loss over batches of (logits, labels). Keeps at most a float a row."""
    rows = correct = predicted_plus_true = 0
    loss = 0.0
    margins, positives = [], []
    for logits, labels in outputs:
        rows += len(labels)
        loss += mean_loss(task, logits, labels).item() * len(labels)
        if task == "multilabel":
            correct += int(((logits > 0) & (labels == 1)).sum())
            predicted_plus_true += int((logits > 0).sum() + labels.sum())
        else:
            correct += int((logits.argmax(dim=1) == labels).sum())
        if task == "binary":
            # Probabilities saturate at 1, and would tie rows that the margin still tells apart.
            margins.append(logits[:, 1] - logits[:, 0])
            positives.append(labels == 1)

    if task == "multilabel":
        return {"micro_f1": 2 * correct / max(predicted_plus_true, 1), "loss": loss / rows}
    scores = {"accuracy": correct / rows, "loss": loss / rows}
    if task == "binary":
        return _ranking_scores(torch.cat(margins).numpy(), torch.cat(positives).numpy()) | scores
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
