"""Each task's loss, and the weights that give rare classes more say in it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Bundle
from trainer.batches import Rows, even_batches

POWERS = {"sqrt": 0.5, "balanced": 1.0}
COUNTED_ROWS = 1 << 14


def mean_loss(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Labels are classes, (batch,), or 0/1 columns, whose weights are those of the ones."""
    if labels.ndim == 2:
        return functional.binary_cross_entropy_with_logits(
            logits.float(), labels.float(), pos_weight=weights
        )
    return functional.cross_entropy(logits.float(), labels.long(), weight=weights)


def class_weights(kind: str, bundle: Bundle, train_rows: Rows) -> Tensor | None:
    """`balanced` gives every class the same total weight, and `sqrt` goes half way there."""
    if kind == "none":
        return None
    labels = bundle.array("labels")
    if labels.ndim == 2:
        counts = sum(labels[rows].sum(axis=0) for rows in even_batches(train_rows, COUNTED_ROWS))
        odds = np.maximum(len(train_rows) - counts, 1) / np.maximum(counts, 1)
    else:
        counts = np.bincount(labels[train_rows], minlength=len(bundle.manifest.classes))
        odds = len(train_rows) / len(counts) / np.maximum(counts, 1)
    return torch.tensor(odds ** POWERS[kind], dtype=torch.float32)
