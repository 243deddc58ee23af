"""SEIGNN. Liu et al., "Scalable and Effective Implicit Graph Neural Networks on Large Graphs"."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor, nn

from hopmill.bundle import Manifest
from trainer.data.inputs import InputShape
from trainer.data.subgraph_inputs import SubgraphSettings
from trainer.models import solvers
from trainer.models.adjacency import Adjacency, spread
from trainer.models.base import INITIAL_SCALE, Dropout, HiddenSettings, Network
from trainer.settings import Defaults, LoopSettings, Range, SearchSpace

NEGLIGIBLE = 1e-7  # A term this much smaller than the first is lost in float32.
MOST_MIXED_GAMMA = 0.95  # Above it, the series magnifies the rounding of bfloat16 too much.
# Coarse nodes blur a node's own neighbourhood, so they start faint and must earn more.
FIRST_TRUST = 0.1
LEAST_TRUST = 1e-6  # At 0 it would have no gradient.
TRUST_GAIN = 10.0  # Adam moves a number by about the learning rate a step, too slowly for this one.


def _decay(solver: str | None, gamma: float) -> float:
    return solvers.chebyshev_decay(gamma) if solver == "chebyshev" else gamma


class SeignnSettings(HiddenSettings, SubgraphSettings, LoopSettings):
    MEMORY_SETTINGS = ("batch_size", "hidden", "layers", "gamma")
    DEFAULTS: ClassVar[Defaults] = {
        "learning_rate": 2e-3,
        "averaging": 0.9,
        "batch_size": 1024,
        "patience": 20,
    }

    layers: int = Field(2, ge=1, description="The number of implicit layers.")
    gamma: float = Field(
        0.8,
        gt=0,
        le=0.99,
        description="The fraction of a signal that survives each hop. A larger one reaches "
        "further.",
    )
    norm: Literal["spectral", "frobenius"] = Field(
        "spectral",
        description="The norm that a layer's weight matrix is divided by: `spectral`, or "
        "`frobenius` as in the paper.",
    )
    coarse_trust: Annotated[float, Field(ge=LEAST_TRUST, le=1)] | Literal["learned"] = Field(
        "learned",
        description="The weight of a coarse node relative to a real one: `learned`, or a "
        "number up to 1. The paper uses 1.",
    )
    solver: Literal["chebyshev", "stochastic", "neumann", "iterative"] = Field(
        "chebyshev",
        description="How a layer's fixed point is found: `chebyshev`, or the paper's `stochastic`, "
        "`neumann` or `iterative`.",
    )
    terms: int = Field(
        3,
        ge=0,
        description="The number of terms of the solver's series, after the first, that are always "
        "computed.",
    )
    continuation: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The probability that the solver computes each further term. If unset, it "
        "is chosen to suit the solver.",
    )
    tolerance: float = Field(
        1e-3,
        gt=0,
        lt=1,
        description="The solver stops when the relative change in its result falls below this.",
    )
    phantom_steps: int = Field(
        5,
        ge=1,
        description="The number of damped iterations that the gradient passes through. Only "
        "the paper's solvers use them.",
    )
    damping: float = Field(
        0.5,
        gt=0,
        le=1,
        description="The step size of the damped iterations that phantom_steps counts.",
    )

    @field_validator("continuation")
    @classmethod
    def _finite_variance(cls, continuation: float | None, info: ValidationInfo) -> float | None:
        decay = _decay(info.data.get("solver"), info.data.get("gamma", 0))
        least = decay**2 if info.data.get("norm") == "spectral" else 0
        if continuation is not None and continuation <= least:
            raise ValueError(
                f"with this gamma, the solver's variance is too large up to {least:.3g}"
            )
        return continuation

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        # The rate at which the terms shrink is safely above its square.
        continuation = _decay(self.solver, self.gamma) if self.norm == "spectral" else 0.5
        return super().adaptive_defaults(num_train) | {"continuation": float(f"{continuation:.6g}")}

    def is_mixed_on_cpu(self) -> bool:
        return super().is_mixed_on_cpu() and self.gamma <= MOST_MIXED_GAMMA

    def _dropout_for_classes(self, num_train: int) -> float:
        """Less than for the hop models, as it applies after every layer."""
        return super()._dropout_for_classes(num_train) - 0.1

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {"dropout": Range(0.0, 0.8), "layers": Range(1, 3)}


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
        if self.settings.norm == "spectral":
            return self.weight / solvers.spectral_norm(self.weight)
        weight = self.weight.T @ self.weight
        norm: Tensor = torch.linalg.matrix_norm(weight)
        return weight / (norm + 1e-12)

    def forward(self, x: Tensor, adjacency: Adjacency, rows: Tensor | None = None) -> Tensor:
        """These rows of Z, or all."""
        mapped = self.linear(x)
        # Half precision could take the norm past 1.
        with torch.autocast(x.device.type, enabled=False):
            weight = self.settings.gamma * self.bounded_weight()
            if self.settings.solver == "chebyshev":
                return self._by_chebyshev(mapped, adjacency.to(mapped.dtype), weight, rows)
            z = self._as_the_paper(spread(adjacency, mapped.to(weight.dtype)), adjacency, weight)
            return z if rows is None else z[rows]

    def _by_chebyshev(
        self, mapped: Tensor, adjacency: Adjacency, weight: Tensor, rows: Tensor | None
    ) -> Tensor:
        settings = self.settings
        decay = solvers.chebyshev_decay(settings.gamma)
        most = solvers.terms_until(max(settings.tolerance, NEGLIGIBLE), decay)
        factors = self._drawn_factors(most) if self.training else [1.0] * most
        maps = [each.to(mapped.dtype) for each in solvers.chebyshev_maps(weight, factors, most)]
        return solvers.chebyshev(adjacency, spread(adjacency, mapped), maps, rows)

    def _as_the_paper(self, f: Tensor, adjacency: Adjacency, weight: Tensor) -> Tensor:
        settings = self.settings

        def operator(z: Tensor) -> Tensor:
            return spread(adjacency, z) @ weight

        most = solvers.terms_until(NEGLIGIBLE, settings.gamma)
        with torch.no_grad():
            if settings.solver == "neumann":
                z = solvers.series(operator, f, [1.0] * settings.terms)
            elif settings.solver == "stochastic" and self.training:
                z = solvers.series(operator, f, self._drawn_factors(most))
            else:
                z = solvers.iterative(operator, f, settings.tolerance, most)
        # At the fixed point damping changes nothing. A truncated series was trained with it.
        if self.training or settings.solver == "neumann":
            return solvers.damped(operator, f, z, settings.phantom_steps, settings.damping)
        return z

    def _drawn_factors(self, most_terms: int) -> list[float]:
        assert self.settings.continuation is not None, "settings must be adapted first"
        return solvers.drawn_factors(self.settings.terms, self.settings.continuation, most_terms)


class Seignn(Network):
    """h <- dropout(h + relu(LayerNorm(implicit(h)))) for each layer, then a linear classifier.

    Around the first layer, which changes the width, the residual is a linear map of the features.
    """

    classifier: nn.Linear

    def __init__(self, settings: SeignnSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__()
        assert settings.dropout is not None, "settings must be adapted first"
        assert settings.batch_size is not None
        self.scoring_batch_size = settings.batch_size  # So subgraphs are as large as in training.
        features, hidden = shape.width, settings.hidden
        widths = [features] + [hidden] * (settings.layers - 1)
        self.shortcut = nn.Linear(features, hidden)
        self.layers = nn.ModuleList(ImplicitLayer(settings, width) for width in widths)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in widths)
        self.dropout = Dropout(settings.dropout)
        self.classifier = nn.Linear(hidden, num_outputs)
        self._fixed_trust = None if settings.coarse_trust == "learned" else settings.coarse_trust
        if self._fixed_trust is None:
            self.trust_shift = nn.Parameter(torch.zeros(()))
        self._start_simple()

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

    def trust(self) -> Tensor:
        """How much a coarse node counts, beside a real one."""
        if self._fixed_trust is not None:
            return self.classifier.weight.new_full((), self._fixed_trust)
        first_odds = math.log(FIRST_TRUST / (1 - FIRST_TRUST))
        return torch.sigmoid(first_odds + TRUST_GAIN * self.trust_shift).clamp(min=LEAST_TRUST)

    def embed(self, *tensors: Tensor) -> Tensor:
        x, is_coarse, targets, indptr, indices = tensors
        adjacency = Adjacency.of(indptr, indices, is_coarse, self.trust())
        # Of the last layer, only the targets' rows are read.
        rows_read = [*[None] * (len(self.layers) - 1), targets]
        h: Tensor = self.shortcut(x)
        for layer, norm, rows in zip(self.layers, self.norms, rows_read, strict=True):
            residual = h if rows is None else h.index_select(0, rows)
            x = h = self.dropout(residual + norm(layer(x, adjacency, rows)).relu())
        return h
