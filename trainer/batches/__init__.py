"""Turns rows of a bundle into a model's inputs, on its device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.int64]
Inputs = tuple[Tensor, ...]
Prepare = Callable[..., Inputs]  # From what the bundle holds to what the model's layers read.


class Batch(NamedTuple):
    rows: Rows  # The bundle row behind each row of the model's output.
    inputs: Inputs
    labels: Tensor


class Batches(Protocol):
    @property
    def description(self) -> str:
        """Where they come from, for the user."""

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Cover `rows` once: shuffled when `rng` is given, otherwise in a fixed order."""


def even_batches(rows: Rows, most: int, rng: np.random.Generator | None = None) -> Iterator[Rows]:
    """Equal in size, as a last batch of a few rows would take a full step on a noisy gradient."""
    order = rows if rng is None else rng.permutation(rows)
    # Ascending rows read each file forwards.
    return map(np.sort, np.array_split(order, max(-(-len(rows) // most), 1)))


def fixed_sample(rows: Rows, most: int | None) -> Rows:
    """The same in every run, whatever its seed."""
    if most is None or len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
