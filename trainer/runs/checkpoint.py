"""One trained seed of a run, on disk."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hopmill.bundle import Bundle, Manifest
from hopmill.columns import MISSING_FEATURES
from hopmill.history import AS_OF, SCORE_NOW
from hopmill.layout import BUNDLE_STAGES, DatasetFolder
from hopmill.wording import as_typed
from trainer.devices import Loading, choose_device
from trainer.metrics import metric_named
from trainer.runs.folder import Run, find_finished_run
from trainer.runs.migrations import with_added_settings
from trainer.tasks.blending import Blend
from trainer.tasks.scoring import mean_margin
from trainer.training.catalog import MODELS
from trainer.training.learner import Learner
from trainer.training.state import Weights, load_from, load_state


@dataclass(frozen=True)
class Checkpoint:
    model: str
    settings: dict[str, Any]
    manifest: dict[str, Any]  # Of the bundle that it was trained on.
    weights: Weights  # The learner's, and its inputs' statistics.
    threshold: float  # As a margin. It is 0 for a task that has none.
    seed: int
    valid: float
    best_epoch: int  # Counted from 1.
    epochs: int
    calibration: list[Tensor] | None = None  # A `Blend`, or empty. Hopmill 0.1 made none.
    members: list[dict[str, Any]] = field(default_factory=list)  # Of an ensemble.

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_state(path))

    @classmethod
    def all_of(cls, run: Run, before_refit: bool = False) -> list[Self]:
        """From the seed that validated best down."""
        record = run.record()
        merit = metric_named(record.settings["metric"]).merit
        every = (cls.load(run.checkpoint_path(seed, before_refit)) for seed in record.seeds)
        return sorted(every, key=lambda checkpoint: -merit(checkpoint.valid))

    def restore(self, run: Run, bundle: Bundle, loading: Loading = "auto") -> Learner:
        """Its learner, on the CPU and ready to read `bundle`, unless that does not suit it."""
        model, trained_on = MODELS[self.model], Manifest.model_validate(self.manifest)
        settings = model.settings_type(
            **with_added_settings(self.model, self.settings), loading=loading
        )
        learner = model.new_learner(settings, trained_on, self.seed)
        load_from(self.weights, learner.inputs)
        learner.load_weights(self.weights)
        learner.calibration = Blend(*self.calibration) if self.calibration else None
        learner.inputs.match(bundle, partial(like_advice, run, trained_on, bundle))
        return learner


def predicting_seeds(checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
    """All of them. But a run of Hopmill 0.1 predicts as it always has, with its best seed."""
    return checkpoints[:1] if checkpoints[0].calibration is None else checkpoints


def threshold_of(checkpoints: Sequence[Checkpoint]) -> float:
    """Of the seeds' mean: as a probability, it is the mean of theirs. The best seed is first."""
    margins = torch.tensor(
        [each.threshold for each in predicting_seeds(checkpoints)], dtype=torch.float64
    )
    return mean_margin(margins).item()


def open_run(
    run_name: str | None, bundle_path: Path | None, root: Path, device: str | None
) -> tuple[Run, Bundle, torch.device]:
    """From the options that `evaluate` and `predict` share."""
    run = find_finished_run(root, run_name)
    return run, run.open_bundle(bundle_path), choose_device(device)


def like_advice(run: Run, trained_on: Manifest, bundle: Bundle) -> str:
    """The command that prepares the bundle's export for the run, and where its result will be."""
    if not run.preparation_path.exists() and not trained_on.lacks_its_fills:
        # A run from Hopmill 0.1 has none, and the pipeline cannot read its checkpoint.
        with suppress(OSError):
            run.keep_preparation(trained_on.preparation())
    options = ["--like", str(run.path.absolute())]
    # It keeps the settings that this export needed, or its user chose, if no row changes meaning.
    old, new = trained_on.settings, bundle.manifest.settings
    strict_values = {
        "ingest.unknown_endpoints": "error",
        MISSING_FEATURES: "error",
        f"{BUNDLE_STAGES[trained_on.kind]}.rows": "split",
    }
    for key, strict in strict_values.items():
        if old.get(key) == strict and new.get(key, strict) != strict:
            options += ["--set", f"{key}={as_typed(new[key])}"]

    for key in (SCORE_NOW, AS_OF):  # They say which moment is wanted, and --like brings neither.
        if key in bundle.manifest.given_settings:
            options += ["--set", f"{key}={as_typed(new[key])}"]

    path = bundle.path.absolute()
    folder = DatasetFolder(path.parent.parent)
    if path.parent != folder.bundles or not folder.store.is_dir():
        command = shlex.join(["pipeline", "run", "--dataset", "EXPORT", *options])
        return f"To prepare it for this run, put the path of its raw files for EXPORT:\n  {command}"
    variant = path.name.partition("-")[2] or None
    where = ["--dataset", folder.name, "--root", str(folder.path.parent)]
    where += ["--variant", variant] if variant else []
    return (
        f"To prepare it for this run, as {folder.bundle(trained_on.kind, variant)}:\n"
        f"  {shlex.join(['pipeline', 'run', *where, *options])}"
    )
