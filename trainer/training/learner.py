"""What `fit`, `tune`, `evaluate` and `predict` ask of a model, however it learns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hopmill.allocator import reusing_freed_memory
from hopmill.bundle import Bundle
from hopmill.errors import HopmillError, InputError
from hopmill.progress import Track, progress
from trainer.data.batches import Loader, Tensors
from trainer.data.inputs import Inputs
from trainer.data.rows import Rows, extreme_value_advice
from trainer.metrics import metric_named
from trainer.tasks import task_of
from trainer.tasks.blending import Blend, fit_blend
from trainer.tasks.scoring import Scores, margin_of
from trainer.training.state import Control, Weights
from trainer.training.training_set import TrainingSet

HELD_OUTPUTS = 1 << 21  # Of one model, to blend or to calibrate. Past it the rows are a sample.

# Its keys: train_loss, seconds, waiting_seconds, a network's timed_share, and those of `validate`.
Epoch = dict[str, float]


@dataclass
class History:
    """What one seed's epochs scored, and when its training is to stop."""

    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0  # Counted from 0.
    remark: str = ""  # For the user, once the training has ended.
    metric: str = "accuracy"  # That of the epochs' `valid`.
    goes_by_loss: bool = False  # For a learner whose every epoch is a small step.
    final: Epoch = field(default_factory=dict)  # How it validates, if it has changed since.
    # Of an ensemble, whose epochs are those of its first member.
    members: list[dict[str, Any]] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        return self.epochs[self.best_epoch] | self.final

    def add(self, epoch: Epoch) -> bool:
        """Returns whether it is now the best. With no validation, the last is."""
        self.epochs.append(epoch)
        if is_best := "valid" not in epoch or self._rank(epoch) >= self._rank(self.best):
            self.best_epoch = len(self.epochs) - 1
        return is_best

    def epochs_left(self, most: int, patience: int) -> int:
        """How many more to run, if none of them validates better."""
        scores = [epoch.get("valid", math.nan) for epoch in self.epochs]
        perfect = metric_named(self.metric).perfect
        # After a perfect score the loss alone could go on improving for ever.
        last_gain = scores.index(perfect) if perfect in scores else self.best_epoch
        return max(min(most, last_gain + 1 + patience) - len(scores), 0)

    def _rank(self, epoch: Epoch) -> tuple[float, float]:
        # A small validation set often ties on the metric.
        merit, loss = metric_named(self.metric).merit(epoch["valid"]), epoch["valid_loss"]
        return (-loss, merit) if self.goes_by_loss else (merit, -loss)


class Stopping(NamedTuple):
    """When a training ends. A refit's patience is all of its epochs."""

    most: int
    patience: int
    control: Control

    def epochs_left(self, history: History) -> int:
        """As the history's. None once the time is up, but every training takes one."""
        if history.epochs and self.control.is_time_up():
            return 0
        return history.epochs_left(self.most, self.patience)


class Outputs(NamedTuple):
    """Of one batch. The tensors are on the model's device."""

    rows: Rows
    values: Tensor  # (rows, num_outputs)
    embeddings: Tensor
    labels: Tensor
    tensors: Tensors = ()  # The inputs.

    def only(self, rows: Rows) -> "Outputs":
        """Those of its rows that are among `rows`, which are in ascending order."""
        is_kept = rows.take(rows.searchsorted(self.rows), mode="clip") == self.rows
        places = torch.from_numpy(np.flatnonzero(is_kept)).to(self.values.device)
        values, embeddings, labels = (tensor.index_select(0, places) for tensor in self[1:4])
        return Outputs(self.rows[is_kept], values, embeddings, labels)


def joined_on_cpu(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Of each batch's outputs and labels."""
    outputs, labels = (torch.cat(pieces).cpu() for pieces in zip(*batches, strict=True))
    return outputs, labels


class DivergedError(HopmillError):
    pass


class Predictor(ABC):
    """A trained model, as `evaluate` and `predict` use it. A subclass writes `infer`."""

    def __init__(self, settings: Any, inputs: Inputs) -> None:
        self.settings, self.inputs = settings, inputs
        self.task = task_of(inputs.trained_on).for_model(inputs)
        self.scoring_batch_size = inputs.shape.scoring_batch_size()
        self.calibration: Blend | None = None

    @abstractmethod
    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's outputs and embeddings, in float32."""

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        """What each input adds to the sum of direction * outputs, as (batch, values).

        `typical` are the tensors of some rows to compare with.
        """
        raise NotImplementedError

    def give_embeddings(self) -> None:  # noqa: B027
        """From now on `infer` must. One that has none refuses."""

    def attention(self, *tensors: Tensor) -> Tensor | None:
        """The weight that each node gives each hop, (batch, length), if it has one."""
        return None

    def baselines(self) -> dict[str, tuple["Predictor", float]]:
        """Simpler models that it has learned too, each with its threshold."""
        return {}

    def notes_on(self, bundle: Bundle) -> list[str]:
        """What the user should know of how it will treat this bundle."""
        return []

    def to(self, device: torch.device) -> Self:
        """Use the device, if it can. By default it stays on the CPU."""
        return self

    @property
    def can_explain(self) -> bool:
        """A subgraph's inputs are shared by the rows of its batch, so they explain none of them."""
        return (
            bool(self.inputs.hop_names) and type(self).contributions is not Predictor.contributions
        )

    def predict(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """As `infer`, with the outputs calibrated."""
        outputs, embeddings = self.infer(*tensors)
        return self.calibration.of(outputs[None]) if self.calibration else outputs, embeddings

    def explain(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        """As `contributions`, to the calibrated outputs."""
        scale = self.calibration.weights.item() if self.calibration else 1.0
        return self.contributions(tensors, scale * direction, typical)

    @torch.no_grad()
    def outputs(self, loader: Loader, rows: Rows, track: Track = progress) -> Iterator[Outputs]:
        """`loader` is from its inputs."""
        with (
            reusing_freed_memory(),
            track("predicting", len(rows), self.inputs.trained_on.row_noun) as advance,
        ):
            for batch in loader(rows, self.scoring_batch_size):
                yield Outputs(
                    batch.rows, *self.predict(*batch.tensors), batch.labels, batch.tensors
                )
                advance(len(batch.rows))

    def score(self, outputs: Iterable[Outputs], threshold: float | None) -> Scores:
        scorer = self.task.scorer(self.settings.metric, threshold)
        for batch in outputs:
            scorer.add(batch.values, batch.labels)
        return scorer.scores()


class Learner(Predictor):
    """One seed of a model. A subclass writes `fit`, `infer`, `weights` and `load_weights`."""

    def __init__(self, settings: Any, inputs: Inputs, seed: int) -> None:
        """The settings are adapted. Every random draw must follow from the seed."""
        super().__init__(settings, inputs)
        self.seed = seed
        # What `held_outputs` would give, if `fit` has it from its best epoch.
        self.best_outputs: tuple[Tensor, Tensor] | None = None

    @abstractmethod
    def fit(self, data: TrainingSet, control: Control) -> History:
        """Learn from the training rows, and end in the state that validated best.

        Its inputs are already fitted. If it learns in one go, its history has one epoch.
        """

    @abstractmethod
    def weights(self) -> Weights:
        """All that it has learned."""

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Take its own entries. Those of its inputs are among them."""

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        """Once fitted, learn anew for just so many epochs, from data with no validation rows."""
        raise InputError("This model cannot be refitted. Leave out --refit.")

    def describe(self, data: TrainingSet) -> str:
        """What it will train on, for the user. It may refuse the data here, before any work."""
        return f"{len(data.train_rows):,} {data.train_bundle.manifest.row_noun}"

    def precision(self, device: torch.device) -> str:
        """The dtype that it trains in."""
        return "float32"

    def num_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights().values())

    def validate(self, loader: Loader, data: TrainingSet, track: Track = progress) -> Epoch:
        """An epoch's validation entries. `loader` is of the validation bundle."""
        return self.judge(self.outputs(loader, data.valid_rows, track), data)

    def judge(self, outputs: Iterable[Outputs], data: TrainingSet) -> Epoch:
        """The same, from its outputs for validation rows."""
        chosen = self.settings.threshold
        scores = self.score(outputs, None if chosen == "validation" else margin_of(chosen))
        if not math.isfinite(loss := scores.by_metric["loss"]):
            advice = extreme_value_advice(data.valid_bundle) or "Lower learning_rate."
            raise DivergedError(f"The validation loss is no longer finite. {advice}")
        valid = scores.by_metric[self.settings.metric]
        return {"valid_loss": loss, "valid": valid, "threshold": scores.threshold}

    def held_outputs(self, loader: Loader, data: TrainingSet) -> tuple[Tensor, Tensor]:
        """Its outputs for the validation rows, and their labels, on the CPU."""
        batches = self.outputs(loader, data.valid_sample(HELD_OUTPUTS // self.task.num_outputs))
        return joined_on_cpu([(batch.values, batch.labels.clone()) for batch in batches])

    def blend_of(self, outputs: Tensor, labels: Tensor, offsets: int, data: TrainingSet) -> Blend:
        """As `fit_blend`. It undoes the class weights if a chosen threshold will do their work."""
        kind = self.settings.class_weights
        if self.task.has_threshold and self.settings.threshold == "validation":
            kind = "none"
        weights = self.task.class_weights(kind, data.train_bundle.array("labels"), data.train_rows)
        if weights is not None:
            # By these labels' own counts. A class that was never learned could only distort it.
            own = self.task.class_weights(kind, labels.numpy(), np.arange(len(labels)))
            weights = own * (weights > 0) if own is not None and (own * weights).any() else None
        return fit_blend(self.task, outputs, labels, offsets, weights)

    def calibration_of(self, outputs: Tensor, labels: Tensor, data: TrainingSet) -> Blend:
        """A scale and, if a threshold can make up for it, one shift."""
        return self.blend_of(outputs[None], labels, int(self.task.has_threshold), data)

    def calibrate(self, data: TrainingSet, history: History) -> None:
        """Scale and shift the outputs. Unless the threshold is fixed, no prediction changes."""
        if not self.task.has_classes:
            return
        loader = self.inputs.loader(data.valid_bundle)
        outputs, labels = self.best_outputs or self.held_outputs(loader, data)
        self.calibration = self.calibration_of(outputs, labels, data)
        weight, offsets = self.calibration
        if self.settings.threshold == "validation":
            history.final = {"threshold": (weight * history.best["threshold"] + offsets[-1]).item()}
        else:
            history.final = self.validate(loader, data)
