"""What a model gives for rows of a bundle."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hopmill.progress import Track, progress
from trainer.data.loaders import Loader
from trainer.data.rows import Rows
from trainer.tasks.scoring import Scorer, Scores


class Outputs(NamedTuple):
    """Of one batch. The tensors are on the model's device."""

    rows: Rows
    values: Tensor  # (rows, num_outputs)
    embeddings: Tensor
    labels: Tensor

    def only(self, rows: Rows) -> "Outputs":
        """Those of its rows that are among `rows`, which are in ascending order."""
        is_kept = rows.take(rows.searchsorted(self.rows), mode="clip") == self.rows
        places = torch.from_numpy(np.flatnonzero(is_kept)).to(self.values.device)
        return Outputs(self.rows[is_kept], *(tensor.index_select(0, places) for tensor in self[1:]))


@torch.no_grad()
def outputs_of(
    infer: Callable[..., tuple[Tensor, Tensor]],
    loader: Loader,
    rows: Rows,
    batch_size: int,
    track: Track = progress,
) -> Iterator[Outputs]:
    """`infer` maps a batch's tensors to its outputs and embeddings."""
    with track("predicting", len(rows), "nodes") as advance:
        for batch in loader(rows, batch_size):
            yield Outputs(batch.rows, *infer(*batch.tensors), batch.labels)
            advance(len(batch.rows))


def score(scorer: Scorer, outputs: Iterable[Outputs]) -> Scores:
    for batch in outputs:
        scorer.add(batch.values, batch.labels)
    return scorer.scores()
