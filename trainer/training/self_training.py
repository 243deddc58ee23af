"""Learning from unlabelled nodes: the averaged network's confident predictions serve as labels.

It predicts without dropout, and the network in training must then agree with it despite dropout.
This is FixMatch (Sohn et al. 2020), with a moving average as the teacher. A node that the teacher
is unsure of counts as zero in the mean loss, which therefore grows only as the teacher learns.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Split
from hopmill.errors import InputError
from trainer.data.batches import Batch
from trainer.data.rows import Rows, fixed_sample
from trainer.models.base import Network
from trainer.training.learner import Learner, TrainingSet

ROWS_PER_LABEL = 3  # In each step.
POOL_PER_LABEL = 30  # So that memory follows the training set, and not the graph.


def unlabelled_rows(data: TrainingSet) -> Rows:
    """Never validation or test rows, whose scores must say how unseen nodes fare."""
    bundle = data.train_bundle
    is_inductive = bundle.manifest.settings["inductive"]
    splits = [Split.TRAIN] if is_inductive else [Split.TRAIN, Split.NONE]
    is_free = np.isin(bundle.array("split"), splits)
    is_free[data.train_rows] = False
    if not len(rows := np.flatnonzero(is_free)):
        advice = "Put some unlabelled nodes in the training split."
        if is_inductive:
            advice += " In inductive mode, no others may be used."
        elif bundle.manifest.settings["neighbor2seq.rows"] != "all":
            advice += " For those in no split, run the pipeline with --set neighbor2seq.rows=all."
        raise InputError(f"{bundle.path} has no node for self_training. {advice}")
    return fixed_sample(rows, POOL_PER_LABEL * len(data.train_rows))


class SelfTraining:
    def __init__(
        self, learner: Learner, student: Network, teacher: Network, data: TrainingSet
    ) -> None:
        self._task, self._student, self._teacher = learner.task, student, teacher
        self._weight: float = learner.settings.unlabelled_weight
        self._rows, self._num_train = unlabelled_rows(data), len(data.train_rows)
        self._loader = learner.inputs.loader(data.train_bundle, self._rows)

    def batches(self, batch_size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """One for each step of an epoch."""
        rows = np.resize(rng.permutation(self._rows), ROWS_PER_LABEL * self._num_train)
        return self._loader(rows, ROWS_PER_LABEL * batch_size, rng)

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            taught = self._teacher.eval()(*batch.tensors).float()
        outputs = self._student(*batch.tensors).float()
        return self._weight * self._task.pseudo_label_loss(outputs, taught)
