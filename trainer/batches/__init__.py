"""Turns rows of a bundle into a model's inputs."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.int64]


class Batch(NamedTuple):
    rows: Rows  # The bundle row behind each row of the model's output.
    inputs: tuple[Tensor, ...]


class Batches(Protocol):
    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Cover `rows` once: shuffled when `rng` is given, otherwise in a fixed order."""
        ...


def even_batches(rows: Rows, most: int, rng: np.random.Generator | None = None) -> Iterator[Rows]:
    """Equal in size, as a last batch of a few rows would take a full step on a noisy gradient."""
    order = rows if rng is None else rng.permutation(rows)
    # Ascending rows read each file forwards.
    return map(np.sort, np.array_split(order, max(-(-len(rows) // most), 1)))
