"""SEIGNN. Liu et al., "Scalable and Effective Implicit Graph Neural Networks on Large Graphs"."""

import math
from typing import Any, Literal, Self

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Bundle, Manifest
from trainer.batches import Inputs, Rows
from trainer.batches.graph import Adjacency
from trainer.batches.subgraphs import SubgraphBatches
from trainer.config import MAX_HIDDEN, Range, SearchSpace, TrainSettings, around, dropout_for
from trainer.models import solvers
from trainer.models.base import INITIAL_SCALE, Model
from trainer.models.scaling import NodeScaling


class SeignnSettings(TrainSettings):
    learning_rate: float = Field(default=2e-3, gt=0)
    averaging: float = Field(default=0.9, ge=0, lt=1)
    batch_size: int | None = Field(default=1024, ge=1)
    patience: int | None = Field(default=20, ge=1)
    sampler: Literal["ppr", "cluster", "neighbor", "full"] = "ppr"
    fanout: int = Field(default=5, ge=1)
    sampled_hops: int = Field(default=2, ge=1)
    layers: int = Field(default=2, ge=1)
    hidden: int = Field(default=128, ge=1, le=MAX_HIDDEN)
    dropout: float | None = Field(default=None, ge=0, lt=1)
    gamma: float = Field(default=0.8, gt=0, le=0.99)
    norm: Literal["spectral", "frobenius"] = "spectral"
    solver: Literal["stochastic", "neumann", "iterative"] = "stochastic"
    terms: int = Field(default=3, ge=0)
    continuation: float | None = Field(default=None, gt=0, lt=1)
    tolerance: float = Field(default=1e-3, gt=0, lt=1)
    phantom_steps: int = Field(default=5, ge=1)
    damping: float = Field(default=0.5, gt=0, le=1)

    @field_validator("continuation")
    @classmethod
    def _finite_variance(cls, continuation: float | None, info: ValidationInfo) -> float | None:
        least = info.data.get("gamma", 0) ** 2 if info.data.get("norm") == "spectral" else 0
        if continuation is not None and continuation <= least:
            raise ValueError(f"the solver's variance is finite only above gamma^2 = {least:.3g}")
        return continuation

    def adapted(self, num_train: int) -> Self:
        # Less than for the hop models, as it applies after every layer.
        dropout = round(dropout_for(num_train) - 0.1, 2) if self.dropout is None else self.dropout
        # Under the spectral norm, gamma itself is safely above gamma^2.
        continuation = self.continuation or (self.gamma if self.norm == "spectral" else 0.5)
        update = {"dropout": dropout, "continuation": continuation}
        return super().adapted(num_train).model_copy(update=update)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {
            "hidden": around(self.hidden),
            "dropout": Range(0.0, 0.8),
            "layers": Range(1, 3),
        }


class _Spread(torch.autograd.Function):
    """S @ X. On a CPU `embedding_bag` is several times as fast as a sparse tensor's product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, adjacency: Adjacency) -> Tensor:
        ctx.adjacency = adjacency
        return functional.embedding_bag(
            adjacency.indices,
            x.detach().contiguous(),
            adjacency.indptr,
            mode="sum",
            per_sample_weights=adjacency.weights,
            include_last_offset=True,
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return spread(ctx.adjacency, gradients[0]), None  # S is symmetric.


def spread(adjacency: Adjacency, x: Tensor) -> Tensor:
    result: Tensor = _Spread.apply(x, adjacency)  # type: ignore[no-untyped-call]
    return result


class ImplicitLayer(nn.Module):
    """The Z for which Z = gamma S Z g(W) + S X V, where g(W) has a norm of at most 1."""

    def __init__(self, settings: SeignnSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.linear = nn.Linear(width, settings.hidden)
        # Near the identity, information travels far from the start.
        noise = torch.randn(settings.hidden, settings.hidden) / math.sqrt(settings.hidden)
        self.weight = nn.Parameter(torch.eye(settings.hidden) + 0.01 * noise)

    def bounded_weight(self) -> Tensor:
        is_spectral = self.settings.norm == "spectral"
        weight = self.weight if is_spectral else self.weight.T @ self.weight
        # The SVD would raise on NaN. This way the loss shows that training has diverged.
        norm: Tensor = torch.linalg.matrix_norm(
            weight.nan_to_num(0, 0, 0), 2 if is_spectral else "fro"
        )
        return weight / (norm + 1e-12)

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        mapped = self.linear(x).to(self.weight.dtype)
        # Half precision would round away the later terms, and could take the norm past 1.
        with torch.autocast(x.device.type, enabled=False):
            return self._solve(spread(adjacency, mapped), adjacency)

    def _solve(self, f: Tensor, adjacency: Adjacency) -> Tensor:
        settings = self.settings
        weight = settings.gamma * self.bounded_weight()

        def step(z: Tensor) -> Tensor:
            return spread(adjacency, z) @ weight

        most_steps = solvers.steps_to_shrink(settings.gamma, solvers.NEGLIGIBLE)
        with torch.no_grad():
            if settings.solver == "neumann":
                z = solvers.neumann(step, f, settings.terms)
            elif settings.solver == "stochastic" and self.training:
                assert settings.continuation is not None, "settings must be adapted first"
                z = solvers.stochastic(step, f, settings.terms, settings.continuation, most_steps)
            else:
                z = solvers.iterative(step, f, settings.tolerance, most_steps)
        # At the fixed point these steps change nothing. A truncated series was trained with them.
        if self.training or settings.solver == "neumann":
            return solvers.damped(step, f, z, settings.phantom_steps, settings.damping)
        return z


class Seignn(Model):
    """h <- dropout(h + relu(LayerNorm(implicit(h)))) for each layer, then a linear classifier.

    Around the first layer, which changes the width, the residual is a linear map of the features.
    """

    bundle_kind = "subgraphs"
    settings_type = SeignnSettings
    input_settings = ("coarsen.enabled", "ppr.top_k", "ppr.alpha", "ppr.epsilon")
    memory_settings = ("batch_size", "hidden", "layers", "phantom_steps")
    rows_interact = True

    def __init__(self, settings: SeignnSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        assert settings.dropout is not None, "settings must be adapted first"
        assert settings.batch_size is not None
        self.settings, self.inference_batch_size = settings, settings.batch_size
        features, hidden = len(manifest.feature_names), settings.hidden
        widths = [features] + [hidden] * (settings.layers - 1)
        self.scaling = NodeScaling(features, manifest.binary_features)
        self.shortcut = nn.Linear(features, hidden)
        self.layers = nn.ModuleList(ImplicitLayer(settings, width) for width in widths)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in widths)
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(hidden, len(manifest.classes))
        self._start_simple()

    @classmethod
    def memory_advice(cls, settings: TrainSettings, device: torch.device) -> str:
        assert isinstance(settings, SeignnSettings)
        by_sampler = {
            "cluster": " A batch holds at least one whole part: raise partition.parts.",
            "neighbor": " A batch also grows with fanout and sampled_hops.",
            "full": " With sampler=full a batch is the whole graph: use another.",
        }
        return super().memory_advice(settings, device) + by_sampler.get(settings.sampler, "")

    @torch.no_grad()
    def _start_simple(self) -> None:
        """With few labels, a start close to one layer of plain smoothing generalises best."""
        for name, parameter in self.named_parameters():
            if name.startswith(("shortcut.", "layers.0.linear.")):
                parameter.mul_(INITIAL_SCALE)
        for layer, norm in zip(self.layers[1:], self.norms[1:], strict=True):
            nn.init.eye_(layer.get_parameter("linear.weight"))
            nn.init.zeros_(layer.get_parameter("linear.bias"))
            nn.init.constant_(norm.get_parameter("weight"), INITIAL_SCALE)

    def batches(self, bundle: Bundle, reused: Rows | None = None) -> SubgraphBatches:
        settings = self.settings
        fanouts = (settings.fanout,) * settings.sampled_hops
        return SubgraphBatches(
            bundle, self.prepare, self.device, settings.sampler, fanouts, settings.loading
        )

    def fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        self.scaling.measure(bundle.array("features"))

    def prepare(self, *stored: Tensor) -> Inputs:
        features, is_coarse, *targets_and_adjacency = stored
        return self.scaling(self.in_own_order(features), is_coarse), *targets_and_adjacency

    def embed(self, *inputs: Tensor) -> Tensor:
        x, targets, *csr = inputs
        adjacency = Adjacency(*csr)
        h: Tensor = self.shortcut(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = h = self.dropout(h + norm(layer(x, adjacency)).relu())
        return h[targets]
