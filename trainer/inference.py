"""Runs a trained model over rows of a bundle, always in float32."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hopmill.progress import Track, progress
from trainer.batches import Batches, Rows
from trainer.models.base import Model


class Inferred(NamedTuple):
    """The tensors are on the model's device."""

    rows: Rows
    logits: Tensor
    labels: Tensor
    embeddings: Tensor


@torch.no_grad()
def infer(
    model: Model, batches: Batches, rows: Rows, track: Track = progress
) -> Iterator[Inferred]:
    model.eval()
    with track("predicting", len(rows), "nodes") as advance:
        for batch in batches(rows, model.inference_batch_size):
            embeddings = model.embed(*batch.inputs)
            yield Inferred(batch.rows, model.classifier(embeddings), batch.labels, embeddings)
            advance(len(batch.rows))
