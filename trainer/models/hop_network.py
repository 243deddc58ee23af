"""What the networks that read hops share: their layers and settings."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.data.hop_inputs import HopSettings
from trainer.data.inputs import InputShape
from trainer.models.base import (
    INITIAL_SCALE,
    Dropout,
    DropoutShare,
    Hidden,
    Network,
    dropout_for,
    widths_around,
)
from trainer.settings import LoopSettings, Range, SearchSpace

LEAST_NODES_FOR_DEPTH = 1000  # With fewer training nodes, another layer only overfits.


class HopNetworkSettings(HopSettings, LoopSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ("batch_size", "hops")

    input_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the features.")
    self_training: float = Field(
        0.0, ge=0, description="The weight of the loss on unlabelled nodes; 0 is off."
    )

    def adapted(self, num_train: int) -> Self:
        # Raw inputs are counts of walks, which are far past float16's range.
        is_raw = self.inputs == "raw" and self.precision == "auto"
        update = {"precision": "float32"} if is_raw else {}
        return super().adapted(num_train).model_copy(update=update)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        space = super().search_space(manifest) | {"input_dropout": Range(0.0, 0.7)}
        for key, least in (("hops", 1), ("label_hops", 0)):
            if getattr(self, key) != 0 and (most := getattr(manifest, key)) > least:
                space[key] = Range(least, most)
        return space


class HopNetwork(Network):
    """Its tensors are the hops, (batch, length, width), and any label hops."""

    def __init__(self, settings: HopNetworkSettings, shape: InputShape, hidden: int = 0) -> None:
        super().__init__()
        self.input_dropout = Dropout(settings.input_dropout)
        self.scoring_batch_size = shape.scoring_batch_size(hidden)


class EncoderSettings(HopNetworkSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ("batch_size", "hidden", "hops")

    hidden: Hidden = 128
    dropout: DropoutShare = None

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        return super().adaptive_defaults(num_train) | {"dropout": dropout_for(num_train)}

    def search_space(self, manifest: Manifest) -> SearchSpace:
        assert self.dropout is not None, "settings must be adapted first"
        low, high = max(self.dropout - 0.3, 0.0), min(self.dropout + 0.2, max(self.dropout, 0.9))
        space: SearchSpace = {"hidden": widths_around(self.hidden), "dropout": Range(low, high)}
        return super().search_space(manifest) | space


class LayeredSettings(EncoderSettings):
    residual_layers: int | None = Field(
        None, ge=0, description="Layers before the classifier. Unset: 1, or 0 with few labels."
    )

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        layers = int(num_train >= LEAST_NODES_FOR_DEPTH)
        return super().adaptive_defaults(num_train) | {"residual_layers": layers}

    def search_space(self, manifest: Manifest) -> SearchSpace:
        most = 2 * (self.residual_layers or 0) + 1
        return super().search_space(manifest) | {"residual_layers": Range(0, most)}


class HopEncoder(nn.Module):
    """h_l = dropout(relu(LayerNorm_l(z_l W_l + b_l))), as (batch, length, hidden)."""

    __call__: Callable[..., Tensor]

    def __init__(self, length: int, width: int, settings: EncoderSettings) -> None:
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
        return self.dropout(active).transpose(0, 1)


class Residual(nn.Module):
    """h + dropout(relu(LayerNorm(h W + b))), whose second term starts small."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        assert settings.dropout is not None, "settings must be adapted first"
        self.linear = nn.Linear(settings.hidden, settings.hidden)
        self.norm = nn.LayerNorm(settings.hidden)
        self.dropout = Dropout(settings.dropout)
        nn.init.constant_(self.norm.weight, INITIAL_SCALE)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.dropout(self.norm(self.linear(h)).relu())


class EncoderNetwork(HopNetwork):
    """outputs = classifier(residual layers(pool(hops) + encode(label hops))).

    The label hops, if any, are encoded side by side as one vector.
    """

    def __init__(self, settings: EncoderSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, settings.hidden)
        self.label_encoder = None
        if shape.label_hops:
            self.label_encoder = HopEncoder(1, shape.label_hops * shape.label_width, settings)
        depth = settings.residual_layers if isinstance(settings, LayeredSettings) else 0
        self.residuals = nn.Sequential(*(Residual(settings) for _ in range(depth or 0)))
        self.classifier = nn.Linear(settings.hidden, num_outputs)

    @abstractmethod
    def pool(self, hops: Tensor) -> Tensor:
        """(batch, length, width) to (batch, hidden)."""

    def embed(self, *tensors: Tensor) -> Tensor:
        pooled = self.pool(tensors[0])
        if self.label_encoder is not None:
            pooled = pooled + self.label_encoder(tensors[1].flatten(1).unsqueeze(1)).squeeze(1)
        embedding: Tensor = self.residuals(pooled)
        return embedding
