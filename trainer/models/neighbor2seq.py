"""Neighbor2Seq+Conv and Neighbor2Seq+Attn.

Liu and Ji, "Neighbor2Seq: Deep Learning on Massive Graphs by Transforming Neighbors to Sequences".
"""

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from hopmill.bundle import Manifest
from trainer.data.inputs import InputShape
from trainer.models.base import EncoderNetwork, EncoderSettings, HopEncoder
from trainer.settings import SearchSpace


class ConvSettings(EncoderSettings):
    kernel_size: int = Field(5, ge=1, description="How many hops a convolution spans. It is odd.")

    @field_validator("kernel_size")
    @classmethod
    def _odd(cls, kernel_size: int) -> int:
        if kernel_size % 2 == 0:
            raise ValueError("it must be odd, to have a middle")
        return kernel_size

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {"kernel_size": (3, 5, 7)}


class NearIdentityConv(nn.Conv1d):
    """A convolution whose kernel is the identity plus GAIN times its weights, which start at zero.

    It can learn any kernel, but leaves the identity slowly. With few labels the model then stays
    close to a plain mean of the hops, which generalises better than a random start.
    """

    GAIN = 0.1

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input), alpha=self.GAIN)


class Conv(EncoderNetwork):
    """outputs = classifier(mean over l of conv(relu(conv(h)))_l), convolving along the hops."""

    def __init__(self, settings: ConvSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        hidden, kernel_size = settings.hidden, settings.kernel_size
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        self.convolutions = nn.Sequential(
            NearIdentityConv(hidden, kernel_size), nn.ReLU(), NearIdentityConv(hidden, kernel_size)
        )

    def pool(self, hops: Tensor) -> Tensor:
        channels = self.encoder(self.input_dropout(hops)).transpose(1, 2)  # (batch, hidden, length)
        return torch.mean(self.convolutions(channels), dim=2)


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
        keys = self.encoder(self.input_dropout(hops)) + self.positions
        return (self._weights(keys).unsqueeze(-1) * keys).sum(dim=1)

    def attention(self, *tensors: Tensor) -> Tensor:
        return self._weights(self.encoder(tensors[0]) + self.positions)

    def _weights(self, keys: Tensor) -> Tensor:
        # Unscaled, the softmax settles on one hop before the others have learned anything.
        return torch.softmax(keys @ (self.query * len(self.query) ** -0.5), dim=1)


def sinusoidal_encoding(length: int, width: int) -> Tensor:
    """Column 2i is sin(l / 10000^(2i / width)), and column 2i + 1 its cosine (Vaswani et al.)."""
    columns = torch.arange(width)
    angles = torch.arange(length).unsqueeze(1) / 10_000 ** (columns // 2 * 2 / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())
