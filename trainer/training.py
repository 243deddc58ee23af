"""The training loop of one seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel

from hopmill.errors import HopmillError
from hopmill.progress import progress
from hopmill.stopping import uninterrupted
from trainer.batches import Rows
from trainer.bundle import Bundle
from trainer.config import TrainSettings
from trainer.devices import random_states, set_random_states
from trainer.inference import score_rows
from trainer.metrics import METRICS, mean_loss
from trainer.models.base import Model


@dataclass
class History:
    """One entry an epoch, and the weights of the epoch that validated best."""

    epochs: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Position:
    """How far the epoch that is under way has got."""

    steps: int = 0
    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    random_states: list[torch.Tensor] = field(default_factory=list)  # Only once it is saved.


class Training:
    """Trains on the training rows and chooses on the validation rows. It is given no others."""

    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        bundle: Bundle,
        train_rows: Rows,
        valid_rows: Rows,
        seed: int,
    ) -> None:
        assert settings.batch_size is not None, "settings must be adapted first"
        assert settings.patience is not None
        self.history, self._position = History(), Position()
        self._model, self._bundle, self._seed = model, bundle, seed
        self._train_rows, self._valid_rows = train_rows, valid_rows
        self._batch_size, self._patience = settings.batch_size, settings.patience
        self._max_epochs = settings.epochs
        self._device = next(model.parameters()).device
        self._optimizer = torch.optim.AdamW(
            model.parameters(),
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # A moving average of the weights is what gets validated and kept: it has less of the
        # steps' noise, so that the best epoch is less often just the luckiest.
        self._averaged = AveragedModel(
            model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(settings.averaging)
        )

    @property
    def finished(self) -> bool:
        scores = [epoch["valid"] for epoch in self.history.epochs]
        # After a perfect score the loss alone could go on improving for ever.
        last_gain = scores.index(1.0) if 1.0 in scores else self.history.best_epoch
        return len(scores) >= min(self._max_epochs, last_gain + 1 + self._patience)

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        """Wherever a stop interrupts it, `state_dict` can be saved and gone on from."""
        history, task = self.history, self._bundle.manifest.task
        train_loss = self._train(len(history.epochs), after_step)
        averaged = self._averaged.module
        assert isinstance(averaged, Model)
        valid = score_rows(averaged, self._bundle, self._valid_rows)
        entry = {
            "train_loss": train_loss,
            "valid_loss": valid["loss"],
            "valid": valid[METRICS[task]],
        }
        with uninterrupted():
            history.epochs.append(entry)
            self._position = Position()
            if _rank(entry) >= _rank(history.epochs[history.best_epoch]):
                history.best_epoch = len(history.epochs) - 1
                history.best_weights = {
                    name: value.to("cpu", copy=True)
                    for name, value in averaged.state_dict().items()
                }

    def _train(self, epoch: int, after_step: Callable[[], None]) -> float:
        # Seeded for each epoch, so that a resumed run sees the same batches and dropout.
        rng, position = np.random.default_rng([self._seed, epoch]), self._position
        with uninterrupted():
            torch.manual_seed(int(rng.integers(2**63)))
            if position.steps:
                set_random_states(self._device, position.random_states)
                position.random_states = []
        bundle = self._bundle.for_training()
        task, labels = bundle.manifest.task, bundle.array("labels")
        self._model.train()
        batches = self._model.batches(bundle)(self._train_rows, self._batch_size, rng)
        title = f"seed {self._seed}, epoch {epoch + 1}"
        with progress(title, len(self._train_rows), "nodes") as advance:
            for step, batch in enumerate(batches):
                if step == position.steps:  # Those before it were taken by an earlier command.
                    with uninterrupted():
                        logits = self._model(*(tensor.to(self._device) for tensor in batch.inputs))
                        truth = torch.from_numpy(labels[batch.rows]).to(self._device)
                        loss = mean_loss(task, logits, truth)
                        self._optimizer.zero_grad()
                        loss.backward()
                        self._optimizer.step()
                        self._averaged.update_parameters(self._model)
                        position.loss = position.loss + loss.detach() * len(batch.rows)
                        position.steps += 1
                    after_step()
                advance(len(batch.rows))
        total = position.loss
        if not math.isfinite(total.item()):
            raise HopmillError(
                f"The loss is no longer finite in epoch {epoch + 1}. Lower learning_rate or, if "
                "you set inputs=raw, hops."
            )
        return total.item() / len(self._train_rows)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._model.state_dict(),
            "averaged": self._averaged.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "history": vars(self.history),
            "position": vars(self._position)
            | {"random_states": self._position.random_states or random_states(self._device)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        self._averaged.load_state_dict(state["averaged"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.history = History(**state["history"])
        position = Position(**state["position"])
        self._position = position if position.steps else Position()


def _rank(epoch: dict[str, float]) -> tuple[float, float]:
    # A small validation set often ties on the metric.
    return epoch["valid"], -epoch["valid_loss"]
