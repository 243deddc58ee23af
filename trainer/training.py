"""The training loop of one seed."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hopmill.errors import HopmillError
from hopmill.progress import Track
from hopmill.stopping import uninterrupted
from trainer.batches import Batch
from trainer.devices import choose_precision, random_states, set_random_states
from trainer.finite import wild_value_advice
from trainer.history import History
from trainer.inference import infer
from trainer.job import Job
from trainer.losses import class_weights, mean_loss
from trainer.metrics import Scorer, margin_of
from trainer.self_training import SelfTraining

OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
FIRST_LOSS_SCALE = 1024.0  # From torch's 65,536 the first steps overflow, and are skipped.

Step = tuple[Batch, Batch | None]  # Of labelled rows and, for self-training, of unlabelled ones.


class DivergedError(HopmillError):
    pass


@dataclass
class Position:
    """How far the epoch that is under way has got."""

    steps: int = 0
    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    random_states: list[torch.Tensor] = field(default_factory=list)  # Only once it is saved.


class Training:
    """Trains on the job's training rows, and chooses on its validation rows."""

    def __init__(self, job: Job, seed: int) -> None:
        self.history, self._position = History(), Position()
        self._job, self._seed, self._settings = job, seed, job.settings
        self.model = model = job.new_model(seed)
        # A moving average of the weights is what gets validated and kept: it has less of the
        # steps' noise, so that the best epoch is less often just the luckiest.
        self._averaged = copy.deepcopy(model).to(job.device)  # `to` packs an RNN's weights again.
        self._average = get_ema_multi_avg_fn(job.settings.averaging)
        self._weights = [*self._averaged.parameters()], [*model.parameters()]
        self._optimizer = OPTIMIZERS[job.settings.optimizer](
            model.parameters(),
            lr=job.settings.learning_rate,
            weight_decay=job.settings.weight_decay,
            fused=True,
        )
        self.precision = choose_precision(job.settings.precision, job.device)
        self._scaler = torch.GradScaler(
            job.device.type, FIRST_LOSS_SCALE, enabled=self.precision == torch.float16
        )

        own = job.bundle.for_training()
        weights = class_weights(job.settings.class_weights, own, job.train_rows)
        self._class_weights = None if weights is None else weights.to(job.device)
        if own is job.bundle:
            both = np.concatenate([job.train_rows, job.valid_rows])
            self.batches = self._valid_batches = model.batches(own, both)
        else:
            self.batches = model.batches(own, job.train_rows)
            self._valid_batches = model.batches(job.bundle, job.valid_rows)
        self._self_training = None
        if weight := job.self_training:
            rows = job.unlabelled_rows
            self._self_training = SelfTraining(model, self._averaged, own, rows, weight)

    @property
    def epochs_left(self) -> int:
        assert self._settings.patience is not None, "settings must be adapted first"
        return self.history.epochs_left(self._settings.epochs, self._settings.patience)

    def run_epoch(self, after_step: Callable[[], None], track: Track) -> None:
        """Wherever a stop interrupts it, `state_dict` can be saved and gone on from."""
        entry = self._train(len(self.history.epochs), after_step, track) | self._validate(track)
        with uninterrupted():
            self.history.add(entry, self._averaged.state_dict())
            self._position = Position()

    def _train(self, epoch: int, after_step: Callable[[], None], track: Track) -> dict[str, float]:
        # Seeded for each epoch, so that a resumed run sees the same batches and dropout.
        rng, position = np.random.default_rng([self._seed, epoch]), self._position
        with uninterrupted():
            torch.manual_seed(int(rng.integers(2**63)))
            if position.steps:
                set_random_states(self._job.device, position.random_states)
                position.random_states = []
        rows, started, waits = self._job.train_rows, time.perf_counter(), list[float]()
        self.model.train()
        with track(f"epoch {epoch + 1}", len(rows), "nodes") as advance:
            for step, (batch, unlabelled) in enumerate(_timed(self._steps(rng), waits)):
                if step == position.steps:  # Those before it were taken by an earlier command.
                    with uninterrupted():
                        loss = self._step(batch, unlabelled, is_first=epoch == step == 0)
                        position.loss = position.loss + loss * len(batch.rows)
                        position.steps += 1
                    after_step()
                advance(len(batch.rows))
        if not math.isfinite(total := position.loss.item()):
            advice = wild_value_advice(self._job.bundle) or (
                "Lower learning_rate or, if you set inputs=raw, hops."
            )
            raise DivergedError(f"The loss is no longer finite in epoch {epoch + 1}. {advice}")
        return {
            "train_loss": total / len(rows),
            "seconds": time.perf_counter() - started,
            "waiting_seconds": sum(waits),
        }

    def _steps(self, rng: np.random.Generator) -> Iterator[Step]:
        rows, size = self._job.train_rows, self._settings.batch_size
        assert size is not None
        batches = self.batches(rows, size, rng)
        if self._self_training is None:
            return zip(batches, repeat(None))
        # A generator each, as the two loaders draw on threads of their own.
        return zip(
            batches, self._self_training.batches(len(rows), size, *rng.spawn(1)), strict=True
        )

    def _step(self, batch: Batch, unlabelled: Batch | None, is_first: bool) -> torch.Tensor:
        is_mixed = self.precision != torch.float32
        with torch.autocast(self._job.device.type, self.precision if is_mixed else None, is_mixed):
            logits = self.model(*batch.inputs)
            total = loss = mean_loss(logits, batch.labels, self._class_weights)
            if self._self_training and unlabelled:
                total = loss + self._self_training.loss(unlabelled)
        self._optimizer.zero_grad()
        self._scaler.scale(total).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if is_first:
            self._averaged.load_state_dict(self.model.state_dict())
        else:
            self._average(*self._weights, None)
        if self._self_training:  # Its teacher predicts in every step.
            self._copy_buffers()
        return loss.detach()

    def _copy_buffers(self) -> None:
        for averaged, own in zip(self._averaged.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(own)  # Such as a batch norm's statistics.

    def _validate(self, track: Track) -> dict[str, float]:
        job, chosen = self._job, self._settings.threshold
        self._copy_buffers()
        threshold = None if chosen == "validation" else margin_of(chosen)
        scorer = Scorer(job.bundle.manifest, job.metric, threshold)
        for batch in infer(self._averaged, self._valid_batches, job.valid_rows, track):
            scorer.add(batch.logits, batch.labels)
        scores = scorer.scores()
        if not math.isfinite(scores["loss"]):
            advice = wild_value_advice(job.bundle) or "Lower learning_rate."
            raise DivergedError(f"The validation loss is no longer finite. {advice}")
        return {
            "valid_loss": scores["loss"],
            "valid": scores[job.metric],
            "threshold": scorer.threshold,
        }

    def state_dict(self) -> dict[str, Any]:
        states = self._position.random_states or random_states(self._job.device)
        return {
            "model": self.model.state_dict(),
            "averaged": self._averaged.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "history": vars(self.history),
            "position": vars(self._position) | {"random_states": states},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._averaged.load_state_dict(state["averaged"])
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It may have been saved on a device that needed none.
            self._scaler.load_state_dict(state["scaler"])
        self.history = History(**state["history"])
        position = Position(**state["position"])
        self._position = position if position.steps else Position()


def _timed(steps: Iterator[Step], waits: list[float]) -> Iterator[Step]:
    """Notes how long each step's batches took to come."""
    asked = time.perf_counter()
    for step in steps:
        waits.append(time.perf_counter() - asked)
        yield step
        asked = time.perf_counter()
