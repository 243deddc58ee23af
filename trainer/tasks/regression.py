"""Labels that are numbers."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import huber_loss, l1_loss

from hopmill.bundle import Bundle, Manifest
from trainer.data.inputs import Inputs
from trainer.data.label_units import LabelUnits
from trainer.data.matching import as_numbers
from trainer.data.rows import Rows
from trainer.data.scaling import MOST_DEVIATIONS
from trainer.tasks.base import Task
from trainer.tasks.scoring import PredictionGroup, Scorer, Scores

PREDICTION_GROUPS = 10
LEAST_LOSS = 1e-6


class Regression(Task):
    """A label is a float64, or NaN for none. The one output is the label in standard units."""

    metrics = ("r2", "mae", "rmse")
    label_noun = "value"

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._units, self._is_absolute = LabelUnits(), False

    def for_model(self, inputs: Inputs) -> Self:
        assert inputs.label_units is not None
        self._units, self._is_absolute = inputs.label_units, inputs.settings.metric == "mae"
        return self

    @property
    def num_outputs(self) -> int:
        return 1

    def targets(self, labels: Tensor) -> Tensor:
        """In the outputs' shape, (batch, 1)."""
        standard = self._units.standardised(labels).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        return standard.float().unsqueeze(1)

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The metric's own: the absolute error for mae, and otherwise the squared error.

        That grows only linearly for a wild label, which would otherwise decide every step it is in.
        """
        outputs, targets = outputs.float(), self.targets(labels)
        if self._is_absolute:
            return l1_loss(outputs, targets)
        return 2 * huber_loss(outputs, targets, delta=self._units.limit)

    def nats_per_loss(self, loss: float) -> float:
        """As if the errors were normal, or Laplace's, with the size that they have."""
        return 1 / max(loss if self._is_absolute else 2 * loss, LEAST_LOSS)

    def derivatives(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        errors = outputs - self.targets(labels)
        # The absolute error has no curvature. Errors that are held small lead to the median.
        limit = errors.abs().mean().item() / 2 if self._is_absolute else self._units.limit
        return errors.clamp(-limit, limit), torch.ones_like(errors)

    def constant_outputs(self, labels: Tensor) -> Tensor:
        """The standard units have the mean at 0."""
        return self.targets(labels).median().reshape(1) * self._is_absolute

    def claims(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._predictions(outputs), labels

    def can_train(self, labels: NDArray[Any], rows: Rows) -> bool:
        return self.can_score(labels, rows)

    def can_score(self, labels: NDArray[Any], rows: Rows) -> bool:
        return bool((labels[rows] != labels[rows[:1]]).any())

    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        return Scorer.of_rows(self.loss, self._predictions, _score)

    def relabelled(self, bundle: Bundle, drop_unknown: bool = False) -> Bundle:
        if bundle.manifest.is_regression:
            return bundle
        return bundle.with_labels(as_numbers(bundle.array("labels")), task=self.name)

    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        return {"prediction": self._predictions(outputs).numpy()}

    def label_column(self, labels: NDArray[Any], manifest: Manifest) -> pa.Array:
        return pa.array(as_numbers(labels), from_pandas=True)

    def _predictions(self, outputs: Tensor) -> Tensor:
        return self._units.restored(outputs[:, 0])


def _score(predicted: NDArray[np.float64], true: NDArray[np.float64]) -> Scores:
    """Labels that are all the same have no r2."""
    errors = abs(predicted - true)
    by_metric = {"mae": float(errors.mean()), "rmse": _root_mean_square(errors)}
    offsets = true - true[0]  # Their mean keeps its digits, however large the labels are.
    if deviation := _root_mean_square(offsets - offsets.mean()):
        ratio = by_metric["rmse"] / deviation
        by_metric["r2"] = 1 - ratio * ratio
    order = np.argsort(predicted, kind="stable")
    groups = [
        PredictionGroup(len(rows), *(float(x[rows].mean()) for x in (predicted, true, errors)))
        for rows in np.array_split(order, min(PREDICTION_GROUPS, len(order)))
    ]
    return Scores(by_metric, by_prediction=groups)


def _root_mean_square(values: NDArray[np.float64]) -> float:
    """By way of the largest, so that no square overflows or vanishes."""
    largest = float(abs(values).max())
    return largest * float(np.sqrt(np.mean((values / largest) ** 2))) if largest else 0.0
