"""Means that count only the nodes that have a column.

A mask is a 0/1 feature that marks the nodes which have some columns, such as those of one node
type. Other nodes hold 0 in those columns. So any weighted sum of rows, be it a hop or a coarse
node, becomes a mean over the nodes that have a column when it is divided by the sum of the mask.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from hopmill.bundle import Manifest


class Masks(nn.Module):
    """An absent value is NaN in what it gives. Scaling skips those, and then makes them 0."""

    columns: Tensor  # Of the masks, among the features.
    divisor_of: Tensor  # For each feature, its mask's place in `columns`, or else `count`.

    def __init__(self, mask_of: Sequence[int | None]) -> None:
        """For each feature, the column of its mask, if it has one."""
        super().__init__()
        self.column_list = sorted({column for column in mask_of if column is not None})
        self.count = len(self.column_list)
        places = [self.count if at is None else self.column_list.index(at) for at in mask_of]
        for name, values in (("columns", self.column_list), ("divisor_of", places)):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    @classmethod
    def of(cls, manifest: Manifest) -> Self | None:
        """None if every node has every column."""
        if not (masks := manifest.masks):
            return None
        places = {name: place for place, name in enumerate(manifest.feature_names)}
        mask_of: list[int | None] = [None] * len(manifest.feature_names)
        for place, column in enumerate(manifest.columns or ()):
            if column.mask is not None and column.name not in masks:
                mask_of[place] = places[column.mask]
        return cls(mask_of) if any(at is not None for at in mask_of) else None

    @property
    def is_masked(self) -> Tensor:
        return self.divisor_of < self.count

    def means(self, sums: Tensor, mass: Tensor | None = None) -> Tensor:
        """sums: (..., features). A column with no mask is divided by `mass`, (...), if given."""
        weights = sums.index_select(-1, self.columns)
        others = torch.ones_like(sums[..., 0]) if mass is None else mass
        divisors = torch.cat([torch.where(weights > 0, weights, math.nan), others[..., None]], -1)
        return sums / divisors.index_select(-1, self.divisor_of)

    def flags(self, sums: Tensor) -> Tensor:
        """(..., masks): 1 where the sum holds no node that the mask marks."""
        return (sums.index_select(-1, self.columns) <= 0).to(sums.dtype)
