"""Runs a trained model over rows of a bundle."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hopmill.progress import progress
from trainer.batches import Rows
from trainer.bundle import Bundle
from trainer.metrics import Scorer
from trainer.models.base import Model


class Inferred(NamedTuple):
    rows: Rows
    logits: Tensor  # On the CPU.
    embeddings: Tensor  # On the model's device.


@torch.no_grad()
def infer(model: Model, bundle: Bundle, rows: Rows) -> Iterator[Inferred]:
    device = next(model.parameters()).device
    model.eval()
    with progress("predicting", len(rows), "nodes") as advance:
        for batch in model.batches(bundle)(rows, model.inference_batch_size):
            features, *others = (tensor.to(device) for tensor in batch.inputs)
            if model.column_order is not None:
                features = features[..., model.column_order]
            embeddings = model.embed(features, *others)
            yield Inferred(batch.rows, model.classifier(embeddings).cpu(), embeddings)
            advance(len(batch.rows))


def score_rows(model: Model, bundle: Bundle, rows: Rows) -> dict[str, float]:
    return score_groups(model, bundle, rows, groups=[])[0]


def score_groups(
    model: Model, bundle: Bundle, rows: Rows, groups: Sequence[Rows]
) -> list[dict[str, float]]:
    """The scores of all the rows and then of each group of them, from the very same outputs."""
    labels = bundle.array("labels")
    whole, *scorers = (Scorer(bundle.manifest.task) for _ in range(1 + len(groups)))
    group_of = np.zeros(len(labels) if groups else 0, np.int8)
    for index, group in enumerate(groups):
        group_of[group] = index
    for batch_rows, logits, _ in infer(model, bundle, rows):
        truth = torch.from_numpy(labels[batch_rows])
        whole.add(logits, truth)
        for index, scorer in enumerate(scorers):
            chosen = torch.from_numpy(group_of[batch_rows] == index)
            scorer.add(logits[chosen], truth[chosen])
    return [scorer.scores() for scorer in (whole, *scorers)]
