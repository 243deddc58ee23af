"""Batches of hop sequences, gathered from mapped files."""

from collections.abc import Iterator

import numpy as np
import torch

from trainer.batches import Batch, Rows, even_batches
from trainer.bundle import Bundle


class HopBatches:
    """Inputs are the hops, (batch, hops + 1, features), and their mass, (batch, hops + 1)."""

    def __init__(self, bundle: Bundle, hops: int) -> None:
        self._hops = [bundle.hop_reader(f"hop_{hop}") for hop in range(hops + 1)]
        self._mass = bundle.array("hop_mass")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        return map(self._gather, even_batches(rows, batch_size, rng))

    def _gather(self, rows: Rows) -> Batch:
        hops = np.stack([read(rows) for read in self._hops], axis=1)
        mass = self._mass[rows, : len(self._hops)]
        return Batch(rows, (torch.from_numpy(hops), torch.from_numpy(mass)))
