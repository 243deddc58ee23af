"""Neighbor2Seq+Attn."""

import torch
from torch import Tensor, nn

from trainer.bundle import Manifest
from trainer.models.sequence import SequenceModel, SequenceSettings


class AttnSettings(SequenceSettings):
    positional: bool = True


class Attn(SequenceModel):
    """k_l = h_l + position_l; logits = classifier(sum over l of softmax(k_l . q) k_l)."""

    settings_type = AttnSettings
    positions: Tensor

    def __init__(self, settings: AttnSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        positions = sinusoidal_encoding(self.hops + 1, settings.hidden)
        self.register_buffer("positions", positions * settings.positional)
        self.query = nn.Parameter(torch.zeros(settings.hidden))  # All hops start equal.

    def embed(self, *inputs: Tensor) -> Tensor:
        keys: Tensor = self.encode(*inputs) + self.positions
        # Unscaled, the softmax settles on one hop before the others have learned anything.
        query = self.query * len(self.query) ** -0.5
        weights: Tensor = (keys @ query).softmax(dim=1)  # (batch, hops + 1)
        return (weights.unsqueeze(-1) * keys).sum(dim=1)


def sinusoidal_encoding(length: int, width: int) -> Tensor:
    """Column 2i is sin(l / 10000^(2i / width)), and column 2i + 1 its cosine (Vaswani et al.)."""
    columns = torch.arange(width)
    angles = torch.arange(length).unsqueeze(1) / 10_000 ** (columns // 2 * 2 / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())
