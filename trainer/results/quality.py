"""What a split's predictions are worth to someone who acts on them.

That is how far to trust the score, how good the top of the ranking is, and whether a probability
means what it says. For a regression it is how large the errors are.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.rows import fixed_places
from trainer.tasks.base import Task

RESAMPLES = 200
RESAMPLED_OUTPUTS = 40_000  # A larger split's interval is a sample's, narrowed to suit.
LEAST_RESAMPLED_ROWS = 2000
TAIL = 0.025
CURVE_POINTS = 200
CALIBRATION_GROUPS, LEAST_GROUP = 10, 20
ERROR_QUANTILES = (0.5, 0.8, 0.9, 0.95, 0.99)
ERROR_BARS = 20


def interval_offsets(
    task: Task, metric: str, threshold: float, outputs: Tensor, labels: Tensor, nodes: int
) -> list[float] | None:
    """How far below and above the score its 95% interval reaches, by the bootstrap.

    The outputs are of some of the split's `nodes`. None if too many resamples have no score.
    """

    def score(rows: NDArray[np.int64]) -> float | None:
        return task.score(metric, threshold, outputs[rows], labels[rows])

    most = max(RESAMPLED_OUTPUTS // outputs.shape[1], LEAST_RESAMPLED_ROWS)
    sample, rng = fixed_places(len(labels), most), np.random.default_rng(0)
    scores = [score(rng.choice(sample, len(sample))) for _ in range(RESAMPLES)]
    found = [each for each in scores if each is not None]
    if (whole := score(sample)) is None or 2 * len(found) < RESAMPLES:
        return None
    low, high = (np.quantile(found, [TAIL, 1 - TAIL]) - whole) * np.sqrt(len(sample) / nodes)
    return [min(float(low), 0.0), max(float(high), 0.0)]


def quality(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
    """Entries of a run's details."""
    claims, truths = task.claims(outputs, labels)
    if not task.has_classes:
        return {"errors": _errors(claims.numpy() - truths.numpy())}
    order = claims.argsort(descending=True)
    margins, hits = claims[order].double(), truths[order].numpy()
    # Of one class out of many, every node has a right answer to be found.
    wanted = max(int(hits.sum()), 1) if task.has_threshold else len(hits)
    # Among tied rows, any order is as likely as another.
    _, ties, sizes = torch.unique_consecutive(margins, return_inverse=True, return_counts=True)
    found = (np.bincount(ties, hits) / sizes.numpy())[ties].cumsum()
    chances = margins.sigmoid().numpy()

    def at(top: int) -> dict[str, float]:
        right = float(found[top - 1])
        return {"top": top, "precision": right / top, "recall": right / wanted} | {
            "probability": float(chances[top - 1])
        }

    round_counts = [size * 10**power for power in range(1, 9) for size in (1, 2, 5)]
    tops = [top for top in round_counts if top < len(hits)][-9:]
    by_recall = found.searchsorted(np.linspace(0, found[-1], CURVE_POINTS)[:-1]) + 1
    groups = min(max(len(hits) // LEAST_GROUP, 1), CALIBRATION_GROUPS)
    return {
        "top": [*map(at, [*tops, len(hits)])],
        "curve": [at(int(top)) for top in np.unique([*by_recall, len(hits)])],
        "calibration": [
            {"nodes": len(rows), "probability": chances[rows].mean(), "share": hits[rows].mean()}
            for rows in np.array_split(np.arange(len(hits))[::-1], groups)
        ],
    }


def _errors(errors: NDArray[np.float64]) -> dict[str, Any]:
    """The outermost bars also count the wild errors beyond them."""
    sizes = np.quantile(abs(errors), ERROR_QUANTILES).tolist()
    reach = sizes[-1] or 1.0
    counts, _ = np.histogram(np.clip(errors / reach, -1, 1), ERROR_BARS, (-1, 1))
    return {
        "mean": float(errors.mean()),
        "within": [*map(list, zip(ERROR_QUANTILES, sizes, strict=True))],
        "reach": reach,
        "counts": counts.tolist(),
    }
