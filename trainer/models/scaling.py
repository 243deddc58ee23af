"""Brings a model's inputs to one scale. The statistics are buffers, so checkpoints keep them."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.batches import even_batches

# A column whose deviation is this small beside its mean varies by float32 rounding alone.
CONSTANT_TOLERANCE = 1e-6
FIT_BATCH_SIZE = 1024
NODE_SAMPLE_SIZE = 100_000


class Moments:
    """Merges batches' means and variances (Chan et al.), in one pass and in float64."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        centred = values.to(torch.float64, copy=True)
        centred -= (mean := centred.mean(dim=0))
        shift, share = mean - self.mean, len(values) / (self.count + len(values))
        self.squares = self.squares + centred.square_().sum(dim=0) + shift**2 * self.count * share
        self.mean = self.mean + shift * share
        self.count += len(values)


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

    def fit(self, moments: Moments) -> None:
        deviation = (moments.squares / moments.count).sqrt()
        constant = deviation <= CONSTANT_TOLERANCE * moments.mean.abs()
        self.mean.copy_(moments.mean)
        self.inverse_deviation.copy_(torch.where(constant, 0.0, 1 / deviation))


class HopScaling(Standardising):
    """Of what `means_and_log_mass` gives."""

    def __init__(self, length: int, columns: int, are_shares: bool) -> None:
        super().__init__((length, columns + 1), columns if are_shares else 0)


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
        # A factor for every row, as picking the coarse ones out would wait for the device.
        stretch = self.row_length / features.norm(dim=1).clamp(min=1e-12)
        return features.mul_(torch.where(is_coarse, stretch, 1.0).unsqueeze(1))

    def measure(self, features: NDArray[np.float32]) -> None:
        def rows_of(nodes: NDArray[np.int64]) -> Iterable[Tensor]:
            return (
                torch.from_numpy(features[batch]).to(self.mean.device)
                for batch in even_batches(nodes, FIT_BATCH_SIZE)
            )

        # Not the training rows alone: the nodes around them are inputs too.
        rng, size = np.random.default_rng(0), min(len(features), NODE_SAMPLE_SIZE)
        sample = np.sort(rng.choice(len(features), size, replace=False))
        moments = Moments()
        for rows in rows_of(sample):
            moments.add(rows)
        self.fit(moments)
        lengths = torch.cat([self.standardise_(rows).norm(dim=1) for rows in rows_of(sample)])
        if lengths.any():
            self.row_length.copy_(lengths[lengths > 0].mean())


def means_and_log_mass(hops: Tensor, mass: Tensor) -> Tensor:
    """Hop l as Z_l / m_l, a weighted mean of features, and log m_l as one more column.

    The mass m_l says how many walks there were, which the mean forgets.
    """
    # No walk gives a zero row already, so any divisor will do there.
    mass = torch.where(mass > 0, mass, 1.0)
    out = hops.new_empty(*mass.shape, hops.shape[-1] + 1)
    torch.div(hops, mass.unsqueeze(-1), out=out[..., :-1])
    out[..., -1] = mass.log()
    return out
