"""Ways to find the Z for which Z = S Z W + F, where S is symmetric with a norm of at most 1.

The paper's solvers take the operator Z -> S Z W, and add up the terms T_0 = F and
T_i = operator(T_(i-1)). `chebyshev` adds up another series, whose terms shrink faster.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from trainer.models.adjacency import Adjacency, spread

LinearMap = Callable[[Tensor], Tensor]

SQUARINGS = 20  # So many give the norm to float32's precision, however close its rivals are.


def spectral_norm(matrix: Tensor) -> Tensor:
    """By power iteration, as an SVD would make the host wait for a GPU.

    A layer's weight is near the identity, where iterating on a vector takes thousands of steps.
    Squaring the matrix doubles the steps each time, and needs no vector kept between batches.
    """
    gram = matrix.T @ matrix
    power = gram.detach() / gram.detach().trace()
    for _ in range(SQUARINGS):
        power = power @ power
        power /= power.trace()
    return (power * gram).sum().sqrt()


def terms_until(size: float, decay: float) -> int:
    """How many terms after the first it takes to get down to this size."""
    return math.ceil(math.log(size) / math.log(decay))


def drawn_factors(terms: int, continuation: float, most_terms: int) -> list[float]:
    """For the terms after the first: 1 for each of `terms`, and then each next one by chance.

    A term is divided by the chance of getting to it, so the mean is the whole series. The variance
    is finite if `continuation` is above the square of the rate at which the terms shrink.
    """
    factors = [1.0] * min(terms, most_terms)
    while len(factors) < most_terms and torch.rand(()) < continuation:
        factors.append(continuation ** (terms - len(factors) - 1))
    return factors


def chebyshev_decay(gamma: float) -> float:
    """The rate at which `chebyshev`'s terms shrink, if gamma bounds the norm of W."""
    return gamma / (1 + math.sqrt(1 - gamma**2))


def chebyshev_maps(weight: Tensor, factors: Sequence[float], iterations: int) -> list[Tensor]:
    """The C_k of Z = sum over k of P_k(S) F C_k, where P_k is the k-th Chebyshev polynomial.

    For numbers, 1 / (1 - s w) = (1 + 2 sum of P_k(s) r^k) / (1 - w r), where r = w (1 + r^2) / 2.
    S acts from the left and W from the right, so it holds for them too, even if W is not symmetric.
    Each of the iterations that find R shrinks its error faster than a term shrinks.
    """
    ratio = half = weight / 2
    for _ in range(iterations):
        ratio = torch.addmm(half, half, ratio @ ratio)
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    power = torch.linalg.inv_ex(identity - weight @ ratio).inverse  # `inv` would wait for a GPU.
    maps = [power]
    for factor in factors:
        power = power @ ratio
        maps.append(2 * factor * power)
    return maps


def chebyshev(
    adjacency: Adjacency, f: Tensor, maps: Sequence[Tensor], rows: Tensor | None
) -> Tensor:
    """These rows of Z, or all. Only the products with S have to work on the other rows."""
    bases = islice(_chebyshev_bases(adjacency, f), len(maps))
    wanted = bases if rows is None else (basis.index_select(0, rows) for basis in bases)
    z = next(wanted) @ maps[0]
    for basis, each in zip(wanted, maps[1:], strict=True):
        z = z.addmm_(basis, each)
    return z


def _chebyshev_bases(adjacency: Adjacency, f: Tensor) -> Iterator[Tensor]:
    """P_0 = 1, P_1 = s, and P_(k+1) = 2 s P_k - P_(k-1)."""
    yield (previous := f)
    latest, doubled = spread(adjacency, f), adjacency._replace(weights=2 * adjacency.weights)
    while True:
        yield latest
        previous, latest = latest, spread(doubled, latest) - previous


def iterative(operator: LinearMap, f: Tensor, tolerance: float, most_terms: int) -> Tensor:
    """Repeat the equation until it changes Z by less than `tolerance`, relative to Z."""
    z, term = f.clone(), f
    for _ in range(most_terms):
        term = operator(term)
        z += term
        if term.norm() <= tolerance * z.norm():
            break
    return z


def series(operator: LinearMap, f: Tensor, factors: Sequence[float]) -> Tensor:
    """T_0, and each later term times its factor."""
    z, term = f.clone(), f
    for factor in factors:
        term = operator(term)
        z.add_(term, alpha=factor)
    return z


def damped(operator: LinearMap, f: Tensor, z: Tensor, iterations: int, damping: float) -> Tensor:
    """Z <- (1 - damping) Z + damping (operator(Z) + f), a few times.

    From a solution found without autograd, the gradient of these iterations alone is the phantom
    gradient (Geng et al. 2021). Its memory does not grow with the solver's terms.
    """
    for _ in range(iterations):
        z = torch.lerp(z, operator(z) + f, damping)
    return z
