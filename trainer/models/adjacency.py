"""A batch's normalised adjacency S, and its product with the nodes' states."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional


class Adjacency(NamedTuple):
    """S = Q (A + I) Q as a CSR, where Q is diagonal. S is symmetric, and its norm is 1."""

    indptr: Tensor
    indices: Tensor
    weights: Tensor
    log_scale: Tensor | None = None  # Of Q. The gradient of S goes to it, and not to `weights`.

    @classmethod
    def of(cls, indptr: Tensor, indices: Tensor, is_coarse: Tensor, trust: Tensor) -> Self:
        """From the pattern of A + I, where a real node counts as 1 and a coarse one as `trust`.

        Q_i^2 is node i's count over that of its whole neighbourhood. With a trust of 1, S is the
        usual D^-1/2 (A + I) D^-1/2. Towards 0, it is that of the real nodes alone.
        """
        degrees, coarse_flags = indptr.diff(), is_coarse.to(trust.dtype).unsqueeze(1)
        coarse_degrees = _sum_rows(indptr, indices, None, coarse_flags).squeeze(1)
        neighbourhoods = degrees - coarse_degrees + trust * coarse_degrees
        shares = torch.where(is_coarse, trust, 1.0) / neighbourhoods
        scale = shares.detach().sqrt()
        by_row = scale.repeat_interleave(degrees, output_size=len(indices))
        return cls(indptr, indices, by_row * scale.index_select(0, indices), shares.log() / 2)

    def to(self, dtype: torch.dtype) -> Self:
        return self._replace(weights=self.weights.to(dtype))


def spread(adjacency: Adjacency, x: Tensor) -> Tensor:
    """S @ X."""
    result: Tensor = _Spread.apply(x, adjacency.log_scale, adjacency)  # type: ignore[no-untyped-call]
    return result


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _log_scale: Tensor | None, adjacency: Adjacency) -> Tensor:
        ctx.csr = adjacency[:3]
        result = _sum_rows(*adjacency[:3], x)
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (gradient,) = gradients
        indptr, indices, weights = ctx.csr
        to_x, to_log_scale = _sum_rows(indptr, indices, weights, gradient), None  # S is symmetric.
        if ctx.needs_input_grad[1]:  # Q_i scales row i of the result, and row i of X.
            x, result = ctx.saved_tensors
            to_log_scale = (gradient * result).addcmul_(to_x, x).sum(dim=1)
        return to_x, to_log_scale, None


def _sum_rows(indptr: Tensor, indices: Tensor, weights: Tensor | None, x: Tensor) -> Tensor:
    """On a CPU `embedding_bag` is several times as fast as a sparse tensor's product."""
    return functional.embedding_bag(
        indices,
        x.detach().contiguous(),
        indptr,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )
