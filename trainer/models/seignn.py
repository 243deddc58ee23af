"""SEIGNN. Liu et al., "Scalable and Effective Implicit Graph Neural Networks on Large Graphs".

Its solvers find Z = operator(Z) + f, where `operator` is linear and shrinks its input. That fixed
point is the sum of the terms T_0 = f and T_i = operator(T_(i-1)).
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.data.graph import Adjacency
from trainer.data.inputs import InputShape
from trainer.data.subgraph_inputs import SubgraphSettings
from trainer.models.base import INITIAL_SCALE, HiddenSettings, Network
from trainer.settings import Defaults, LoopSettings, Range, SearchSpace

LinearMap = Callable[[Tensor], Tensor]

NEGLIGIBLE = 1e-7  # A term this much smaller than the first is lost in float32.


class SeignnSettings(HiddenSettings, SubgraphSettings, LoopSettings):
    MEMORY_SETTINGS = ("batch_size", "hidden", "layers", "phantom_steps")
    DEFAULTS: ClassVar[Defaults] = {
        "learning_rate": 2e-3,
        "averaging": 0.9,
        "batch_size": 1024,
        "patience": 20,
    }

    layers: int = Field(2, ge=1, description="The number of implicit layers.")
    gamma: float = Field(0.8, gt=0, le=0.99, description="How much of a signal survives each hop.")
    norm: Literal["spectral", "frobenius"] = Field(
        "spectral", description="What bounds a layer's weight: spectral, or the paper's frobenius."
    )
    solver: Literal["stochastic", "neumann", "iterative"] = Field(
        "stochastic", description="How a fixed point is found: stochastic, neumann or iterative."
    )
    terms: int = Field(3, ge=0, description="Terms after the first that the series always has.")
    continuation: float | None = Field(
        None, gt=0, lt=1, description="The chance of each further term. Unset, it suits the norm."
    )
    tolerance: float = Field(1e-3, gt=0, lt=1, description="The relative change that ends a solve.")
    phantom_steps: int = Field(5, ge=1, description="Damped iterations that carry the gradient.")
    damping: float = Field(0.5, gt=0, le=1, description="How far each of those iterations moves.")

    @field_validator("continuation")
    @classmethod
    def _finite_variance(cls, continuation: float | None, info: ValidationInfo) -> float | None:
        least = info.data.get("gamma", 0) ** 2 if info.data.get("norm") == "spectral" else 0
        if continuation is not None and continuation <= least:
            raise ValueError(f"the solver's variance is finite only above gamma^2 = {least:.3g}")
        return continuation

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        # Under the spectral norm, gamma itself is safely above gamma^2.
        continuation = self.gamma if self.norm == "spectral" else 0.5
        return super().adaptive_defaults(num_train) | {"continuation": continuation}

    def _dropout_for_classes(self, num_train: int) -> float:
        """Less than for the hop models, as it applies after every layer."""
        return super()._dropout_for_classes(num_train) - 0.1

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {"dropout": Range(0.0, 0.8), "layers": Range(1, 3)}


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
        finite = weight.nan_to_num(0, 0, 0)
        norm: Tensor = torch.linalg.matrix_norm(finite, 2 if is_spectral else "fro")
        return weight / (norm + 1e-12)

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        mapped = self.linear(x).to(self.weight.dtype)
        # Half precision would round away the later terms, and could take the norm past 1.
        with torch.autocast(x.device.type, enabled=False):
            return self._solve(spread(adjacency, mapped), adjacency)

    def _solve(self, f: Tensor, adjacency: Adjacency) -> Tensor:
        settings = self.settings
        weight = settings.gamma * self.bounded_weight()

        def operator(z: Tensor) -> Tensor:
            return spread(adjacency, z) @ weight

        most_terms = math.ceil(math.log(NEGLIGIBLE) / math.log(settings.gamma))
        with torch.no_grad():
            if settings.solver == "neumann":
                z = neumann(operator, f, settings.terms)
            elif settings.solver == "stochastic" and self.training:
                assert settings.continuation is not None, "settings must be adapted first"
                z = stochastic(operator, f, settings.terms, settings.continuation, most_terms)
            else:
                z = iterative(operator, f, settings.tolerance, most_terms)
        # At the fixed point damping changes nothing. A truncated series was trained with it.
        if self.training or settings.solver == "neumann":
            return damped(operator, f, z, settings.phantom_steps, settings.damping)
        return z


class Seignn(Network):
    """h <- dropout(h + relu(LayerNorm(implicit(h)))) for each layer, then a linear classifier.

    Around the first layer, which changes the width, the residual is a linear map of the features.
    """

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
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(hidden, num_outputs)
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

    def embed(self, *tensors: Tensor) -> Tensor:
        x, targets, *csr = tensors
        adjacency = Adjacency(*csr)
        h: Tensor = self.shortcut(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = h = self.dropout(h + norm(layer(x, adjacency)).relu())
        return h[targets]


def iterative(operator: LinearMap, f: Tensor, tolerance: float, most_terms: int) -> Tensor:
    """Repeat the equation until it changes Z by less than `tolerance`, relative to Z."""
    z, term = f.clone(), f
    for _ in range(most_terms):
        term = operator(term)
        z += term
        if term.norm() <= tolerance * z.norm():
            break
    return z


def neumann(operator: LinearMap, f: Tensor, terms: int) -> Tensor:
    """T_0 + ... + T_terms."""
    return stochastic(operator, f, terms, continuation=1.0, most_terms=terms)


def stochastic(
    operator: LinearMap, f: Tensor, terms: int, continuation: float, most_terms: int
) -> Tensor:
    """The truncated series, and then each next term with probability `continuation`.

    A term is divided by the chance of getting to it, so the mean is the fixed point itself. The
    variance is finite if `continuation` is above the square of the operator's norm.
    """
    z, term = f.clone(), f
    for index in range(1, most_terms + 1):
        if index > terms and torch.rand(()) >= continuation:
            break
        term = operator(term)
        z.add_(term, alpha=continuation ** -max(index - terms, 0))
    return z


def damped(operator: LinearMap, f: Tensor, z: Tensor, iterations: int, damping: float) -> Tensor:
    """Z <- (1 - damping) Z + damping (operator(Z) + f), a few times.

    From a solution found without autograd, the gradient of these iterations alone is the phantom
    gradient (Geng et al. 2021). Its memory does not grow with the solver's terms.
    """
    for _ in range(iterations):
        z = torch.lerp(z, operator(z) + f, damping)
    return z
