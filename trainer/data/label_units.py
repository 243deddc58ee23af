"""Labels that are numbers, between the user's units and the standard ones that a model sees."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmill.label_scale import centre_and_spread

# A label is wild if it is so many times as far from the median as this quantile of the labels is.
WILD_FACTOR, WILD_QUANTILE = 3.0, 0.99


class LabelUnits(nn.Module):
    """standard = (label - mean) / deviation, in float64, so that a large offset costs no digits.

    Its numbers are plain floats, which suit tensors on any device. Checkpoints keep them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.deviation = 0.0, 1.0
        self.limit = 1.0  # In standard units: about where the wild labels begin.

    def fit(self, labels: NDArray[np.float64]) -> None:
        """A wild label counts as if it were at the limit, or it alone would set the units."""
        median, distance = centre_and_spread(labels, WILD_QUANTILE)
        reach = WILD_FACTOR * distance
        # As shares of the reach, whose squares neither overflow nor vanish.
        shares = np.clip(labels - median, -reach, reach) / reach
        self.limit = 1 / (float(shares.std()) or 1.0)
        self.mean, self.deviation = median + reach * float(shares.mean()), reach / self.limit

    def standardised(self, labels: Tensor) -> Tensor:
        return (labels.double() - self.mean) / self.deviation

    def restored(self, standard: Tensor) -> Tensor:
        return standard.double() * self.deviation + self.mean

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.mean, self.deviation, self.limit], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.mean, self.deviation, self.limit = state.tolist()

    def of_label_hops(self, label_hops: Tensor, scale: Tensor) -> Tensor:
        """The mean label that reaches a row, a flag for where none does, and their log weight.

        label_hops: (batch, hops, 2), as stored. scale: (batch, 2), each row's centre and spread.
        """
        sums, weights = label_hops.unbind(dim=-1)
        is_reached = weights > 0
        weights = torch.where(is_reached, weights, 1.0)
        means = self.standardised(scale[:, :1] + scale[:, 1:] * (sums / weights))
        means = torch.where(is_reached, means.clamp(-self.limit, self.limit).float(), 0.0)
        return torch.stack([means, (~is_reached).float(), weights.log()], dim=-1)
