"""Whether a device loads and computes what the CPU does, on the first batch of a real bundle."""

import copy
import warnings

import numpy as np
import torch

from hopmill.bundle import Bundle
from trainer.data.batches import Batch, Tensors
from trainer.training.catalog import MODELS, Setup
from trainer.training.loop import TorchLearner

BATCH_SIZE, ROWS = 256, 1024
# Relative errors. In float32 they are of each parameter's gradient, and else of all together.
EXACT_TOLERANCE, MIXED_TOLERANCE = 0.02, 0.15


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
    exact = _step(learner, expected, torch.float32)
    mixed = torch.float16 if setup.precision == "float16" else torch.bfloat16
    with setup.working():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            error = _error(_step(moved, batch, torch.float32), exact)
        checks[f"{model}, float32: results differ by {error:.1g}"] = error < EXACT_TOLERANCE
        error = _error(_joined(_step(moved, batch, mixed)), _joined(exact))
        checks[f"{model}, mixed: results differ by {error:.1g}"] = error < MIXED_TOLERANCE
        if device.type == "cuda":
            checks[f"{model}: a step never waits for the GPU"] = not _waits(moved, batch, mixed)
    return checks


def _step(learner: TorchLearner, batch: Batch, dtype: torch.dtype) -> Tensors:
    """The outputs and each gradient, with no random draws."""
    is_mixed, network = dtype != torch.float32, learner.network.eval()
    with torch.autocast(batch.labels.device.type, dtype if is_mixed else None, is_mixed):
        outputs = network(*batch.tensors)
        loss = learner.task.loss(outputs, batch.labels)
    return outputs.detach(), *torch.autograd.grad(BATCH_SIZE * loss, [*network.parameters()])


def _joined(results: Tensors) -> Tensors:
    outputs, *gradients = results
    return outputs, torch.cat([gradient.flatten() for gradient in gradients])


def _waits(learner: TorchLearner, batch: Batch, dtype: torch.dtype) -> bool:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        _step(learner, batch, dtype)
        torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _error(found: Tensors, expected: Tensors) -> float:
    pairs = ((a.cpu().double(), b.double()) for a, b in zip(found, expected, strict=True))
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
