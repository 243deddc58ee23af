"""What the rest of the trainer asks of a kind of label."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from hopmill.bundle import Bundle, Manifest
from trainer.data.inputs import Inputs
from trainer.data.rows import Rows
from trainer.tasks.scoring import Scorer


class Task(ABC):
    """Gives meaning to a model's outputs, (batch, num_outputs), and to a bundle's labels.

    The methods that are not abstract suit a task with no classes and no threshold.
    """

    metrics: ClassVar[tuple[str, ...]]  # The first is the default. See trainer/metrics.py.
    has_threshold: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False  # Class weights and self-training need them.
    names_explained_class: ClassVar[bool] = False  # As no prediction says which one that is.
    label_noun: ClassVar[str] = "class"  # As in "the nodes are all of one class".

    def __init__(self, manifest: Manifest) -> None:
        self.name, self.classes = manifest.task, manifest.classes

    def for_model(self, inputs: Inputs) -> Self:
        """Ready for the outputs of the model with these inputs, which may be fitted later."""
        return self

    @property
    def num_outputs(self) -> int:
        return len(self.classes)

    @property
    def free_outputs(self) -> int:
        """A model can say all that there is to say with its last so many, and zeros before them."""
        return self.num_outputs

    def targets(self, labels: Tensor) -> Tensor:
        """Stored labels, in the type that the loss takes."""
        return labels.float()

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean over the batch. `weights` are from `class_weights`."""

    def nats_per_loss(self, loss: float) -> float:
        """What turns the loss, near this value of it, into a negative log-likelihood."""
        return 1.0

    def derivatives(
        self, outputs: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The first and second of each row's loss, by each output, for boosting."""
        raise NotImplementedError

    def constant_outputs(self, labels: Tensor) -> Tensor:
        """The best for these labels, of a model that reads nothing."""
        raise NotImplementedError

    def outputs_of_shares(self, shares: Tensor) -> Tensor:
        """Those of a model that repeats what the labels around a node say."""
        return shares

    def average(self, outputs: Tensor) -> Tensor:
        """Of several models, (models, batch, outputs), on the scale of `probabilities`."""
        return outputs.mean(dim=0)

    def explained(self, outputs: Tensor) -> Tensor:
        """How much each output counts towards the score that a row's reasons explain."""
        return torch.ones_like(outputs)

    def base_rate(self, labels: Tensor) -> float | None:
        """How often a prediction would be right if it were always the same."""
        return None

    def claims(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """What the rows' predictions say, as numbers, and what was true. Both are flat."""
        return outputs.ravel(), labels.ravel()

    def class_weights(self, kind: str, labels: NDArray[Any], train_rows: Rows) -> Tensor | None:
        """The weights that the setting `class_weights` asks for."""
        return None

    def pseudo_label_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """The loss against a teacher's confident predictions, for self-training."""
        raise NotImplementedError

    def probabilities(self, outputs: Tensor) -> Tensor:
        """The outputs on the scale that a user reads."""
        return outputs

    def can_train(self, labels: NDArray[Any], rows: Rows) -> bool:
        """Whether these labelled rows differ enough to learn from."""
        return True

    def can_score(self, labels: NDArray[Any], rows: Rows) -> bool:
        """Whether these labelled rows define all the metrics."""
        return True

    @abstractmethod
    def scorer(self, metric: str, threshold: float | None) -> Scorer:
        """With no threshold, a task that has one takes the best for `metric`."""

    def score(self, metric: str, threshold: float, outputs: Tensor, labels: Tensor) -> float | None:
        """Of rows that are all at hand. None if they do not define the metric."""
        scorer = self.scorer(metric, threshold)
        scorer.add(outputs, labels)
        return scorer.scores().by_metric.get(metric)

    def summary(self) -> dict[str, Any]:
        """What a reader of the scores must know about the labels, as keys of `--json`."""
        return {}

    def relabelled(self, bundle: Bundle, drop_unknown: bool = False) -> Bundle:
        """Another bundle, with its labels in this task's terms."""
        return bundle

    @abstractmethod
    def prediction_columns(self, outputs: Tensor, threshold: float) -> dict[str, Any]:
        """For a predictions file. The first is `prediction`. The outputs are on the CPU."""

    def probability_columns(self, outputs: Tensor) -> dict[str, Any]:
        """One for each class."""
        by_class = zip(self.classes, self.probabilities(outputs).T.numpy(), strict=False)
        return {f"probability_{name}": probabilities for name, probabilities in by_class}

    def label_column(self, labels: NDArray[Any], manifest: Manifest) -> pa.Array:
        """Labels of the bundle that `manifest` describes, for a predictions file."""
        return pa.array(labels)

    def prediction_notes(self, threshold: float) -> list[str]:
        """What the user must know to read the prediction columns."""
        return []
