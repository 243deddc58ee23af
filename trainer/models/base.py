"""What the torch loop needs of a network, and what several networks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

# LayerNorm cancels the scale of the map before it, so a small start costs nothing, and leaves less
# noise in the weights of features that few training nodes have.
INITIAL_SCALE = 0.1
MAX_HIDDEN = 1_000_000

Hidden = Annotated[int, Field(ge=1, le=MAX_HIDDEN, description="The width of the layers.")]
DropoutShare = Annotated[
    float | None,
    Field(ge=0, lt=1, description="The layers' dropout. Unset, it falls with more training nodes."),
]
LEVELS = 1 << 16  # Of one draw for dropout.


class Network(nn.Module, ABC):
    """Maps a batch's tensors to outputs, (batch, num_outputs).

    A network is made as `Network(settings, input_shape, num_outputs)`, with adapted settings.
    """

    classifier: Callable[[Tensor], Tensor]
    scoring_batch_size: int

    @abstractmethod
    def embed(self, *tensors: Tensor) -> Tensor:
        """The classifier's input, (batch, width)."""

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.classifier(self.embed(*tensors))

    def attention(self, *tensors: Tensor) -> Tensor | None:
        """The weight that each node gives each hop, (batch, length), if the network has one."""
        return None


def widths_around(width: int) -> tuple[int, ...]:
    return max(width // 2, 1), width, min(2 * width, MAX_HIDDEN)


def dropout_for(num_train: int) -> float:
    """Falls with the training set: from 0.85 at 140 nodes to 0.27 at a million."""
    return round(min(max(0.85 - 0.15 * math.log10(num_train / 140), 0.25), 0.85), 2)


class Dropout(nn.Dropout):
    """Torch's draws a random number for each value, which on a CPU is a quarter of a step.

    This one cuts each draw into four, so its probability is rounded down to a multiple of 2^-16.
    """

    __call__: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or not self.training or not self.p:
            return super().forward(input)
        dropped = int(self.p * LEVELS)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape)
        factors = levels.float().ge_(dropped - LEVELS // 2).mul_(LEVELS / (LEVELS - dropped))
        return input * factors.to(input.dtype)
