"""The first layer of every Neighbor2Seq model.

Liu and Ji, "Neighbor2Seq: Deep Learning on Massive Graphs by Transforming Neighbors to Sequences".
"""

import math
from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from hopmill.errors import InputError
from trainer.batches import Rows
from trainer.batches.hops import HopBatches
from trainer.bundle import Bundle, Manifest
from trainer.config import TrainSettings, dropout_for
from trainer.models.base import INITIAL_SCALE, Model
from trainer.models.scaling import FIT_BATCH_SIZE, HopScaling


class SequenceSettings(TrainSettings):
    hops: int | None = Field(default=None, ge=0)
    inputs: Literal["scaled", "raw"] = "scaled"
    hidden: int = Field(default=128, ge=1)
    dropout: float | None = Field(default=None, ge=0, lt=1)
    input_dropout: float = Field(default=0.0, ge=0, lt=1)

    def adapted(self, num_train: int) -> Self:
        dropout = dropout_for(num_train) if self.dropout is None else self.dropout
        return super().adapted(num_train).model_copy(update={"dropout": dropout})


class SequenceModel(Model):
    """A model that reads a node as the sequence of its hops."""

    bundle_kind = "hops"
    input_settings = ("csr.direction", "neighbor2seq.operator", "neighbor2seq.self_loops")

    def __init__(self, settings: SequenceSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        stored_hops = manifest.settings["neighbor2seq.hops"]
        self.hops: int = stored_hops if settings.hops is None else settings.hops
        if self.hops > stored_hops:
            raise InputError(
                f"hops is {self.hops}, and the bundle holds only {stored_hops}. Lower it, or "
                f"repeat `pipeline run` with --set neighbor2seq.hops={self.hops}."
            )
        length, width = self.hops + 1, len(manifest.feature_names)
        self.scaling = None
        if settings.inputs == "scaled":
            self.scaling = HopScaling(length, width, manifest.binary_features)
            width += 1
        # One tensor for all hops' linear maps makes them a single batched product.
        bound = INITIAL_SCALE / math.sqrt(width)
        self.weight = nn.Parameter(torch.empty(length, width, settings.hidden))
        self.bias = nn.Parameter(torch.empty(length, settings.hidden))
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)
        self.norm_gain = nn.Parameter(torch.ones(length, settings.hidden))
        self.norm_bias = nn.Parameter(torch.zeros(length, settings.hidden))
        self.input_dropout = nn.Dropout(settings.input_dropout)
        assert settings.dropout is not None, "settings must be adapted first"
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(settings.hidden, len(manifest.classes))

    def batches(self, bundle: Bundle) -> HopBatches:
        return HopBatches(bundle, self.hops)

    def fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        if self.scaling is not None:
            self.scaling.fit(self.batches(bundle)(train_rows, FIT_BATCH_SIZE))

    def input_differences(self, trained_on: Manifest, offered: Manifest) -> list[str]:
        differences = super().input_differences(trained_on, offered)
        if not differences and (hops := offered.settings["neighbor2seq.hops"]) < self.hops:
            return [f"neighbor2seq.hops is {hops}, and the model reads {self.hops}"]
        return differences

    def encode(self, hops: Tensor, mass: Tensor) -> Tensor:
        """h_l = dropout(relu(LayerNorm_l(z_l W_l + b_l))), as (batch, hops + 1, hidden)."""
        inputs = self.input_dropout(hops if self.scaling is None else self.scaling(hops, mass))
        mapped = torch.einsum("blf,lfh->blh", inputs, self.weight) + self.bias
        normal = functional.layer_norm(mapped, mapped.shape[-1:]) * self.norm_gain + self.norm_bias
        encoded: Tensor = self.dropout(normal.relu())
        return encoded
