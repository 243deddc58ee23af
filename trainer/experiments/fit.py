"""`trainer fit`: trains each seed of a run, then scores the run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from hopmill import locks
from hopmill.files import write_json
from hopmill.known_nodes import save_known_nodes
from hopmill.progress import say
from hopmill.runs import KNOWN_NODES_NAME
from trainer.devices import describe_hardware
from trainer.experiments.choice import Choice
from trainer.metrics import metric_named
from trainer.results.evaluate import evaluate
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run, RunRecord, new_run, reference
from trainer.runs.training_data import TrainingData
from trainer.training.catalog import Setup
from trainer.training.state import Control, on_cpu, save_state


def fit(choice: Choice, seeds: Sequence[int], out: Path | None) -> dict[str, Any]:
    setup, bundle = choice.setup, choice.setup.bundle
    run = Run(out) if out else new_run(choice.folder, choice.model)
    with locks.writing(run.path):
        run.begin(
            RunRecord(
                model=choice.model,
                settings=setup.settings.recorded(),
                changed_settings=choice.changed_settings(),
                recipe=choice.recipe,
                seeds=list(seeds),
                dataset=choice.folder.name,
                bundle_fingerprint=bundle.manifest.fingerprint,
                bundle_checksums=bundle.manifest.checksums,
                bundle=reference(bundle.path, run.path, choice.root),
            )
        )
        run.keep_preparation(bundle.preparation())
        save_known_nodes(bundle, run.path / KNOWN_NODES_NAME)
        run.mark_latest(choice.root)  # Or, if it were stopped, an older run would pass for it.
        TrainingData.of(bundle, setup.settings.scored_nodes).save(run)
        say(
            f"Training {choice.model} on {setup.description}, on {setup.device}.\n"
            f"If this stops, repeat the command with --out {run.path} to go on."
        )
        for number, seed in enumerate(seeds, start=1):
            title = f"seed {seed}" + (f" ({number} of {len(seeds)})" if len(seeds) > 1 else "")
            if run.checkpoint_path(seed).exists():
                say(f"{title}: already trained")
            else:
                _train_seed(setup, choice.model, run, seed, title)
            run.resume_path(seed).unlink(missing_ok=True)
        result, details = evaluate(run, bundle, setup.device, setup.settings.loading)
        result |= {"speed": _speed(setup, run, seeds), "hardware": describe_hardware(setup.device)}
        write_json(run.details_path, details)
        write_json(run.metrics_path, result)
    run.mark_latest(choice.root)
    return result


def _train_seed(setup: Setup, model: str, run: Run, seed: int, title: str) -> None:
    advice = f"To go on from it, give --out {run.path}."
    control = Control(title, run.resume_path(seed), resume_advice=advice)
    learner, history = setup.train(seed, control)
    checkpoint = Checkpoint(
        model=model,
        settings=setup.settings.recorded(),
        manifest=setup.bundle.manifest.model_dump(),
        weights=on_cpu(learner.inputs.state_dict() | learner.weights()),
        threshold=history.best["threshold"],
        seed=seed,
        valid=history.best["valid"],
        best_epoch=history.best_epoch + 1,
        epochs=len(history.epochs),
    )
    write_json(run.history_path(seed), history.epochs)
    save_state(run.checkpoint_path(seed), vars(checkpoint))
    say(
        f"{title}: kept epoch {checkpoint.best_epoch} of {checkpoint.epochs}, valid {setup.metric} "
        f"{metric_named(setup.metric).show(checkpoint.valid)} on "
        f"{len(setup.data.valid_rows):,} labelled nodes. {history.remark}"
    )


def _speed(setup: Setup, run: Run, seeds: Sequence[int]) -> dict[str, Any]:
    """Of the training steps, without validation."""
    epochs = [epoch for seed in seeds for epoch in run.history(seed)]
    seconds = sum(epoch["seconds"] for epoch in epochs)
    return {
        "epoch_seconds": median(epoch["seconds"] for epoch in epochs),
        "training_seconds": seconds,
        "waiting_share": sum(epoch["waiting_seconds"] for epoch in epochs) / seconds,
        "precision": setup.precision,
    }
