"""Whether a device loads and computes what the CPU does, on the first batch of a real bundle."""

import copy

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.batches import Batch
from trainer.training.catalog import MODELS, Setup
from trainer.training.loop import TorchLearner

CPU = torch.device("cpu")
BATCH_SIZE, ROWS = 256, 1024
# Relative to the whole tensor. A GPU may multiply float32 as TF32, which has 10 bits.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.15, "float16": 0.15}


def check_network(model: str, bundle: Bundle, device: torch.device) -> dict[str, bool]:
    setup = Setup(MODELS[model], {"batch_size": BATCH_SIZE}, bundle, device)
    learner = setup.model.new_learner(setup.settings, bundle.manifest, seed=0)
    rows = setup.data.train_rows[:ROWS]
    learner.inputs.fit(setup.data.train_bundle, rows)
    for parameter in learner.network.parameters():  # Many start at zero, which would hide a fault.
        parameter.data += 0.02 * torch.randn_like(parameter)

    def first_batch(of: TorchLearner, loading: str) -> Batch:
        of.inputs.settings = setup.settings.model_copy(update={"loading": loading})
        loader = of.inputs.loader(setup.data.train_bundle, rows)
        return next(loader(rows, BATCH_SIZE, np.random.default_rng(0)))

    expected, moved = first_batch(learner, "foreground"), copy.deepcopy(learner).to(device)
    checks = {}
    for loading in ("device", "background", "foreground"):
        batch = first_batch(moved, loading)
        error = _error(batch.tensors, expected.tensors)
        checks[f"{model}, loading={loading}: batches differ by {error:.1g}"] = error < 1e-5
    exact = _step(learner, expected, "float32")
    for precision in dict.fromkeys(["float32", setup.precision]):
        with setup.working():
            error = _error(_step(moved, batch, precision), exact)
        name = f"{model}, {precision}: outputs and gradients differ by {error:.1g}"
        checks[name] = error < TOLERANCES[precision]
    return checks


def _step(learner: TorchLearner, batch: Batch, precision: str) -> tuple[Tensor, Tensor]:
    """The outputs and all the gradients, with no random draws."""
    is_mixed, network = precision != "float32", learner.network.eval()
    dtype = getattr(torch, precision) if is_mixed else None
    with torch.autocast(batch.labels.device.type, dtype, is_mixed):
        outputs = network(*batch.tensors)
        loss = learner.task.loss(outputs, batch.labels)
    gradients = torch.autograd.grad(BATCH_SIZE * loss, [*network.parameters()])
    return outputs.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def _error(found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = ((a.cpu().double(), b.double()) for a, b in zip(found, expected, strict=True))
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
