"""`trainer fit`: trains each seed of a run, then scores the run."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hopmill import locks
from hopmill.errors import InputError
from hopmill.files import write_json
from hopmill.progress import say
from hopmill.settings import validate
from hopmill.stopping import uninterrupted
from trainer.bundle import Bundle, Split
from trainer.checkpoint import Checkpoint, load_state, save_state
from trainer.devices import describe_hardware
from trainer.evaluate import evaluate, scorable_rows
from trainer.metrics import METRICS
from trainer.models import MODELS
from trainer.runs import Run, RunRecord, reference
from trainer.training import Training

REPORT_INTERVAL_S = 5.0
MID_EPOCH_SAVE_INTERVAL_S = 60.0


class Fit:
    """Checks all that it can on construction, so that a refused run leaves no folder behind."""

    def __init__(
        self, bundle: Bundle, model: str, overrides: Mapping[str, Any], device: torch.device
    ) -> None:
        self._bundle, self._model, self._device = bundle, model, device
        settings = validate(MODELS[model].settings_type, overrides)
        if (kind := MODELS[model].bundle_kind) != bundle.manifest.kind:
            raise InputError(f"{model} reads a {kind} bundle, and {bundle.path} is not one.")
        bundle.verify()
        if not bundle.manifest.classes:
            raise InputError(
                f"{bundle.path} has no labels. Name their column `label`, or give its name in "
                "dataset.yaml, and repeat `pipeline run`."
            )
        self._train_rows = bundle.for_training().labelled_rows(Split.TRAIN)
        self._valid_rows = scorable_rows(bundle, Split.VALID, settings.scored_nodes)
        if not len(self._train_rows):
            raise InputError(f"{bundle.path} has no labelled training node.")
        labels = bundle.for_training().array("labels")
        if labels.ndim == 1 and np.ptp(labels[self._train_rows]) == 0:
            raise InputError(
                f"The training nodes in {bundle.path} are all of one class. Note that a label "
                "of -1 means no label."
            )
        if not len(self._valid_rows):
            raise InputError(
                f"{bundle.path} has no labelled validation nodes, or they are all of one class "
                "out of two. They are needed to choose the model: change the split or, if the "
                "pipeline made it, ingest.seed or ingest.valid_share."
            )
        self._settings = settings.adapted(len(self._train_rows))
        MODELS[model](self._settings, bundle.manifest)  # Refuses what the bundle cannot serve.

    def run(self, run: Run, seeds: Sequence[int], root: Path) -> dict[str, Any]:
        with locks.writing(run.path):
            run.begin(
                RunRecord(
                    model=self._model,
                    settings=self._settings.model_dump(),
                    seeds=list(seeds),
                    bundle_fingerprint=self._bundle.manifest.fingerprint,
                    bundle=reference(self._bundle.path, run.path, root),
                )
            )
            say(
                f"Training {self._model} on {len(self._train_rows):,} nodes, on {self._device}, "
                f"in batches of {self._settings.batch_size:,}.\n"
                f"If this stops, repeat the command with --out {run.path} to go on."
            )
            for seed in seeds:
                if run.checkpoint_path(seed).exists():
                    say(f"seed {seed}: already trained")
                else:
                    self._train(run, seed)
                run.resume_path(seed).unlink(missing_ok=True)
            result = evaluate(run, self._bundle, self._device)
            result["hardware"] = describe_hardware(self._device)
            write_json(run.metrics_path, result)
        run.mark_latest(root)
        return result

    def _train(self, run: Run, seed: int) -> None:
        manifest = self._bundle.manifest
        torch.manual_seed(seed)
        model = MODELS[self._model](self._settings, manifest)
        model.fit_scaling(self._bundle.for_training(), self._train_rows)
        model.to(self._device)
        training = Training(
            model, self._settings, self._bundle, self._train_rows, self._valid_rows, seed
        )
        if run.resume_path(seed).exists():
            training.load_state_dict(load_state(run.resume_path(seed)))
            say(f"seed {seed}: resuming after epoch {len(training.history.epochs)}")

        history, metric = training.history, METRICS[manifest.task]
        saved = reported = time.monotonic()

        def save_if_older(interval_s: float) -> None:
            nonlocal saved
            if time.monotonic() - saved >= interval_s:
                with uninterrupted():
                    save_state(run.resume_path(seed), training.state_dict())
                saved = time.monotonic()

        try:
            while not training.finished:
                training.run_epoch(after_step=lambda: save_if_older(MID_EPOCH_SAVE_INTERVAL_S))
                save_if_older(REPORT_INTERVAL_S)
                if time.monotonic() - reported >= REPORT_INTERVAL_S:
                    reported, last = time.monotonic(), history.epochs[-1]
                    say(
                        f"seed {seed}, epoch {len(history.epochs)}: loss {last['train_loss']:.4f}, "
                        f"valid {metric} {last['valid']:.4f}"
                    )
        except KeyboardInterrupt:
            save_if_older(0)
            say(f"seed {seed}: saved a checkpoint. To go on from it, give --out {run.path}.")
            raise

        checkpoint = Checkpoint(
            model=self._model,
            settings=self._settings.model_dump(),
            manifest=manifest.model_dump(),
            weights=history.best_weights,
            seed=seed,
            valid=history.epochs[history.best_epoch]["valid"],
            best_epoch=history.best_epoch + 1,
            epochs=len(history.epochs),
        )
        write_json(run.history_path(seed), history.epochs)
        checkpoint.save(run.checkpoint_path(seed))
        say(
            f"seed {seed}: kept epoch {checkpoint.best_epoch} of {checkpoint.epochs}, "
            f"valid {metric} {checkpoint.valid:.4f}"
        )
