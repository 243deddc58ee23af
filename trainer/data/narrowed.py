"""A part of a model's inputs, for one member of an ensemble."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle, Manifest
from trainer.data.batches import Batch, Loader, Tensors
from trainer.data.hop_inputs import HopInputs
from trainer.data.inputs import Inputs
from trainer.data.rows import Rows


class Sight(IntEnum):
    """What a model may read. Each includes those before it."""

    NOTHING = 0
    OWN = 1  # A node's own columns, without any that the edges decide.
    EDGES = 2  # Also the statistics of the node's own edges. That is still not all of hop 0.
    HOPS = 3
    LABELS = 4


def features_in(sight: Sight, manifest: Manifest) -> list[int]:
    """The places of those that a sight of hop 0 has."""
    if sight < Sight.EDGES:
        return manifest.own_features if sight == Sight.OWN else []
    columns = enumerate(manifest.columns or ())
    of_edges = [at for at, c in columns if c.of_edges or (c.history and c.history.direction)]
    return manifest.own_features + of_edges


class Narrowed(Inputs):
    """It shares the scaling of the whole, so one batch of that serves every member."""

    bundle_kind = "hops"
    cells: Tensor  # The places of its inputs among the whole's, when both are flattened.

    def __init__(self, whole: HopInputs, sight: Sight) -> None:
        super().__init__(whole.settings, whole.trained_on)
        self.whole, self.sight, self.label_units = whole, sight, whole.label_units
        self.shape = whole.shape if sight == Sight.LABELS else whole.shape._replace(label_hops=0)
        cells = torch.arange(self.shape.values)
        if sight < Sight.HOPS:
            own = features_in(sight, whole.trained_on)
            cells = torch.tensor(own, dtype=torch.int64)
            self.shape = self.shape._replace(width=len(own), length=1)
        self.register_buffer("cells", cells, persistent=False)

    def narrow(self, *tensors: Tensor) -> Tensors:
        if self.sight < Sight.HOPS:
            return (tensors[0][:, :1].index_select(2, self.cells),)
        return tensors if self.sight == Sight.LABELS else tensors[:1]

    def loader(self, bundle: Bundle, reused: Rows | None = None) -> Loader:
        return _NarrowedLoader(self, self.whole.loader(bundle, reused))

    def _fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        """The whole has it."""


class _NarrowedLoader:
    def __init__(self, inputs: Narrowed, whole: Loader) -> None:
        self._inputs, self._whole, self.description = inputs, whole, whole.description

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        for batch in self._whole(rows, batch_size, rng):
            yield batch._replace(tensors=self._inputs.narrow(*batch.tensors))
