"""One trained seed of a run, on disk."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from hopmill.bundle import Bundle, Manifest
from hopmill.columns import MISSING_FEATURES
from hopmill.layout import BUNDLE_STAGES, DatasetFolder
from hopmill.wording import as_typed
from trainer.devices import Loading, choose_device
from trainer.metrics import metric_named
from trainer.runs.folder import Run, find_finished_run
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

    @classmethod
    def load(cls, run: Run, seed: int) -> Self:
        return cls(**load_state(run.checkpoint_path(seed)))

    @classmethod
    def best_of(cls, run: Run) -> Self:
        """That of the seed that validated best."""
        record = run.record()
        merit = metric_named(record.settings["metric"]).merit
        return max((cls.load(run, seed) for seed in record.seeds), key=lambda c: merit(c.valid))

    def restore(self, run: Run, bundle: Bundle, loading: Loading = "auto") -> Learner:
        """Its learner, on the CPU and ready to read `bundle`, unless that does not suit it."""
        model, trained_on = MODELS[self.model], Manifest.model_validate(self.manifest)
        settings = model.settings_type(**self.settings, loading=loading)
        learner = model.new_learner(settings, trained_on, self.seed)
        load_from(self.weights, learner.inputs)
        learner.load_weights(self.weights)
        learner.inputs.match(bundle, partial(like_advice, run, trained_on, bundle))
        return learner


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
