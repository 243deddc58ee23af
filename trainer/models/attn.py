"""Neighbor2Seq+Attn.

Liu and Ji, "Neighbor2Seq: Deep Learning on Massive Graphs by Transforming Neighbors to Sequences".
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from trainer.data.inputs import InputShape
from trainer.models.encoder import EncoderNetwork, EncoderSettings, HopEncoder


class AttnSettings(EncoderSettings):
    positional: bool = Field(True, description="Tell the attention each hop's number.")


class Attn(EncoderNetwork):
    """k_l = h_l + position_l; outputs = classifier(sum over l of softmax(k_l . q) k_l)."""

    positions: Tensor

    def __init__(self, settings: AttnSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        positions = sinusoidal_encoding(shape.length, settings.hidden)
        self.register_buffer("positions", positions * settings.positional)
        self.query = nn.Parameter(torch.zeros(settings.hidden))  # All hops start equal.

    def pool(self, hops: Tensor) -> Tensor:
        keys = self._keys(hops)
        return (self._weights(keys).unsqueeze(-1) * keys).sum(dim=1)

    def attention(self, *tensors: Tensor) -> Tensor:
        return self._weights(self._keys(tensors[0]))

    def _keys(self, hops: Tensor) -> Tensor:
        keys: Tensor = self.encoder(self.input_dropout(hops)) + self.positions
        return keys

    def _weights(self, keys: Tensor) -> Tensor:
        # Unscaled, the softmax settles on one hop before the others have learned anything.
        scores: Tensor = keys @ (self.query * len(self.query) ** -0.5)
        return scores.softmax(dim=1)


def sinusoidal_encoding(length: int, width: int) -> Tensor:
    """Column 2i is sin(l / 10000^(2i / width)), and column 2i + 1 its cosine (Vaswani et al.)."""
    columns = torch.arange(width)
    angles = torch.arange(length).unsqueeze(1) / 10_000 ** (columns // 2 * 2 / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())
