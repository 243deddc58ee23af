"""Any number of classes a node. The outputs are a margin for each class."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hopmill.bundle import Bundle, Manifest
from trainer.data.names import class_columns
from trainer.data.rows import Rows, even_batches
from trainer.data.tables import class_lists
from trainer.tasks.classification import CONFIDENT, Classification
from trainer.tasks.scoring import ClassCounts, Loss, Scorer, Scores
from trainer.tasks.thresholds import ThresholdCounts, probability_of

COUNTED_ROWS = 1 << 14  # At a time.


class Multilabel(Classification):
    """A label is a 0 or 1 for each class. All classes share one threshold."""

    metrics = ("micro_f1", "macro_f1")
    has_threshold = True

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        targets = self.targets(labels)
        return binary_cross_entropy_with_logits(outputs.float(), targets, pos_weight=weights)

    def pseudo_label_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        confidence, labels = teacher_outputs.abs().sigmoid(), (teacher_outputs > 0).float()
        losses = binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return (losses * (confidence > CONFIDENT)).mean()

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        return _CountingScorer(self.loss, metric, threshold)

    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        by_class = zip(self.classes, self.probabilities(outputs).T.numpy(), strict=True)
        return {"prediction": class_lists(self._names, (outputs > threshold).numpy())} | {
            f"probability_{name}": probabilities for name, probabilities in by_class
        }

    def label_column(self, labels: NDArray[Any], manifest: Manifest) -> pa.Array:
        classes = manifest.classes or self.classes
        return super().label_column(class_columns(labels, classes, classes), manifest)

    def prediction_notes(self, threshold: float) -> list[str]:
        return [f"Predicting a class above a probability of {probability_of(threshold):.3g}."]

    def _balanced_weights(self, labels: NDArray[Any], train_rows: Rows) -> NDArray[Any]:
        """The weight of each class's ones, against its zeros."""
        counts = sum(labels[rows].sum(axis=0) for rows in even_batches(train_rows, COUNTED_ROWS))
        return np.asarray(np.maximum(len(train_rows) - counts, 1) / np.maximum(counts, 1))

    def _renumbered(self, bundle: Bundle) -> NDArray[Any]:
        return class_columns(bundle.array("labels"), bundle.manifest.classes, self.classes)


class _CountingScorer(Scorer):
    """Keeps only counts, since a margin for every row and class might not fit in memory."""

    def __init__(self, loss: Loss, metric: str, threshold: float | None) -> None:
        super().__init__(loss)
        self._metric, self._tried = metric, ThresholdCounts(threshold)

    def _add(self, outputs: Tensor, labels: Tensor) -> None:
        self._tried.add(outputs, labels)

    def _scores(self) -> Scores:
        counts = self._tried.counts()
        by_threshold = {"micro_f1": counts.micro_f1, "macro_f1": counts.macro_f1}
        best = self._tried.best(by_threshold[self._metric])
        return Scores(
            {name: float(scores[best]) for name, scores in by_threshold.items()},
            float(self._tried.candidates[best]),
            ClassCounts(*(x[best] for x in counts)),
        )
