"""`trainer fit`: trains each seed of a run, then scores the run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from hopmill import locks
from hopmill.files import write_json
from hopmill.progress import say
from trainer.checkpoint import Checkpoint
from trainer.choice import Choice
from trainer.devices import choose_precision, describe_hardware
from trainer.evaluate import evaluate
from trainer.job import Job
from trainer.resuming import train
from trainer.runs import Run, RunRecord, checksums_of, new_run, reference
from trainer.training_data import TrainingData


def fit(choice: Choice, seeds: Sequence[int], out: Path | None) -> dict[str, Any]:
    job = choice.job()  # First, so that a refused run leaves no folder behind.
    run = Run(out) if out else new_run(choice.folder, choice.model)
    with locks.writing(run.path):
        run.begin(
            RunRecord(
                model=choice.model,
                settings=job.settings.recorded(),
                changed_settings=choice.changed_settings(job),
                recipe=choice.recipe,
                seeds=list(seeds),
                dataset=choice.folder.name,
                bundle_fingerprint=job.bundle.manifest.fingerprint,
                bundle_checksums=checksums_of(job.bundle),
                bundle=reference(job.bundle.path, run.path, choice.root),
            )
        )
        run.keep(job.bundle.preparation())
        run.mark_latest(choice.root)  # Or, were it to stop, an older run would pass for it.
        TrainingData.of(job.bundle, job.settings.scored_nodes).save(run)
        more = f" and {len(job.unlabelled_rows):,} unlabelled ones" if job.self_training else ""
        say(
            f"Training {choice.model} on {len(job.train_rows):,} nodes{more}, on {job.device}, "
            f"in batches of {job.settings.batch_size:,}.\n"
            f"If this stops, repeat the command with --out {run.path} to go on."
        )
        for number, seed in enumerate(seeds, start=1):
            title = f"seed {seed}" + f" ({number} of {len(seeds)})" * (len(seeds) > 1)
            if run.checkpoint_path(seed).exists():
                say(f"{title}: already trained")
            else:
                _train_seed(job, choice.model, run, seed, title)
            run.resume_path(seed).unlink(missing_ok=True)
        result, details = evaluate(run, job.bundle, job.device, job.settings.loading)
        result |= {"speed": _speed(job, run, seeds), "hardware": describe_hardware(job.device)}
        write_json(run.details_path, details)
        write_json(run.metrics_path, result)
    run.mark_latest(choice.root)
    return result


def _train_seed(job: Job, model: str, run: Run, seed: int, title: str) -> None:
    advice = f"To go on from it, give --out {run.path}."
    training = train(job, seed, title, run.resume_path(seed), advice=advice)
    history = training.history
    checkpoint = Checkpoint(
        model=model,
        settings=job.settings.recorded(),
        manifest=job.bundle.manifest.model_dump(),
        weights=history.best_weights,
        threshold=history.best["threshold"],
        seed=seed,
        valid=history.best["valid"],
        best_epoch=history.best_epoch + 1,
        epochs=len(history.epochs),
    )
    write_json(run.history_path(seed), history.epochs)
    checkpoint.save(run.checkpoint_path(seed))
    say(
        f"{title}: kept epoch {checkpoint.best_epoch} of {checkpoint.epochs}, valid {job.metric} "
        f"{checkpoint.valid:.4f} on {len(job.valid_rows):,} labelled nodes. "
        f"Batches were {training.batches.description}."
    )
    if checkpoint.best_epoch == job.settings.epochs:
        say(f"{title}: it was still improving at the last epoch. Try a run with more `epochs`.")


def _speed(job: Job, run: Run, seeds: Sequence[int]) -> dict[str, Any]:
    """Of the training steps, without validation."""
    epochs = [epoch for seed in seeds for epoch in run.history(seed)]
    seconds = sum(epoch["seconds"] for epoch in epochs)
    precision = choose_precision(job.settings.precision, job.device)
    return {
        "epoch_seconds": median(epoch["seconds"] for epoch in epochs),
        "training_seconds": seconds,
        "waiting_share": sum(epoch["waiting_seconds"] for epoch in epochs) / seconds,
        "precision": str(precision).removeprefix("torch."),
    }
