"""Weighs models' outputs so that they fit held-out labels. With one model, that calibrates it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer.tasks.base import Task
from trainer.tasks.eager import eager

# The deviations of normal priors, which keep a fit to a few labels close to an even, plain mean.
SCALE_DEVIATION, SHARE_DEVIATION, OFFSET_DEVIATION = 0.7, 1.0, 0.5
MOST_STEPS = 50


class Blend(NamedTuple):
    """outputs = the sum over the models of weight * outputs, plus the offsets."""

    weights: Tensor  # (models,), none negative.
    offsets: Tensor  # (outputs,)

    def of(self, outputs: Tensor) -> Tensor:
        """outputs: (models, rows, outputs)."""
        weights, offsets = (each.to(outputs.device) for each in self)
        return (weights[:, None, None] * outputs).sum(dim=0) + offsets


def fit_blend(
    task: Task, outputs: Tensor, labels: Tensor, offsets: int, class_weights: Tensor | None = None
) -> Blend:
    """The likeliest, given the priors. There is one offset for each free output, one in all, or 0.

    outputs: (models, rows, outputs), on the CPU.
    """
    scale, shares, shifts = parameters = [
        torch.zeros(size, requires_grad=True) for size in (1, len(outputs), max(offsets, 1))
    ]

    def blend() -> Blend:
        free = shifts.expand(task.free_outputs) * bool(offsets)
        padded = functional.pad(free, (task.num_outputs - task.free_outputs, 0))
        return Blend(scale.exp() * shares.softmax(dim=0), padded)

    def loss() -> Tensor:
        return task.loss(blend().of(outputs), labels, class_weights)

    nats = task.nats_per_loss(loss().item())
    deviations = SCALE_DEVIATION, SHARE_DEVIATION, OFFSET_DEVIATION
    optimizer = eager(torch.optim.LBFGS)(
        parameters, max_iter=MOST_STEPS, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = sum((x / d).square().sum() for x, d in zip(parameters, deviations, strict=True))
        total = nats * loss() + prior / (2 * len(labels))
        total.backward()
        return total

    optimizer.step(objective)
    return Blend(*(each.detach() for each in blend()))
