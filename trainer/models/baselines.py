"""The other networks that read hops.

SGC: Wu et al. 2019, "Simplifying Graph Convolutional Networks".
SIGN: Frasca et al. 2020, "SIGN: Scalable Inception Graph Neural Networks".
GAMLP: Zhang et al. 2022, "Graph Attention Multi-Layer Perceptron".
"""

from typing import ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from trainer.data.inputs import InputShape
from trainer.models.base import (
    EncoderNetwork,
    HopEncoder,
    HopNetwork,
    HopNetworkSettings,
    LayeredSettings,
)
from trainer.settings import Defaults

ATTENTION_WIDTH = 16


class MlpSettings(LayeredSettings):
    MEMORY_SETTINGS = ("batch_size", "hidden")
    DEFAULTS: ClassVar[Defaults] = {"label_hops": 0}

    hops: int | None = Field(
        0, description="The last hop to use. It is always 0, because this model ignores the graph."
    )

    @field_validator("hops")
    @classmethod
    def _none(cls, hops: int | None) -> int:
        if hops:
            raise ValueError("mlp reads hop 0 alone")
        return 0


class Mlp(EncoderNetwork):
    """outputs = classifier(residual layers(encode(z_0))): what is learned without the graph."""

    def __init__(self, settings: MlpSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(1, shape.width, settings)

    def pool(self, hops: Tensor) -> Tensor:
        return self.encoder(self.input_dropout(hops)).squeeze(1)


class SgcSettings(HopNetworkSettings):
    MEMORY_SETTINGS = ("batch_size",)
    ONLY_LAST_HOP = True
    DEFAULTS: ClassVar[Defaults] = {"label_hops": 0, "learning_rate": 1e-2}

    def is_mixed_on_cpu(self) -> bool:
        """One small product gains nothing, and with no dropout its rounding would show."""
        return False


class Sgc(HopNetwork):
    """outputs = z_L W + b: one linear layer on the last hop, and on any label hops."""

    def __init__(self, settings: SgcSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape)
        width = shape.width + shape.label_hops * shape.label_width
        self.classifier = nn.Linear(width, num_outputs)
        for parameter in self.classifier.parameters():  # The loss is convex: no tie needs breaking.
            nn.init.zeros_(parameter)

    def embed(self, *tensors: Tensor) -> Tensor:
        hop, *label_hops = (x.flatten(1) for x in tensors)
        return torch.cat([self.input_dropout(hop), *label_hops], dim=1)


class Sign(EncoderNetwork):
    """outputs = classifier(residual layers(encode([h_0, ..., h_L]))), where h_l = encode_l(z_l)."""

    def __init__(self, settings: LayeredSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        self.joint = HopEncoder(1, shape.length * settings.hidden, settings)

    def pool(self, hops: Tensor) -> Tensor:
        side_by_side = self.encoder(self.input_dropout(hops)).flatten(1)
        return self.joint(side_by_side.unsqueeze(1)).squeeze(1)


class Gamlp(EncoderNetwork):
    """outputs = classifier(residual layers(encode(sum over l of w_l z_l))).

    Each node has its own w = softmax(u . tanh(z_l A + r B) + c_l), where r is the mean of its hops.
    The hops are mixed before the first layer, so that its size does not grow with their number.
    """

    def __init__(self, settings: LayeredSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.key_and_reference = nn.Linear(shape.width, 2 * ATTENTION_WIDTH)
        self.query = nn.Parameter(torch.zeros(ATTENTION_WIDTH))  # All hops start equal.
        self.hop_bias = nn.Parameter(torch.zeros(shape.length))
        self.encoder = HopEncoder(1, shape.width, settings)

    def attention(self, *tensors: Tensor) -> Tensor:
        by_hop, reference = self.key_and_reference(tensors[0]).chunk(2, dim=-1)
        keys: Tensor = by_hop + reference.mean(dim=1, keepdim=True)
        return (keys.tanh() @ self.query + self.hop_bias).softmax(dim=1)

    def pool(self, hops: Tensor) -> Tensor:
        mixed = self.attention(hops).unsqueeze(1) @ hops
        return self.encoder(self.input_dropout(mixed)).squeeze(1)
