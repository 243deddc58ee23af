"""The learner of every torch network: steps and epochs, until validation stops improving."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hopmill.allocator import reusing_freed_memory
from hopmill.progress import say
from hopmill.stopping import uninterrupted
from trainer.data.batches import Batch, Tensors, flattened
from trainer.data.inputs import Inputs, InputShape
from trainer.data.rows import extreme_value_advice
from trainer.devices import choose_precision, random_states, set_random_states
from trainer.models.base import Network
from trainer.settings import LoopSettings
from trainer.tasks.eager import eager
from trainer.training.display import Display
from trainer.training.learner import (
    HELD_OUTPUTS,
    DivergedError,
    Epoch,
    History,
    Learner,
    Outputs,
    Stopping,
    joined_on_cpu,
)
from trainer.training.state import Control, State, Weights, load_from, on_cpu
from trainer.training.training_set import TrainingSet

SAVE_INTERVAL_S = 5.0
MID_EPOCH_SAVE_INTERVAL_S = 60.0

OPTIMIZERS = {"adamw": eager(torch.optim.AdamW), "adam": eager(torch.optim.Adam)}
FIRST_LOSS_SCALE = 1024.0  # From torch's 65,536 the first steps overflow, and are skipped.
ROWS_PER_LABEL = 3  # Unlabelled ones, in each step of self-training.
PATHS = 8  # For a row's contributions.

NetworkType = Callable[[Any, InputShape, int], Network]
BatchPair = tuple[Batch, Batch | None]  # Labelled rows and, for self-training, unlabelled ones.


class TorchLearner(Learner):
    settings: LoopSettings

    def __init__(self, network_type: NetworkType, settings: Any, inputs: Inputs, seed: int) -> None:
        super().__init__(settings, inputs, seed)
        self._network_type = network_type
        self.most_rows = math.inf  # Over all its epochs, which are still at least two.
        self.network = self._new_network()
        self.scoring_batch_size = self.network.scoring_batch_size
        self.self_training: float = getattr(settings, "self_training", 0)  # Not every network can.

    def fit(self, data: TrainingSet, control: Control) -> History:
        return Loop(self, data, control).run()

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        self.network = self._new_network().to(self.inputs.device)
        Loop(self, data, control, epochs).run()

    def _new_network(self) -> Network:
        torch.manual_seed(self.seed)
        return self._network_type(self.settings, self.inputs.shape, self.task.num_outputs)

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        """An input's distance from its mean, times the mean slope on the way to typical rows.

        For a linear model those are its Shapley values. One path from the mean itself would not do:
        LayerNorm makes the outputs all but constant along it.
        """
        slopes = torch.zeros_like(values := flattened(tensors))
        for path in range(PATHS):
            share, row = (path + 0.5) / PATHS, path * len(typical[0]) // PATHS
            pairs = zip(tensors, typical, strict=True)
            points = [torch.lerp(other[row], own, share).requires_grad_() for own, other in pairs]
            with torch.enable_grad():
                score = (self.network.eval()(*points) * direction).sum()
            slopes += flattened(torch.autograd.grad(score, points))
        return (values - flattened(typical).mean(dim=0)) * slopes / PATHS

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.network.eval().embed(*tensors)
        return self.network.classifier(embeddings), embeddings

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
        if self.self_training:
            nodes += f" and {len(data.unlabelled_rows()):,} unlabelled ones"
        return f"{nodes}, in batches of {self.settings.batch_size:,}"

    def precision(self, device: torch.device) -> str:
        return choose_precision(self.settings.precision, device, self.settings.is_mixed_on_cpu())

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
    """One training, in a state that can be saved and resumed wherever a stop interrupts it."""

    def __init__(
        self, learner: TorchLearner, data: TrainingSet, control: Control, epochs: int | None = None
    ) -> None:
        """A refit takes just so many `epochs`, and its data has no validation rows."""
        self._learner, self._data, self._control = learner, data, control
        settings, network, device = learner.settings, learner.network, learner.inputs.device
        assert settings.batch_size is not None, "settings must be adapted first"
        assert settings.patience is not None
        most = int(min(settings.epochs, max(learner.most_rows / len(data.train_rows), 2)))
        self._batch_size = settings.batch_size
        self._stopping = Stopping(epochs or most, epochs or settings.patience, control)
        self._network, self._device = network, device
        self._history = History(metric=str(settings.metric))
        self._best_weights, self._position = Weights(), Position()
        self._held: list[tuple[Tensor, Tensor]] = []  # The latest validation's outputs and labels.
        self._display = Display(self._stopping, len(data.train_rows), len(data.valid_rows))

        # A moving average of the weights is what gets validated and kept: it has less of the
        # steps' noise, so that the best epoch is less often just the luckiest.
        self._averaged = copy.deepcopy(network).to(device)  # `to` packs an RNN's weights again.
        self._validator = copy.copy(learner)
        self._validator.network = self._averaged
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
            self._loader = self._valid_loader = learner.inputs.loader(data.train_bundle, both)
        else:
            self._loader = learner.inputs.loader(data.train_bundle, data.train_rows)
            self._valid_loader = learner.inputs.loader(data.valid_bundle, data.valid_rows)
        if learner.self_training:
            self._pool = data.unlabelled_rows()
            self._pool_loader = learner.inputs.loader(data.train_bundle, self._pool)

    def run(self) -> History:
        """Leaves the network with the weights that validated best."""
        with (
            reusing_freed_memory(self._learner.inputs.has_fixed_sizes),
            self._control.resuming(self._state, self._resume),
            self._display.training(history := self._history),
        ):
            while self._stopping.epochs_left(history):
                self.run_epoch()
                self._display.show(history)
                self._control.save(self._state, SAVE_INTERVAL_S)
        self._learner.load_weights(self._best_weights)
        history.remark = self._control.once(f"Batches were {self._loader.description}.")
        if history.epochs_left(self._stopping.most, self._stopping.patience):
            history.remark = f"{history.remark} It was stopped by --minutes.".lstrip()
        elif history.best_epoch + 1 == self._learner.settings.epochs:
            history.remark += (
                f"\n{self._control.title}: it was still improving at the last epoch. "
                "Try a run with more `epochs`."
            )
        return history

    def run_epoch(self) -> None:
        epoch = self._train(len(self._history.epochs)) | self._validate()
        with uninterrupted():
            if self._history.add(epoch):
                self._best_weights = on_cpu(self._averaged.state_dict())
                self._learner.best_outputs = joined_on_cpu(self._held) if self._held else None
            self._position = Position()

    def _train(self, epoch: int) -> Epoch:
        # Seeded for each epoch, so that a resumed run sees the same batches and dropout.
        rng, position = np.random.default_rng([self._learner.seed, epoch]), self._position
        with uninterrupted():
            torch.manual_seed(int(rng.integers(2**63)))
            if position.steps:
                set_random_states(self._device, position.random_states)
                position.random_states = []
        rows, started, waits = self._data.train_rows, time.perf_counter(), list[float]()
        self._network.train()
        seen, stepped, noun = 0, 0, self._data.train_bundle.manifest.row_noun
        with self._display.track(f"epoch {epoch + 1}", len(rows), noun) as advance:
            for step, (batch, unlabelled) in enumerate(_timed(self._batches(rng), waits)):
                if step == position.steps:  # Those before it were taken by an earlier command.
                    with uninterrupted():
                        loss = self._step(batch, unlabelled, is_first=epoch == step == 0)
                        position.loss = position.loss + loss * len(batch.rows)
                        position.steps += 1
                    stepped += len(batch.rows)
                    self._control.check_deadline()
                    self._control.save(self._state, MID_EPOCH_SAVE_INTERVAL_S)
                else:
                    self._display.pace.ignore_step()
                advance(len(batch.rows))
                seen += len(batch.rows)
                if self._control.is_time_up():
                    break
        if not math.isfinite(total := position.loss.item()):
            advice = extreme_value_advice(self._data.valid_bundle) or (
                "Lower learning_rate or, if you set inputs=raw, hops."
            )
            raise DivergedError(f"The loss is no longer finite in epoch {epoch + 1}. {advice}")
        return {
            "train_loss": total / seen,
            "seconds": time.perf_counter() - started,
            "waiting_seconds": sum(waits),
            "timed_share": stepped / len(rows),  # Less than 1 if it was resumed, or cut short.
        }

    def _batches(self, rng: np.random.Generator) -> Iterator[BatchPair]:
        rows, size = self._data.train_rows, self._batch_size
        batches = self._loader(rows, size, rng)
        if not self._learner.self_training:
            return zip(batches, repeat(None))
        (other_rng,) = rng.spawn(1)  # The two loaders draw on threads of their own.
        rows = np.resize(other_rng.permutation(self._pool), ROWS_PER_LABEL * len(rows))
        return zip(batches, self._pool_loader(rows, ROWS_PER_LABEL * size, other_rng), strict=True)

    def _step(self, batch: Batch, unlabelled: Batch | None, is_first: bool) -> Tensor:
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype if is_mixed else None, is_mixed):
            outputs = self._network(*batch.tensors)
            total = loss = self._learner.task.loss(outputs, batch.labels, self._class_weights)
            if unlabelled:
                total = loss + self._learner.self_training * self._unlabelled_loss(unlabelled)
        self._optimizer.zero_grad()
        self._scaler.scale(total).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if is_first:
            self._averaged.load_state_dict(self._network.state_dict())
        else:
            self._average(*self._parameters, None)
        if unlabelled:  # The average is its teacher, which predicts in every step.
            self._copy_buffers()
        return loss.detach()

    def _unlabelled_loss(self, batch: Batch) -> Tensor:
        """FixMatch (Sohn et al. 2020), with the moving average as the teacher.

        It predicts without dropout, and the network must agree with it despite dropout. A node
        that it is unsure of counts as zero, so the mean loss grows only as the teacher learns.
        """
        with torch.no_grad():
            taught = self._averaged.eval()(*batch.tensors).float()
        return self._learner.task.pseudo_label_loss(self._network(*batch.tensors).float(), taught)

    def _copy_buffers(self) -> None:
        """Buffers, such as a batch norm's statistics, are not averaged."""
        for averaged, latest in zip(self._averaged.buffers(), self._network.buffers(), strict=True):
            averaged.copy_(latest)

    def _validate(self) -> Epoch:
        self._copy_buffers()
        if not len(self._data.valid_rows):
            return {}
        track = partial(self._display.track, is_validation=True)
        outputs = self._validator.outputs(self._valid_loader, self._data.valid_rows, track)
        return self._validator.judge(self._holding(outputs), self._data)

    def _holding(self, outputs: Iterator[Outputs]) -> Iterator[Outputs]:
        """Calibration needs the best epoch's, and would otherwise score the rows again."""
        has_room = len(self._data.valid_rows) * self._learner.task.num_outputs <= HELD_OUTPUTS
        self._held = []
        for batch in outputs:
            if has_room:
                self._held.append((batch.values, batch.labels.clone()))
            yield batch

    def _state(self) -> State:
        states = self._position.random_states or random_states(self._device)
        return {
            "model": self._network.state_dict(),
            "averaged": self._averaged.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "history": vars(self._history) | {"best_weights": self._best_weights},
            "position": vars(self._position) | {"random_states": states},
        }

    def _resume(self, state: State) -> None:
        load_from(state["model"], self._network)
        load_from(state["averaged"], self._averaged)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It may have been saved on a device that needed none.
            self._scaler.load_state_dict(state["scaler"])
        self._best_weights = state["history"].pop("best_weights")
        self._history, position = History(**state["history"]), Position(**state["position"])
        self._position = position if position.steps else Position()
        say(f"{self._control.title}: resuming after epoch {len(self._history.epochs)}")


def _timed(pairs: Iterator[BatchPair], waits: list[float]) -> Iterator[BatchPair]:
    """Notes how long each step's batches took to come."""
    asked = time.perf_counter()
    for pair in pairs:
        waits.append(time.perf_counter() - asked)
        yield pair
        asked = time.perf_counter()
