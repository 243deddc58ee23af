"""Labels that are classes: one a node, out of two or more, or any number a node."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from hopmill.bundle import NO_LABEL, Bundle, Manifest
from hopmill.errors import InputError
from hopmill.wording import show, some
from trainer.data.matching import class_columns, missing_from, places_of
from trainer.data.rows import Rows, even_batches
from trainer.tasks.base import Task
from trainer.tasks.scoring import (
    ClassCounts,
    Scorer,
    Scores,
    ThresholdCounts,
    mean_margin,
    probability_of,
)

WEIGHT_POWERS = {"sqrt": 0.5, "balanced": 1.0}
# The least probability of a pseudo-label. With no such bar, every node drifted into a few classes.
CONFIDENT = 0.8
COUNTED_ROWS = 1 << 14  # At a time.
SMOOTHING = 0.05  # Spread over the classes' shares around a node, so that none is impossible.
LEAST_CURVATURE = 1e-12


class Classification(Task):
    """What the tasks with classes share. Another bundle's classes are matched by name."""

    has_classes = True

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._names = pa.array(self.classes)

    def class_weights(self, kind: str, labels: NDArray[Any], train_rows: Rows) -> Tensor | None:
        """`balanced` gives every class the same total weight, and `sqrt` goes half way there."""
        if kind == "none":
            return None
        weights = self._balanced_weights(labels, train_rows) ** WEIGHT_POWERS[kind]
        return torch.tensor(weights, dtype=torch.float32)

    def relabelled(self, bundle: Bundle, drop_unknown: bool = False) -> Bundle:
        offered = bundle.manifest
        if (offered.classes, offered.task) == (self.classes, self.name):
            return bundle
        if not drop_unknown and (unknown := missing_from(self.classes, offered.classes)):
            raise InputError(
                f"{bundle.path} has classes that the model has not: {some([*map(show, unknown)])}."
            )
        return bundle.with_labels(self._renumbered(bundle), task=self.name, classes=self.classes)

    def label_column(self, labels: NDArray[Any], manifest: Manifest) -> pa.Array:
        # A later export may have other classes, several a node, or no labels at all.
        names = pa.array(manifest.classes or self.classes)
        if self._names.type == pa.string():
            names = names.cast(pa.string())
        if labels.ndim == 2:
            return _class_lists(names, labels == 1, is_null=labels[:, 0] == NO_LABEL)
        return names.take(pa.array(labels, mask=labels == NO_LABEL))

    @abstractmethod
    def _balanced_weights(self, labels: NDArray[Any], train_rows: Rows) -> NDArray[Any]: ...

    @abstractmethod
    def _renumbered(self, bundle: Bundle) -> NDArray[Any]:
        """Its labels, as this task stores and numbers them. An unknown class is no label."""


class Multiclass(Classification):
    """A label is a class's number, and the outputs are logits. The likeliest is predicted."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")

    def targets(self, labels: Tensor) -> Tensor:
        return labels.long()

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        return cross_entropy(outputs.float(), self.targets(labels), weight=weights)

    def derivatives(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chances, classes = self.probabilities(outputs), self.targets(labels)
        # A row's classes all move at once, and each undoes a part of the others' steps.
        curvature = chances * (1 - chances) * (1 + (self.free_outputs > 1) / (self.num_outputs - 1))
        slope = chances.index_put_((torch.arange(len(classes)), classes), -torch.ones(()), True)
        factors = 1.0 if weights is None else weights[classes, None]
        return slope.mul_(factors), curvature.clamp_(min=LEAST_CURVATURE).mul_(factors)

    def constant_outputs(self, labels: Tensor) -> Tensor:
        logs = (self.targets(labels).bincount(minlength=self.num_outputs) + 0.5).log()
        return logs - logs[0]

    def outputs_of_shares(self, shares: Tensor) -> Tensor:
        return (shares + SMOOTHING / self.num_outputs).log()

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=2).logsumexp(dim=0)

    def explained(self, outputs: Tensor) -> Tensor:
        """The log-odds of the likeliest class."""
        is_best = _is_likeliest(outputs)
        return is_best - outputs.masked_fill(is_best > 0, -torch.inf).softmax(dim=1)

    def base_rate(self, labels: Tensor) -> float:
        """The share of the largest class."""
        return labels.bincount().max().item() / len(labels)

    def claims(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds that the likeliest class is the right one."""
        best, classes = outputs.max(dim=1)
        others = outputs.masked_fill(_is_likeliest(outputs) > 0, -torch.inf).logsumexp(dim=1)
        return best - others, classes == labels

    def pseudo_label_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        confidence, labels = self.probabilities(teacher_outputs).max(dim=1)
        losses = cross_entropy(outputs, labels, reduction="none")
        return (losses * (confidence > CONFIDENT)).mean()

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def can_train(self, labels: NDArray[Any], rows: Rows) -> bool:
        return bool(np.ptp(labels[rows]))

    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        return Scorer.of_rows(self.loss, partial(torch.argmax, dim=1), self._score_classes)

    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        return {
            "prediction": self._names.take(outputs.argmax(dim=1).numpy()),
            "probability": self.probabilities(outputs).amax(dim=1).numpy(),
        }

    def _score_classes(self, predicted: NDArray[Any], true: NDArray[Any]) -> Scores:
        size, correct = self.num_outputs, true[true == predicted]
        counts = ClassCounts(*(np.bincount(x, minlength=size) for x in (true, predicted, correct)))
        cells, rows = np.unique(true.astype(np.int64) * size + predicted, return_counts=True)
        confusion = zip(*(x.tolist() for x in (*np.divmod(cells, size), rows)), strict=True)
        by_metric = {"accuracy": len(correct) / len(true), "macro_f1": float(counts.macro_f1)}
        return Scores(by_metric, class_counts=counts, confusion=list(confusion))

    def _balanced_weights(self, labels: NDArray[Any], train_rows: Rows) -> NDArray[Any]:
        counts = np.bincount(labels[train_rows], minlength=self.num_outputs)
        return np.asarray(len(train_rows) / len(counts) / np.maximum(counts, 1) * (counts > 0))

    def _renumbered(self, bundle: Bundle) -> NDArray[Any]:
        if (labels := bundle.array("labels")).ndim == 2:
            raise InputError(
                f"{bundle.path} has several labels a node, and the model predicts one."
            )
        # NO_LABEL is -1, so an unlabelled row takes the last entry.
        numbers = np.array([*places_of(bundle.manifest.classes, self.classes), NO_LABEL], np.int32)
        return np.asarray(numbers[labels])


class Binary(Multiclass):
    """Class 1 is the positive one. It is predicted when its margin is above the threshold."""

    metrics = ("roc_auc", "average_precision", "f1", "accuracy")
    has_threshold = True

    @property
    def free_outputs(self) -> int:
        return 1

    def explained(self, outputs: Tensor) -> Tensor:
        """The margin, whichever class is predicted."""
        return (2 * torch.arange(2, device=outputs.device) - 1).to(outputs).expand_as(outputs)

    def base_rate(self, labels: Tensor) -> float:
        return labels.double().mean().item()

    def claims(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return _margins(outputs), labels == 1

    def can_score(self, labels: NDArray[Any], rows: Rows) -> bool:
        return bool(0 < labels[rows].sum() < len(rows))

    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        return Scorer.of_rows(self.loss, _margins, partial(self._score_margins, metric, threshold))

    def summary(self) -> dict[str, Any]:
        return {"positive_class": self.classes[1]}

    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        positive = self.probabilities(outputs)[:, 1].numpy()
        return {
            "prediction": self._names.take((_margins(outputs) > threshold).long().numpy()),
            "probability": positive,
            # The same again, so that the file itself says which class it is of.
            f"probability_{self.classes[1]}": positive,
        }

    def prediction_notes(self, threshold: float) -> list[str]:
        positive, least = show(str(self.classes[1])), probability_of(threshold)
        return [f"`probability` is for {positive}. That class is predicted above {least:.3g}."]

    def _score_margins(
        self, metric: str, threshold: float | None, margins: NDArray[Any], labels: NDArray[Any]
    ) -> Scores:
        tried = ThresholdCounts(threshold)
        tried.add(torch.from_numpy(margins[:, None]), torch.from_numpy(labels[:, None]))
        true, predicted, correct = counts = ClassCounts(*(x[:, 0] for x in tried.counts()))
        by_threshold = {
            "accuracy": (len(labels) - (true + predicted - 2 * correct)) / len(labels),
            "f1": counts.f1,
            "precision": correct / np.maximum(predicted, 1),
            "recall": correct / np.maximum(true, 1),
        }
        # A ranking is the same at every threshold, so its threshold is the best for F1.
        best = tried.best(counts, by_threshold, metric if metric in by_threshold else "f1")
        ranking = _ranking_scores(margins, labels == 1) if np.ptp(labels) else {}
        is_positive = margins > np.float32(best.threshold)
        by_class = self._score_classes(is_positive.astype(np.int8), labels)
        return by_class._replace(by_metric=ranking | best.by_metric, threshold=best.threshold)


def _is_likeliest(outputs: Tensor) -> Tensor:
    return one_hot(outputs.argmax(dim=1), outputs.shape[1]).to(outputs)


def _margins(outputs: Tensor) -> Tensor:
    return outputs[:, 1] - outputs[:, 0]


def _ranking_scores(margins: NDArray[np.float32], positive: NDArray[np.bool_]) -> dict[str, float]:
    """Areas under the ROC and precision-recall curves. Tied rows make one point of each."""
    _, ranks = np.unique(-margins, return_inverse=True)
    positives = np.bincount(ranks, weights=positive)
    negatives = np.bincount(ranks, weights=~positive)
    found = positives.cumsum()
    precision = found / (found + negatives.cumsum())
    return {
        "roc_auc": float(negatives @ (found - positives / 2) / (found[-1] * negatives.sum())),
        "average_precision": float(positives @ precision / found[-1]),
    }


class Multilabel(Classification):
    """A label is a 0 or 1 for each class, and the outputs are margins, with one threshold."""

    metrics = ("micro_f1", "macro_f1")
    has_threshold = True
    names_explained_class = True

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        targets = self.targets(labels)
        return binary_cross_entropy_with_logits(outputs.float(), targets, pos_weight=weights)

    def nats_per_loss(self, loss: float) -> float:
        return self.num_outputs

    def derivatives(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chances, targets = self.probabilities(outputs), self.targets(labels)
        factors = 1.0 if weights is None else 1 + (weights - 1) * targets
        curvature = (chances * (1 - chances)).clamp_(min=LEAST_CURVATURE)
        return (chances - targets) * factors, curvature * factors

    def constant_outputs(self, labels: Tensor) -> Tensor:
        return ((labels.sum(dim=0) + 0.5) / (len(labels) + 1)).logit()

    def outputs_of_shares(self, shares: Tensor) -> Tensor:
        return ((shares.clamp(max=1) + SMOOTHING / 2) / (1 + SMOOTHING)).logit()

    def average(self, outputs: Tensor) -> Tensor:
        return mean_margin(outputs)

    def explained(self, outputs: Tensor) -> Tensor:
        """The margin of the likeliest class."""
        return _is_likeliest(outputs)

    def base_rate(self, labels: Tensor) -> float:
        return labels.double().mean().item()

    def claims(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One for each row and class."""
        return outputs.ravel(), labels.ravel() == 1

    def pseudo_label_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        confidence, labels = teacher_outputs.abs().sigmoid(), (teacher_outputs > 0).float()
        losses = binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return (losses * (confidence > CONFIDENT)).mean()

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        """It keeps only counts, since a margin for every row and class might not fit in memory."""
        tried = ThresholdCounts(threshold)

        def finish() -> Scores:
            counts = tried.counts()
            by_threshold = {"micro_f1": counts.micro_f1, "macro_f1": counts.macro_f1}
            return tried.best(counts, by_threshold, metric)

        return Scorer(self.loss, tried.add, finish)

    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        predicted = _class_lists(self._names, (outputs > threshold).numpy())
        return {"prediction": predicted} | self.probability_columns(outputs)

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


def _class_lists(
    names: pa.Array, has_class: NDArray[np.bool_], is_null: NDArray[np.bool_] | None = None
) -> pa.Array:
    """A list of class names for each row of (rows, classes)."""
    offsets = np.concatenate([[0], has_class.sum(axis=1).cumsum()])
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(offsets, names.take(has_class.nonzero()[1]), mask=mask)
