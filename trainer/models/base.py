"""What the torch loop needs of a network, and the layers and settings that networks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.data.hop_inputs import HopSettings
from trainer.data.inputs import InputShape
from trainer.metrics import metric_named
from trainer.settings import LoopSettings, ModelSettings, Range, SearchSpace

# LayerNorm cancels the scale of the map before it, so a small start costs nothing, and leaves less
# noise in the weights of features that few training nodes have.
INITIAL_SCALE = 0.1
MAX_HIDDEN = 1_000_000
LEVELS = 1 << 16  # Of one draw for dropout.
LEAST_NODES_FOR_DEPTH = 1000  # With fewer training nodes, another layer only overfits.
# Of the dropout that classes get. It shifts the outputs' scale, which changes no likeliest class.
REGRESSION_DROPOUT_SHARE = 0.25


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


class HiddenSettings(ModelSettings):
    """What every network with hidden layers has."""

    hidden: int = Field(
        128, ge=1, le=MAX_HIDDEN, description="The width of the network's hidden layers."
    )
    dropout: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The dropout rate in the hidden layers. If unset, it is lower for a larger "
        "training set, and for a regression.",
    )

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        dropout = self._dropout_for_classes(num_train)
        if self.metric is not None and metric_named(self.metric).is_of_numbers:
            dropout *= REGRESSION_DROPOUT_SHARE
        return super().adaptive_defaults(num_train) | {"dropout": round(dropout, 2)}

    def _dropout_for_classes(self, num_train: int) -> float:
        """It falls with the training set: from 0.85 at 140 nodes to 0.27 at a million."""
        return round(min(max(0.85 - 0.15 * math.log10(num_train / 140), 0.25), 0.85), 2)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        widths = max(self.hidden // 2, 1), self.hidden, min(2 * self.hidden, MAX_HIDDEN)
        return super().search_space(manifest) | {"hidden": widths}


class Dropout(nn.Dropout):
    """Torch's draws a random number for each value, which on a CPU is a quarter of a step.

    This one cuts each draw into four, so its probability is rounded down to a multiple of 2^-16.
    """

    __call__: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Tensor:
        dropped = int(self.p * LEVELS)
        if input.device.type != "cpu" or not self.training or not dropped:
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape)
        last_dropped = dropped - LEVELS // 2 - 1
        # As 0 or 1. Two passes in place are quicker than a comparison.
        is_kept = levels.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped)
        return input * is_kept.to(input.dtype).mul_(LEVELS / (LEVELS - dropped))


class HopNetworkSettings(HopSettings, LoopSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ("batch_size", "hops")

    input_dropout: float = Field(
        0.0, ge=0, lt=1, description="The dropout rate on the input features."
    )
    self_training: float = Field(
        0.0,
        ge=0,
        description="The weight of an extra loss on unlabelled nodes, whose targets are the "
        "model's own predictions. 0 turns it off.",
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


class EncoderSettings(HiddenSettings, HopNetworkSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ("batch_size", "hidden", "hops")

    def search_space(self, manifest: Manifest) -> SearchSpace:
        assert self.dropout is not None, "settings must be adapted first"
        low, high = max(self.dropout - 0.3, 0.0), min(self.dropout + 0.2, max(self.dropout, 0.9))
        return super().search_space(manifest) | {"dropout": Range(low, high)}


class LayeredSettings(EncoderSettings):
    residual_layers: int | None = Field(
        None,
        ge=0,
        description="The number of residual layers before the last layer. Default: 1, or 0 if "
        "there are few training nodes.",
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

    classifier: nn.Linear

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

    def encode_labels(self, label_hops: Tensor) -> Tensor:
        assert self.label_encoder is not None
        return self.label_encoder(label_hops.flatten(1).unsqueeze(1)).squeeze(1)

    def embed(self, *tensors: Tensor) -> Tensor:
        pooled = self.pool(tensors[0])
        if self.label_encoder is not None:
            pooled = pooled + self.encode_labels(tensors[1])
        embedding: Tensor = self.residuals(pooled)
        return embedding
