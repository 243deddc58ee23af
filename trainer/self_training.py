"""Learning from unlabelled nodes: the averaged model's sure predictions serve as their labels.

It predicts without dropout, and the model in training must then agree with it despite dropout.
This is FixMatch (Sohn et al. 2020), with a moving average as the teacher.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from trainer.batches import Batch, Rows, fixed_sample
from trainer.models.base import Model

SURE = 0.8  # With no such bar, soft targets drew every node into a few classes.
ROWS_PER_LABEL = 3  # In each step.
POOL_PER_LABEL = 30  # So that memory follows the training set, and not the graph.


def unlabelled_rows(bundle: Bundle, num_train: int) -> Rows:
    """Never validation or test rows, whose scores must say how unseen nodes fare."""
    is_inductive = bundle.manifest.settings["inductive"]
    splits = [Split.TRAIN] if is_inductive else [Split.TRAIN, Split.NONE]
    is_free = np.isin(bundle.array("split"), splits)
    is_free[bundle.labelled_rows(Split.TRAIN)] = False
    if not len(rows := np.flatnonzero(is_free)):
        advice = "Put some unlabelled nodes in the training split."
        if is_inductive:
            advice += " In inductive mode, no others may be used."
        elif bundle.manifest.settings["neighbor2seq.rows"] != "all":
            advice += " For those in no split, run the pipeline with --set neighbor2seq.rows=all."
        raise InputError(f"{bundle.path} has no node for self_training. {advice}")
    return fixed_sample(rows, POOL_PER_LABEL * num_train)


class SelfTraining:
    def __init__(
        self, model: Model, teacher: Model, bundle: Bundle, rows: Rows, weight: float
    ) -> None:
        self._model, self._teacher, self._rows, self._weight = model, teacher, rows, weight
        self._source = model.batches(bundle, rows)
        self._is_multilabel = bundle.manifest.task == "multilabel"

    def batches(self, num_train: int, batch_size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """One for each step of an epoch."""
        rows = np.resize(rng.permutation(self._rows), ROWS_PER_LABEL * num_train)
        return self._source(rows, ROWS_PER_LABEL * batch_size, rng)

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            guessed = self._teacher.eval()(*batch.inputs).float()
        logits = self._model(*batch.inputs).float()
        return self._weight * agreement_loss(logits, guessed, self._is_multilabel)


def agreement_loss(logits: Tensor, guessed: Tensor, is_multilabel: bool) -> Tensor:
    """Unsure guesses count as zeros in the mean, so it grows only as the teacher learns."""
    if is_multilabel:
        sureness, labels = guessed.abs().sigmoid(), (guessed > 0).float()
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    else:
        sureness, labels = guessed.softmax(dim=1).max(dim=1)
        losses = functional.cross_entropy(logits, labels, reduction="none")
    return (losses * (sureness > SURE)).mean()
