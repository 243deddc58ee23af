"""Brings a model's inputs to one scale. The statistics are buffers, so checkpoints keep them."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.batches import Batch, even_batches

# A column whose deviation is this small beside its mean varies by float32 rounding alone.
CONSTANT_TOLERANCE = 1e-6
FIT_BATCH_SIZE = 1024
NODE_SAMPLE_SIZE = 100_000


class Standardising(nn.Module):
    """Gives columns `first_column` onwards a mean of 0 and a deviation of 1.

    Features that are all 0 or 1 are left out of it, since it would blow rare words up.
    """

    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, row_shape: tuple[int, ...], first_column: int) -> None:
        super().__init__()
        self._columns = ..., slice(first_column, None)
        self.register_buffer("mean", torch.zeros(row_shape))
        self.register_buffer("inverse_deviation", torch.ones(row_shape))

    def standardise_(self, values: Tensor) -> Tensor:
        values[self._columns].sub_(self.mean[self._columns])
        values[self._columns].mul_(self.inverse_deviation[self._columns])
        return values

    def measure(self, batches: Iterable[Tensor]) -> None:
        """Merge the batches' means and variances (Chan et al.), in one pass and in float64."""
        count = 0
        mean = torch.zeros_like(self.mean, dtype=torch.float64)
        squares = torch.zeros_like(mean)
        for values in batches:
            variance, batch_mean = torch.var_mean(values.double(), dim=0, correction=0)
            shift, share = batch_mean - mean, len(values) / (count + len(values))
            squares += variance * len(values) + shift**2 * count * share
            mean += shift * share
            count += len(values)
        deviation = (squares / count).sqrt()
        constant = deviation <= CONSTANT_TOLERANCE * mean.abs()
        self.mean.copy_(mean)
        self.inverse_deviation.copy_(torch.where(constant, 0.0, 1 / deviation))


class HopScaling(Standardising):
    """Feeds hop l as Z_l / m_l, a weighted mean of features, beside log m_l.

    The mass m_l says how many walks there were, which the mean forgets.
    """

    def __init__(self, length: int, num_features: int, binary_features: bool) -> None:
        super().__init__((length, num_features + 1), num_features if binary_features else 0)

    def forward(self, hops: Tensor, mass: Tensor) -> Tensor:
        """(batch, length, features) and (batch, length) to (batch, length, features + 1)."""
        return self.standardise_(_means_and_log_mass(hops, mass))

    def fit(self, batches: Iterable[Batch]) -> None:
        self.measure(_means_and_log_mass(*batch.inputs) for batch in batches)


class NodeScaling(Standardising):
    """Also stretches each coarse node's features to the mean length of the non-zero real rows.

    A mean over a part is faint beside any one member, and may be all that reaches a far node.
    """

    row_length: Tensor

    def __init__(self, num_features: int, binary_features: bool) -> None:
        super().__init__((num_features,), num_features if binary_features else 0)
        self.register_buffer("row_length", torch.ones(()))

    def forward(self, features: Tensor, is_coarse: Tensor) -> Tensor:
        """Works in place: a batch's features are its largest tensor, and are used once."""
        self.standardise_(features)
        features[is_coarse] = self.row_length * nn.functional.normalize(features[is_coarse], dim=1)
        return features

    def fit(self, features: NDArray[np.float32]) -> None:
        def rows_of(nodes: NDArray[np.int64]) -> Iterable[Tensor]:
            return (torch.from_numpy(features[b]) for b in even_batches(nodes, FIT_BATCH_SIZE))

        # Not the training rows alone: the nodes around them are inputs too.
        rng, size = np.random.default_rng(0), min(len(features), NODE_SAMPLE_SIZE)
        sample = np.sort(rng.choice(len(features), size, replace=False))
        self.measure(rows_of(sample))
        lengths = torch.cat([self.standardise_(rows).norm(dim=1) for rows in rows_of(sample)])
        if lengths.any():
            self.row_length.copy_(lengths[lengths > 0].mean())


def _means_and_log_mass(hops: Tensor, mass: Tensor) -> Tensor:
    # No walk gives a zero row already, so any divisor will do there.
    mass = torch.where(mass > 0, mass, 1.0).unsqueeze(-1)
    return torch.cat([hops / mass, mass.log()], dim=-1)
