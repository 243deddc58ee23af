"""Loaders: they read rows of a bundle as batches of tensors, on a device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from trainer.data.rows import Rows

Tensors = tuple[Tensor, ...]
Prepare = Callable[..., Tensors]  # Scales what the bundle stores into what a model reads.


class Batch(NamedTuple):
    rows: Rows  # The bundle row behind each row of the model's output.
    tensors: Tensors
    labels: Tensor


class Loader(Protocol):
    description: str  # Where the batches come from, for the user.

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Cover `rows` once: shuffled when `rng` is given, otherwise in a fixed order."""
