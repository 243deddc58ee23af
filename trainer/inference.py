"""Runs a trained model over rows of a bundle, always in float32."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hopmill.progress import Track, progress
from trainer.batches import Batches, Rows
from trainer.models.base import Model
from trainer.models.hop_model import HopModel

# Of one batch's inputs and widest layer. Loading ahead and scaling hold several times as much.
BATCH_BYTES = 1 << 25


class Inferred(NamedTuple):
    """The tensors are on the model's device."""

    rows: Rows
    logits: Tensor
    labels: Tensor
    embeddings: Tensor

    def only(self, rows: Rows) -> "Inferred":
        """Those of its rows that are among `rows`, which are in ascending order."""
        is_kept = rows.take(rows.searchsorted(self.rows), mode="clip") == self.rows
        places = torch.from_numpy(np.flatnonzero(is_kept)).to(self.logits.device)
        tensors = self.logits, self.labels, self.embeddings
        return Inferred(self.rows[is_kept], *(each.index_select(0, places) for each in tensors))


def batch_size_of(model: Model) -> int:
    """It follows from the model alone, so a checkpoint scores the same on any machine."""
    if not isinstance(model, HopModel):  # A subgraph's batch is as large as it was in training.
        return model.inference_batch_size
    hidden = getattr(model.settings, "hidden", 0)
    # One more row of label_width is for the logits.
    values = model.length * (model.width + hidden) + (model.label_hops + 1) * model.label_width
    return min(max(BATCH_BYTES // (4 * values), 1), model.inference_batch_size)


@torch.no_grad()
def infer(
    model: Model, batches: Batches, rows: Rows, track: Track = progress
) -> Iterator[Inferred]:
    model.eval()
    with track("predicting", len(rows), "nodes") as advance:
        for batch in batches(rows, batch_size_of(model)):
            embeddings = model.embed(*batch.inputs)
            yield Inferred(batch.rows, model.classifier(embeddings), batch.labels, embeddings)
            advance(len(batch.rows))
