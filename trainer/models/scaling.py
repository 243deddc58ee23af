"""Brings hops of any operator to one scale."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from trainer.batches import Batch

# A column whose deviation is this small beside its mean varies by float32 rounding alone.
CONSTANT_TOLERANCE = 1e-6


class HopScaling(nn.Module):
    """Feeds hop l as Z_l / m_l, a weighted mean of features, beside log m_l.

    Both are standardised on the training rows. Features that are all 0 or 1 are not: that would
    blow rare words up. The mass m_l says how many walks there were, which the mean forgets.
    """

    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, length: int, num_features: int, binary_features: bool) -> None:
        super().__init__()
        self._standardised = slice(num_features if binary_features else 0, None)
        self.register_buffer("mean", torch.zeros(length, num_features + 1))
        self.register_buffer("inverse_deviation", torch.ones(length, num_features + 1))

    def forward(self, hops: Tensor, mass: Tensor) -> Tensor:
        """(batch, length, features) and (batch, length) to (batch, length, features + 1)."""
        return _means_and_log_mass(hops, mass).sub_(self.mean).mul_(self.inverse_deviation)

    def fit(self, batches: Iterable[Batch]) -> None:
        """Merge the batches' means and variances (Chan et al.), in one pass and in float64."""
        count = 0
        mean = torch.zeros_like(self.mean, dtype=torch.float64)
        squares = torch.zeros_like(mean)
        for batch in batches:
            values = _means_and_log_mass(*batch.inputs).double()
            variance, batch_mean = torch.var_mean(values, dim=0, correction=0)
            shift, share = batch_mean - mean, len(values) / (count + len(values))
            squares += variance * len(values) + shift**2 * count * share
            mean += shift * share
            count += len(values)
        deviation = (squares / count).sqrt()
        constant = deviation <= CONSTANT_TOLERANCE * mean.abs()
        inverse = torch.where(constant, 0.0, 1 / deviation)
        self.mean[:, self._standardised] = mean[:, self._standardised]
        self.inverse_deviation[:, self._standardised] = inverse[:, self._standardised]


def _means_and_log_mass(hops: Tensor, mass: Tensor) -> Tensor:
    # No walk gives a zero row already, so any divisor will do there.
    mass = torch.where(mass > 0, mass, 1.0).unsqueeze(-1)
    return torch.cat([hops / mass, mass.log()], dim=-1)
