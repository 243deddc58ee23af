"""Dropout that is quick on a CPU too."""

import torch
from torch import Tensor, nn

LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """Torch's draws a random number for each value, which on a CPU is a quarter of a step.

    This one cuts each draw into four, so its probability is rounded down to a multiple of 2^-16.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or not self.training or not self.p:
            return super().forward(input)
        dropped = int(self.p * LEVELS)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape)
        factors = levels.float().ge_(dropped - LEVELS // 2).mul_(LEVELS / (LEVELS - dropped))
        return input * factors.to(input.dtype)
