"""Brings a model's inputs to one scale. The statistics are buffers, so checkpoints keep them."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Bundle
from trainer.data.rows import Rows, even_batches, fixed_places, fixed_sample

# A sum whose deviation is this small beside its mean varies by rounding alone, in each stored type.
ROUNDING_ERRORS = {"float32": 1e-6, "float16": 3e-4}
# Hop 0 is not a sum, so any difference in it is real, however large its mean.
EXACT_ERROR = 1e-12
# No fitted row lies so many deviations out. A later row that did would overflow the layers.
MOST_DEVIATIONS = 1e6
MOST_SPARSE_SHARE = 0.1  # A column is sparse if no larger share of its values is non-zero.
FEW_SPARSE_COLUMNS = 32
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


def sparse_sizes(batches: Iterable[NDArray[np.float32]]) -> Tensor:
    """What each 0/1 or sparse column is divided by, in place of being standardised. Otherwise 0.

    That is the usual size of its values that are not zero, since a thousand rare words that were
    blown up would drown the other columns. A few rare flags cannot, and would be overlooked, so
    their zeros count towards their size.
    """
    rows, totals = 0, np.zeros((3, 1))
    for batch in batches:
        squares = np.square(batch, dtype=np.float64)
        rows += len(batch)
        totals = totals + np.array([each.sum(axis=0) for each in (batch != 0, batch == 1, squares)])
    nonzero, ones, squares = totals
    is_sparse = nonzero <= MOST_SPARSE_SHARE * rows
    is_rare_flag = is_sparse & (np.count_nonzero(is_sparse) <= FEW_SPARSE_COLUMNS)
    counted = np.where(is_rare_flag, rows, np.maximum(nonzero, 1))
    sizes = np.where(nonzero > 0, np.sqrt(squares / counted), 1)
    return torch.from_numpy(np.where(is_sparse | (nonzero == ones), sizes, 0.0))


class Standardising(nn.Module):
    """Gives columns `first_column` onwards a mean of 0 and a deviation of 1, but for sparse ones.

    Features that are all 0 or 1 come before `first_column`, and stay as they are.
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
        # NaN comes of a constant column's zero factor, times a difference that has overflowed.
        return values.clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS).nan_to_num_(0)

    def fit(
        self,
        moments: Moments,
        errors: Tensor | float = ROUNDING_ERRORS["float32"],
        sizes: Tensor | None = None,
    ) -> None:
        """`errors` are the values' relative rounding errors, and `sizes` from `sparse_sizes`."""
        mean, deviation = moments.mean.cpu(), (moments.squares / moments.count).sqrt().cpu()
        is_constant = deviation <= errors * mean.abs()
        if sizes is not None:
            sizes = functional.pad(sizes, (0, mean.shape[-1] - len(sizes)))
            mean, deviation = torch.where(sizes > 0, 0.0, mean), deviation.maximum(sizes)
        self.mean.copy_(mean)
        self.inverse_deviation.copy_(torch.where(is_constant, 0.0, 1 / deviation).clamp(max=1e38))


class HopScaling(Standardising):
    """Scales what `means_and_log_mass` gives. Shares lie between 0 and 1, and are left so."""

    def __init__(self, length: int, columns: int, are_shares: bool) -> None:
        super().__init__((length, columns + 1), columns if are_shares else 0)

    def measure(self, moments: Moments, bundle: Bundle, train_rows: Rows, hops: range) -> None:
        """Fits it to these hops of the features, which may be sparse, or stored as float16."""
        errors = torch.full(self.mean.shape, ROUNDING_ERRORS[bundle.array("hop_0").dtype.name])
        if 0 in hops:
            errors[0] = EXACT_ERROR
        errors[:, -1] = ROUNDING_ERRORS["float32"]  # The mass is always stored as float32.
        sample = bundle.feature_batches(fixed_sample(train_rows, NODE_SAMPLE_SIZE))
        self.fit(moments, errors, sparse_sizes(sample))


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
        # Not the training rows alone: the nodes around them are inputs too.
        sample = fixed_places(len(features), NODE_SAMPLE_SIZE)
        batches, moments = list(even_batches(sample, FIT_BATCH_SIZE)), Moments()

        def rows_of(nodes: Rows) -> Tensor:
            return torch.from_numpy(features[nodes]).to(self.mean.device)

        for nodes in batches:
            moments.add(rows_of(nodes))
        self.fit(moments, EXACT_ERROR, sparse_sizes(features[nodes] for nodes in batches))
        lengths = torch.cat([self.standardise_(rows_of(nodes)).norm(dim=1) for nodes in batches])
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
