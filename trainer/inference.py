"""Runs a trained model over rows of a bundle."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hopmill.progress import progress
from trainer.batches import Rows
from trainer.bundle import Bundle
from trainer.metrics import score
from trainer.models.base import Model

# Fixed, so that a checkpoint gives the same scores wherever it is evaluated.
BATCH_SIZE = 2048


@torch.no_grad()
def infer(model: Model, bundle: Bundle, rows: Rows) -> Iterator[tuple[Rows, Tensor]]:
    """Yield each batch's rows and logits, on the CPU."""
    device = next(model.parameters()).device
    model.eval()
    with progress("predicting", len(rows), "nodes") as advance:
        for batch in model.batches(bundle)(rows, BATCH_SIZE):
            yield batch.rows, model(*(tensor.to(device) for tensor in batch.inputs)).cpu()
            advance(len(batch.rows))


def score_rows(model: Model, bundle: Bundle, rows: Rows) -> dict[str, float]:
    labels = bundle.array("labels")
    outputs = (
        (logits, torch.from_numpy(labels[batch_rows]))
        for batch_rows, logits in infer(model, bundle, rows)
    )
    return score(bundle.manifest.task, outputs)
