"""Solvers for Z = operator(Z) + f, where `operator` is linear and shrinks its input.

The fixed point is the sum of the terms T_0 = f and T_i = operator(T_(i-1)).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]

NEGLIGIBLE = 1e-7  # A term this much smaller than the first is lost in float32.


def terms_to_shrink(contraction: float, factor: float) -> int:
    return math.ceil(math.log(factor) / math.log(contraction))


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
