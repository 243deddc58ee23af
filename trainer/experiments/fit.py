"""`trainer fit`: trains each seed of a run, then scores the run."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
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
from trainer.results.evaluate import evaluate, scored_splits
from trainer.results.reasons import keep_typical_rows
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run, RunRecord, new_run, reference
from trainer.runs.training_data import TrainingData
from trainer.training.catalog import Setup
from trainer.training.forecast import Forecast, Part
from trainer.training.learner import Learner
from trainer.training.state import Control, Weights, on_cpu, save_state

# Part of a bounded time is left for scoring. A training row costs about as much as so many scored.
SCORED_ROWS_PER_TRAINING_ROW = 12
LEAST_SCORING_SHARE, MOST_SCORING_SHARE = 0.15, 0.6
TRAINING = Part("training")


def fit(
    choice: Choice,
    seeds: Sequence[int],
    out: Path | None,
    refit: bool = False,
    finish_by: float = math.inf,
    started: float | None = None,
) -> dict[str, Any]:
    """`started` and `finish_by` are on the monotonic clock. The seeds share the time until then."""
    setup, bundle = choice.setup, choice.setup.bundle
    run = Run(out) if out else new_run(choice.folder, choice.model)
    record = RunRecord(
        model=choice.model,
        settings=setup.settings.recorded(),
        changed_settings=choice.changed_settings(),
        recipe=choice.recipe,
        seeds=list(seeds),
        refit=refit,
        dataset=choice.folder.name,
        bundle_fingerprint=bundle.manifest.fingerprint,
        bundle_checksums=bundle.manifest.checksums,
        bundle=reference(bundle.path, run.path, choice.root),
    )
    with locks.writing(run.path):
        run.begin(record)
        run.keep_preparation(bundle.preparation())
        save_known_nodes(bundle, run.path / KNOWN_NODES_NAME)
        run.mark_latest(choice.root)  # Or, if it were stopped, an older run would pass for it.
        TrainingData.of(bundle, record).save(run)
        say(
            f"Training {choice.model} on {setup.description}, on {setup.device}.\n"
            f"If this stops, repeat the command with --out {run.path} to go on."
        )
        if not setup.data.train_bundle.array("degree")[setup.data.train_rows].any():
            when = " before its time" if bundle.manifest.is_timed else ""
            say(f"Warning: no training node has a neighbour{when}. Check the ids of the edges.")
        splits = scored_splits(bundle, setup.settings.scored_nodes)
        scored, now = sum(map(len, splits.values())), time.monotonic()
        finish_by = now + (1 - _scoring_share(setup, scored)) * (finish_by - now)
        rows_a_seed = len(splits["valid"]) if refit else scored
        forecast = Forecast(started, finish_by, len(seeds) * rows_a_seed)
        with forecast.shown():
            _train_seeds(setup, run, finish_by, forecast)
            forecast.begin_scoring()
            result, details = evaluate(run, bundle, setup.device, setup.settings.loading)
        result |= {"speed": _speed(setup, run, result), "hardware": describe_hardware(setup.device)}
        write_json(run.details_path, details)
        write_json(run.metrics_path, result)
    run.mark_latest(choice.root)
    return result


def _train_seeds(setup: Setup, run: Run, finish_by: float, forecast: Forecast) -> None:
    """All that an earlier command has not."""
    record, advice = run.record(), f"To go on from it, give --out {run.path}."
    count, parts = len(record.seeds), _parts_left(setup, run)
    remarks: set[str] = set()
    for number, seed in enumerate(record.seeds, start=1):
        title = f"seed {seed}" + (f" ({number} of {count})" if count > 1 else "")
        whole = Control(
            title,
            run.resume_path(seed),
            resume_advice=advice,
            finish_by=finish_by,
            forecast=forecast,
            remarks=remarks,
        )
        control = whole.within(1 / (count - number + 1))
        if not parts[seed]:
            say(f"{title}: already trained")
        while parts[seed]:
            part = parts[seed].pop(0)
            with forecast.part(part, later=[*chain(*parts.values())]):
                if part == TRAINING:
                    _train_seed(setup, run, seed, control.within(0.5 if record.refit else 1))
                else:
                    _refit_seed(setup, run, seed, control.part("refit"))
        control.forget()


def _parts_left(setup: Setup, run: Run) -> dict[int, list[Part]]:
    """By seed. Its training and its refit each end in a checkpoint."""
    record, data = run.record(), setup.data
    refit = []
    if record.refit:
        rows = len(data.with_every_label().train_rows)
        refit = [Part("refit", rows / (len(data.train_rows) + len(data.valid_rows)))]

    def left_of(seed: int) -> list[Part]:
        if run.checkpoint_path(seed).exists():
            return []
        is_trained = run.checkpoint_path(seed, before_refit=record.refit).exists()
        return [*refit] if is_trained else [TRAINING, *refit]

    return {seed: left_of(seed) for seed in record.seeds}


def _scoring_share(setup: Setup, scored: int) -> float:
    share = scored / (scored + SCORED_ROWS_PER_TRAINING_ROW * len(setup.data.train_rows))
    return min(max(share, LEAST_SCORING_SHARE), MOST_SCORING_SHARE)


def _train_seed(setup: Setup, run: Run, seed: int, control: Control) -> None:
    record, (learner, history) = run.record(), setup.train(seed, control)
    with setup.working():
        learner.calibrate(setup.data, history)
        if learner.can_explain:
            keep_typical_rows(run, learner, setup.data.train_bundle, setup.data.train_rows)
    checkpoint = Checkpoint(
        model=record.model,
        settings=setup.settings.recorded(),
        manifest=setup.bundle.manifest.model_dump(),
        weights=_weights_of(learner),
        threshold=history.best["threshold"],
        seed=seed,
        valid=history.best["valid"],
        best_epoch=history.best_epoch + 1,
        epochs=len(history.epochs),
        calibration=[*(learner.calibration or ())],
        members=history.members,
    )
    write_json(run.history_path(seed), history.epochs)
    save_state(run.checkpoint_path(seed, before_refit=record.refit), vars(checkpoint))
    kept = f"epoch {checkpoint.best_epoch} of {checkpoint.epochs}"
    say(
        f"{control.title}: kept {'a blend' if history.members else kept}, valid {setup.metric} "
        f"{metric_named(setup.metric).show(checkpoint.valid)} on "
        f"{len(setup.data.valid_rows):,} labelled {setup.bundle.manifest.row_noun}. "
        f"{history.remark}".rstrip()
    )


def _refit_seed(setup: Setup, run: Run, seed: int, control: Control) -> None:
    """What was chosen on validation stays: the epochs, blend, calibration and threshold."""
    chosen = Checkpoint.load(run.checkpoint_path(seed, before_refit=True))
    data = setup.data.with_every_label()
    rows = f"{len(data.train_rows):,} labelled {setup.bundle.manifest.row_noun}"
    say(f"{control.title}: on all {rows}")
    with setup.working():
        learner = chosen.restore(run, setup.bundle, setup.settings.loading).to(setup.device)
        learner.refit(data, chosen.best_epoch, control)
    if control.is_time_up():
        say(f"Warning: {control.title} ran out of time, and may be undertrained. Raise --minutes.")
    save_state(run.checkpoint_path(seed), vars(replace(chosen, weights=_weights_of(learner))))


def _weights_of(learner: Learner) -> Weights:
    return on_cpu(learner.inputs.state_dict() | learner.weights())


def _speed(setup: Setup, run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """Of the training steps, without validation. An ensemble's time is that of all its members."""
    epochs = [epoch for entry in result["seeds"] for epoch in run.history(entry["seed"])]
    seconds = sum(epoch["seconds"] for epoch in epochs)
    of_members = len(result["seeds"]) * sum(each["seconds"] for each in result.get("members", ()))
    return {
        "epoch_seconds": median(e["seconds"] / (e.get("timed_share") or 1) for e in epochs),
        "training_seconds": of_members or seconds,
        "waiting_share": sum(epoch["waiting_seconds"] for epoch in epochs) / (seconds or 1),
        "precision": setup.precision,
    }
