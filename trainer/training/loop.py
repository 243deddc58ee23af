"""The learner of every torch network: steps and epochs, until validation stops improving."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hopmill.progress import Track, say
from hopmill.stopping import uninterrupted
from trainer.data.batches import Batch
from trainer.data.inputs import Inputs, InputShape
from trainer.data.rows import extreme_value_advice
from trainer.devices import choose_precision, random_states, set_random_states
from trainer.models.base import Network
from trainer.settings import LoopSettings
from trainer.training.control import Control, State
from trainer.training.display import Display
from trainer.training.learner import (
    DivergedError,
    Epoch,
    History,
    Learner,
    TrainingSet,
    Weights,
    load_from,
    on_cpu,
    outputs_of,
)
from trainer.training.self_training import SelfTraining, unlabelled_rows

SAVE_INTERVAL_S = 5.0
MID_EPOCH_SAVE_INTERVAL_S = 60.0

NetworkType = Callable[[Any, InputShape, int], Network]
OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
FIRST_LOSS_SCALE = 1024.0  # From torch's 65,536 the first steps overflow, and are skipped.

BatchPair = tuple[Batch, Batch | None]  # Labelled rows and, for self-training, unlabelled ones.


class TorchLearner(Learner):
    settings: LoopSettings

    def __init__(
        self, network_type: NetworkType, settings: LoopSettings, inputs: Inputs, seed: int
    ) -> None:
        super().__init__(settings, inputs, seed)
        torch.manual_seed(seed)
        self.network = network_type(settings, inputs.shape, self.task.num_outputs)
        self.scoring_batch_size = self.network.scoring_batch_size

    def fit(self, data: TrainingSet, control: Control) -> History:
        loop = Loop(self, self.network, data)
        if state := control.saved_state():
            loop.load_state_dict(state)
            say(f"{control.title}: resuming after epoch {len(loop.history.epochs)}")
            del state  # Or this copy of the weights would stay in memory throughout.

        def after_step() -> None:
            control.check_deadline()
            control.save(loop.state_dict, MID_EPOCH_SAVE_INTERVAL_S)

        display = Display(control.title, str(self.settings.metric))
        with control.saving_if_stopped(loop.state_dict), display:
            while loop.epochs_left:
                loop.run_epoch(after_step, display.track)
                display.show(loop.history, loop.epochs_left)
                control.save(loop.state_dict, SAVE_INTERVAL_S)

        self.load_weights(loop.best_weights)
        loop.history.remark = f"Batches were {loop.loader.description}."
        if loop.history.best_epoch + 1 == self.settings.epochs:
            loop.history.remark += (
                f"\n{control.title}: it was still improving at the last epoch. "
                "Try a run with more `epochs`."
            )
        return loop.history

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.infer(*tensors)

    def weights(self) -> Weights:
        return self.network.state_dict()

    def load_weights(self, weights: Weights) -> None:
        load_from(weights, self.network)

    def to(self, device: torch.device) -> Self:
        self.inputs.to(device)
        self.network.to(device)
        return self

    def describe(self, data: TrainingSet) -> str:
        nodes = super().describe(data)
        if self.settings.unlabelled_weight:
            nodes += f" and {len(unlabelled_rows(data)):,} unlabelled ones"
        return f"{nodes}, in batches of {self.settings.batch_size:,}"

    def precision(self, device: torch.device) -> str:
        return choose_precision(self.settings.precision, device)

    def attention(self, *tensors: Tensor) -> Tensor | None:
        return self.network.attention(*tensors)

    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())


@dataclass
class Position:
    """How far the current epoch has got."""

    steps: int = 0
    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    random_states: list[Tensor] = field(default_factory=list)  # Filled only in a saved state.


class Loop:
    def __init__(self, learner: Learner, network: Network, data: TrainingSet) -> None:
        settings: LoopSettings = learner.settings
        self._learner, self._network, self._data, self._settings = learner, network, data, settings
        self._device = device = learner.inputs.device
        self.history, self.best_weights, self._position = History(), Weights(), Position()

        # A moving average of the weights is what gets validated and kept: it has less of the
        # steps' noise, so that the best epoch is less often just the luckiest.
        self._averaged = copy.deepcopy(network).to(device)  # `to` packs an RNN's weights again.
        self._average = get_ema_multi_avg_fn(settings.averaging)
        self._parameters = [*self._averaged.parameters()], [*network.parameters()]
        self._optimizer = OPTIMIZERS[settings.optimizer](
            network.parameters(),
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._dtype = getattr(torch, learner.precision(device))
        self._scaler = torch.GradScaler(
            device.type, FIRST_LOSS_SCALE, enabled=self._dtype == torch.float16
        )
        labels = data.train_bundle.array("labels")
        weights = learner.task.class_weights(settings.class_weights, labels, data.train_rows)
        self._class_weights = None if weights is None else weights.to(device)

        if data.train_bundle is data.valid_bundle:
            both = np.concatenate([data.train_rows, data.valid_rows])
            self.loader = self._valid_loader = learner.inputs.loader(data.train_bundle, both)
        else:
            self.loader = learner.inputs.loader(data.train_bundle, data.train_rows)
            self._valid_loader = learner.inputs.loader(data.valid_bundle, data.valid_rows)
        self._self_training = None
        if settings.unlabelled_weight:
            self._self_training = SelfTraining(learner, network, self._averaged, data)

    @property
    def epochs_left(self) -> int:
        assert self._settings.patience is not None, "settings must be adapted first"
        return self.history.epochs_left(self._settings.epochs, self._settings.patience)

    def run_epoch(self, after_step: Callable[[], None], track: Track) -> None:
        """Wherever a stop interrupts it, `state_dict` can be saved and resumed from."""
        epoch = self._train(len(self.history.epochs), after_step, track) | self._validate(track)
        with uninterrupted():
            if self.history.add(epoch):
                self.best_weights = on_cpu(self._averaged.state_dict())
            self._position = Position()

    def _train(self, epoch: int, after_step: Callable[[], None], track: Track) -> Epoch:
        # Seeded for each epoch, so that a resumed run sees the same batches and dropout.
        rng, position = np.random.default_rng([self._learner.seed, epoch]), self._position
        with uninterrupted():
            torch.manual_seed(int(rng.integers(2**63)))
            if position.steps:
                set_random_states(self._device, position.random_states)
                position.random_states = []
        rows, started, waits = self._data.train_rows, time.perf_counter(), list[float]()
        self._network.train()
        with track(f"epoch {epoch + 1}", len(rows), "nodes") as advance:
            for step, (batch, unlabelled) in enumerate(_timed(self._batches(rng), waits)):
                if step == position.steps:  # Those before it were taken by an earlier command.
                    with uninterrupted():
                        loss = self._step(batch, unlabelled, is_first=epoch == step == 0)
                        position.loss = position.loss + loss * len(batch.rows)
                        position.steps += 1
                    after_step()
                advance(len(batch.rows))
        if not math.isfinite(total := position.loss.item()):
            advice = extreme_value_advice(self._data.valid_bundle) or (
                "Lower learning_rate or, if you set inputs=raw, hops."
            )
            raise DivergedError(f"The loss is no longer finite in epoch {epoch + 1}. {advice}")
        return {
            "train_loss": total / len(rows),
            "seconds": time.perf_counter() - started,
            "waiting_seconds": sum(waits),
        }

    def _batches(self, rng: np.random.Generator) -> Iterator[BatchPair]:
        size = self._settings.batch_size
        assert size is not None, "settings must be adapted first"
        batches = self.loader(self._data.train_rows, size, rng)
        if self._self_training is None:
            return zip(batches, repeat(None))
        # A generator each, as the two loaders draw on threads of their own.
        return zip(batches, self._self_training.batches(size, *rng.spawn(1)), strict=True)

    def _step(self, batch: Batch, unlabelled: Batch | None, is_first: bool) -> Tensor:
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype if is_mixed else None, is_mixed):
            outputs = self._network(*batch.tensors)
            total = loss = self._learner.task.loss(outputs, batch.labels, self._class_weights)
            if self._self_training and unlabelled:
                total = loss + self._self_training.loss(unlabelled)
        self._optimizer.zero_grad()
        self._scaler.scale(total).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if is_first:
            self._averaged.load_state_dict(self._network.state_dict())
        else:
            self._average(*self._parameters, None)
        if self._self_training:  # The average is its teacher, which predicts in every step.
            self._copy_buffers()
        return loss.detach()

    def _copy_buffers(self) -> None:
        """Buffers, such as a batch norm's statistics, are not averaged."""
        for averaged, latest in zip(self._averaged.buffers(), self._network.buffers(), strict=True):
            averaged.copy_(latest)

    def _validate(self, track: Track) -> Epoch:
        self._copy_buffers()
        rows, size = self._data.valid_rows, self._learner.scoring_batch_size
        outputs = outputs_of(self._averaged.infer, self._valid_loader, rows, size, track)
        return self._learner.validate(outputs, self._data.valid_bundle)

    def state_dict(self) -> State:
        states = self._position.random_states or random_states(self._device)
        return {
            "model": self._network.state_dict(),
            "averaged": self._averaged.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "history": vars(self.history) | {"best_weights": self.best_weights},
            "position": vars(self._position) | {"random_states": states},
        }

    def load_state_dict(self, state: State) -> None:
        load_from(state["model"], self._network)
        load_from(state["averaged"], self._averaged)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It may have been saved on a device that needed none.
            self._scaler.load_state_dict(state["scaler"])
        self.best_weights = state["history"].pop("best_weights")
        self.history, position = History(**state["history"]), Position(**state["position"])
        self._position = position if position.steps else Position()


def _timed(pairs: Iterator[BatchPair], waits: list[float]) -> Iterator[BatchPair]:
    """Notes how long each step's batches took to come."""
    asked = time.perf_counter()
    for pair in pairs:
        waits.append(time.perf_counter() - asked)
        yield pair
        asked = time.perf_counter()
