"""Brings a model's inputs to one scale. The statistics are buffers, so checkpoints keep them."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import FEATURE_BATCH_VALUES, Bundle
from trainer.data.masks import Masks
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
LEAST_SAMPLED_NODES = 1000  # Of those that a mask marks, if there are so many.


class Moments:
    """Merges batches' means and variances (Chan et al.), in one pass and in float64."""

    def __init__(self, skips_nan: bool = False) -> None:
        """With `skips_nan`, NaN stands for an absent value, and each column has its own count."""
        self._skips_nan = skips_nan
        self.count = self.mean = self.squares = torch.zeros((), dtype=torch.float64)

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count.clamp(min=1)).sqrt()

    def add(self, values: Tensor) -> None:
        centred = values.to(torch.float64, copy=True)
        if self._skips_nan:
            is_absent = centred.isnan()
            count = (~is_absent).sum(dim=0).double()
            mean = centred.masked_fill_(is_absent, 0).sum(dim=0) / count.clamp(min=1)
            centred.sub_(mean).masked_fill_(is_absent, 0)
        else:
            count, mean = torch.tensor(len(values), dtype=torch.float64), centred.mean(dim=0)
            centred -= mean
        shift, share = mean - self.mean, count / (self.count + count).clamp(min=1)
        self.squares = self.squares + centred.square_().sum(dim=0) + shift**2 * self.count * share
        self.mean = self.mean + shift * share
        self.count = self.count + count


def tally(batches: Iterable[NDArray[np.float32]]) -> NDArray[np.float64]:
    """Four rows: each column's counts of values, non-zero ones and ones, and its sum of squares.

    NaN is no value.
    """
    totals = np.zeros((4, 1))
    for batch in batches:
        present = np.full(batch.shape[1], len(batch))
        if (is_absent := np.isnan(batch)).any():
            present, batch = present - is_absent.sum(axis=0), np.where(is_absent, 0, batch)
        squares = np.square(batch, dtype=np.float64)
        sums = (each.sum(axis=0) for each in (batch != 0, batch == 1, squares))
        totals = totals + np.array([present, *sums])
    return totals


def sparse_sizes(totals: NDArray[np.float64]) -> Tensor:
    """What each 0/1 or sparse column is divided by, in place of being standardised. Otherwise 0.

    That is the usual size of its values that are not zero, since a thousand rare words that were
    blown up would drown the other columns. A few rare flags cannot, and would be overlooked, so
    their zeros count towards their size. `totals` are from `tally`.
    """
    rows, nonzero, ones, squares = totals
    is_sparse = (nonzero <= MOST_SPARSE_SHARE * rows) & (rows > 0)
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

    def __init__(self, row_shape: tuple[int, ...], first_column: int, masks: Masks | None) -> None:
        super().__init__()
        self.masks = masks
        self._columns = ..., slice(first_column, None)
        self.register_buffer("mean", torch.zeros(row_shape))
        self.register_buffer("inverse_deviation", torch.ones(row_shape))

    def standardise_(self, values: Tensor) -> Tensor:
        values[self._columns].sub_(self.mean[self._columns])
        values[self._columns].mul_(self.inverse_deviation[self._columns])
        # NaN is an absent value, or a constant column's zero factor times an overflowed difference.
        return values.clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS).nan_to_num_(0)

    def fit(
        self,
        moments: Moments,
        errors: Tensor | float = ROUNDING_ERRORS["float32"],
        sizes: Tensor | None = None,
    ) -> None:
        """`errors` are the values' relative rounding errors, and `sizes` from `sparse_sizes`."""
        mean, deviation = moments.mean.cpu(), moments.deviation.cpu()
        is_constant = deviation <= errors * mean.abs()
        if sizes is not None:
            sizes = functional.pad(sizes, (0, mean.shape[-1] - len(sizes)))
            mean, deviation = torch.where(sizes > 0, 0.0, mean), deviation.maximum(sizes)
        self.mean.copy_(mean)
        self.inverse_deviation.copy_(torch.where(is_constant, 0.0, 1 / deviation).clamp(max=1e38))


class HopScaling(Standardising):
    """Scales what `means_and_log_mass` gives. Shares lie between 0 and 1, and are left so."""

    def __init__(
        self, length: int, columns: int, are_shares: bool, masks: Masks | None = None
    ) -> None:
        self._flags = slice(columns, columns + (0 if masks is None else masks.count))
        width = self._flags.stop + 1
        super().__init__((length, width), width - 1 if are_shares else 0, masks)

    def measure(self, moments: Moments, bundle: Bundle, train_rows: Rows, hops: range) -> None:
        """Fits it to these hops of the features, which may be sparse, or stored as float16."""
        errors = torch.full(self.mean.shape, ROUNDING_ERRORS[bundle.array("hop_0").dtype.name])
        if 0 in hops:
            errors[0] = EXACT_ERROR
        errors[:, -1] = ROUNDING_ERRORS["float32"]  # The mass is always stored as float32.
        sample = fixed_sample(train_rows, NODE_SAMPLE_SIZE)
        if self.masks is None:
            totals = tally(bundle.feature_batches(sample))
        else:
            errors[:, : self._flags.start] *= 1 + self.masks.is_masked.cpu()  # The divisor's too.
            totals = _nearest_tally(self.masks, bundle, sample, hops[-1])
        self.fit(moments, errors, sparse_sizes(totals))
        self.mean[:, self._flags], self.inverse_deviation[:, self._flags] = 0, 1


def _nearest_tally(masks: Masks, bundle: Bundle, rows: Rows, last_hop: int) -> NDArray[np.float64]:
    """Of each column in the first hop that has it, since the rows lack other node types' own."""
    size = max(FEATURE_BATCH_VALUES // len(masks.divisor_of), 1)

    def means(hop: int) -> Iterator[NDArray[np.float32]]:
        for sums in map(bundle.hop_reader(f"hop_{hop}"), even_batches(rows, size)):
            yield masks.means(torch.from_numpy(sums).to(masks.columns.device)).cpu().numpy()

    totals = tally(means(0))
    for hop in range(1, last_hop + 1):
        if not totals[0].all():
            totals = np.where(totals[0] > 0, totals, tally(means(hop)))
    return totals


class NodeScaling(Standardising):
    """Also stretches each coarse node's features to the mean length of the non-zero real rows.

    A mean over a part is faint beside any one member, and may be all that reaches a far node.
    A column with a mask is 0 on the nodes that lack it, and a coarse node has its mean over the
    members that have it.
    """

    row_length: Tensor

    def __init__(
        self, num_features: int, binary_features: bool, masks: Masks | None = None
    ) -> None:
        super().__init__((num_features,), num_features if binary_features else 0, masks)
        self.register_buffer("row_length", torch.ones(()))

    def forward(self, features: Tensor, is_coarse: Tensor) -> Tensor:
        """Works in place: a batch's features are its largest tensor, and are used once."""
        features = self.standardise_(self._means(features))
        # A factor for every row, as picking the coarse ones out would wait for the device.
        stretch = self.row_length / features.norm(dim=1).clamp(min=1e-12)
        return features.mul_(torch.where(is_coarse, stretch, 1.0).unsqueeze(1))

    def measure(self, features: NDArray[np.float32]) -> None:
        # Not the training rows alone: the nodes around them are inputs too.
        batches = list(even_batches(self._sample(features), FIT_BATCH_SIZE))
        moments = Moments(skips_nan=self.masks is not None)

        def rows_of(nodes: Rows) -> Tensor:
            return self._means(torch.from_numpy(features[nodes]).to(self.mean.device))

        for nodes in batches:
            moments.add(rows_of(nodes))
        totals = tally(rows_of(nodes).cpu().numpy() for nodes in batches)
        self.fit(moments, EXACT_ERROR, sparse_sizes(totals))
        lengths = torch.cat([self.standardise_(rows_of(nodes)).norm(dim=1) for nodes in batches])
        if lengths.any():
            self.row_length.copy_(lengths[lengths > 0].mean())

    def _means(self, features: Tensor) -> Tensor:
        return features if self.masks is None else self.masks.means(features)

    def _sample(self, features: NDArray[np.float32]) -> Rows:
        """With more nodes of any type that is so rare that chance would give too few."""
        sample = fixed_places(len(features), NODE_SAMPLE_SIZE)
        for mask in () if self.masks is None else self.masks.column_list:
            if np.count_nonzero(features[sample, mask]) < LEAST_SAMPLED_NODES:
                marked = fixed_sample(np.flatnonzero(features[:, mask]), LEAST_SAMPLED_NODES)
                sample = np.union1d(sample, marked)
        return sample


def means_and_log_mass(hops: Tensor, mass: Tensor, masks: Masks | None = None) -> Tensor:
    """Hop l as Z_l / m_l, a weighted mean of features, and log m_l as one more column.

    The mass m_l says how many walks there were, which the mean forgets. A column with a mask is
    divided by the mask's hop instead, and the masks' flags come before log m_l.
    """
    # No walk gives a zero row already, so any divisor will do there.
    mass = torch.where(mass > 0, mass, 1.0)
    if masks is not None:
        columns = masks.means(hops, mass), masks.flags(hops), mass.log().unsqueeze(-1)
        return torch.cat(columns, dim=-1).contiguous()
    out = hops.new_empty(*mass.shape, hops.shape[-1] + 1)
    torch.div(hops, mass.unsqueeze(-1), out=out[..., :-1])
    out[..., -1] = mass.log()
    return out
