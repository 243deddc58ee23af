"""The learner of every torch network: epochs of the loop, until validation stops improving."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from hopmill.progress import say
from trainer.data.inputs import Inputs, InputShape
from trainer.devices import choose_precision
from trainer.models.base import Network
from trainer.settings import LoopSettings
from trainer.training.control import Control
from trainer.training.display import Display
from trainer.training.history import History
from trainer.training.learner import Learner, Weights, load_from
from trainer.training.loop import Loop
from trainer.training.self_training import unlabelled_rows
from trainer.training.training_set import TrainingSet

SAVE_INTERVAL_S = 5.0
MID_EPOCH_SAVE_INTERVAL_S = 60.0

NetworkType = Callable[[Any, InputShape, int], Network]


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
