"""Layers that several models of a hops bundle share."""

import math
from abc import abstractmethod
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.config import Range, SearchSpace
from trainer.models.base import INITIAL_SCALE
from trainer.models.dropout import Dropout
from trainer.models.hop_model import HopModel, NetworkSettings

LEAST_NODES_FOR_DEPTH = 1000  # With fewer training nodes, another layer only overfits.


class LayeredSettings(NetworkSettings):
    residual_layers: int | None = Field(default=None, ge=0)

    def adapted(self, num_train: int) -> Self:
        given = self.residual_layers
        layers = int(num_train >= LEAST_NODES_FOR_DEPTH) if given is None else given
        return super().adapted(num_train).model_copy(update={"residual_layers": layers})

    def search_space(self, manifest: Manifest) -> SearchSpace:
        most = 2 * (self.residual_layers or 0) + 1
        return super().search_space(manifest) | {"residual_layers": Range(0, most)}


class HopEncoder(nn.Module):
    """h_l = dropout(relu(LayerNorm_l(z_l W_l + b_l))), as (batch, length, hidden)."""

    def __init__(self, length: int, width: int, settings: NetworkSettings) -> None:
        super().__init__()
        assert settings.dropout is not None, "settings must be adapted first"
        # One tensor for all hops' linear maps makes them a single batched product.
        bound, hidden = INITIAL_SCALE / math.sqrt(width), settings.hidden
        self.weight = nn.Parameter(torch.empty(length, width, hidden).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(length, 1, hidden).uniform_(-bound, bound))
        self.norm_gain = nn.Parameter(torch.ones(length, 1, hidden))
        self.norm_bias = nn.Parameter(torch.zeros(length, 1, hidden))
        self.dropout = Dropout(settings.dropout)

    def forward(self, hops: Tensor) -> Tensor:
        mapped = torch.baddbmm(self.bias, hops.transpose(0, 1), self.weight)
        normal = functional.layer_norm(mapped, mapped.shape[-1:])
        active = torch.addcmul(self.norm_bias, normal, self.norm_gain).relu_()
        encoded: Tensor = self.dropout(active)
        return encoded.transpose(0, 1)


class Residual(nn.Module):
    """h + dropout(relu(LayerNorm(h W + b))), whose second term starts small."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        assert settings.dropout is not None, "settings must be adapted first"
        self.linear = nn.Linear(settings.hidden, settings.hidden)
        self.norm = nn.LayerNorm(settings.hidden)
        self.dropout = Dropout(settings.dropout)
        nn.init.constant_(self.norm.weight, INITIAL_SCALE)

    def forward(self, h: Tensor) -> Tensor:
        change: Tensor = self.dropout(self.norm(self.linear(h)).relu())
        return h + change


class Network(HopModel):
    """logits = classifier(residual layers(pool(hops) + encode(label hops))).

    The label hops, if any, are encoded side by side as one vector.
    """

    def __init__(self, settings: NetworkSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.label_encoder = None
        if self.label_hops:
            self.label_encoder = HopEncoder(1, self.label_hops * self.label_width, settings)
        depth = settings.residual_layers if isinstance(settings, LayeredSettings) else 0
        self.residuals = nn.Sequential(*(Residual(settings) for _ in range(depth or 0)))
        self.classifier = nn.Linear(settings.hidden, len(manifest.classes))

    @abstractmethod
    def pool(self, hops: Tensor) -> Tensor:
        """(batch, length, width) to (batch, hidden)."""

    def embed(self, *inputs: Tensor) -> Tensor:
        pooled = self.pool(inputs[0])
        if self.label_encoder is not None:
            pooled = pooled + self.label_encoder(inputs[1].flatten(1).unsqueeze(1)).squeeze(1)
        embedding: Tensor = self.residuals(pooled)
        return embedding
