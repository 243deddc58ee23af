"""`trainer evaluate`: a run's scores on the validation and test rows, and what lies behind them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import torch

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.progress import say
from trainer.data.batches import Loader
from trainer.data.rows import Rows, describe_row, extreme_value_advice
from trainer.devices import INFERENCE_ADVICE, Loading, explaining_memory
from trainer.results.details import Details
from trainer.runs.checkpoint import Checkpoint, threshold_of
from trainer.runs.folder import Run
from trainer.runs.training_data import compare_with_training, held_out, is_split_anew
from trainer.tasks.scoring import probability_of
from trainer.training.learner import Outputs, Predictor
from trainer.training.training_set import if_scorable, scored_rows


def evaluate(
    run: Run, bundle: Bundle, device: torch.device, loading: Loading = "auto"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each seed's scores, with their means; and the details for a report.

    A split that cannot be scored gets None.
    """
    record = run.record()
    # A refitted model has seen every label of its own bundle, so there its forerunner is scored.
    before_refit = (is_own := record.is_held_by(bundle.manifest.checksums)) and record.refit
    best, *_ = checkpoints = Checkpoint.all_of(run, before_refit)
    metric, seeds, baselines = record.settings["metric"], [], defaultdict(list)
    with explaining_memory(device, INFERENCE_ADVICE):
        # First, since a bundle that does not suit the model cannot be compared with training's.
        learner = best.restore(run, bundle)
        relabelled = learner.task.relabelled(bundle)
        splits, findings = _rows_to_score(run, relabelled, before_refit)
        threshold = threshold_of(checkpoints)
        details = Details(relabelled, learner.task, metric, threshold, splits)
        for saved in sorted(checkpoints, key=lambda saved: saved.seed):
            learner = saved.restore(run, bundle, loading).to(device)
            entry = {"seed": saved.seed, "best_epoch": saved.best_epoch, "epochs": saved.epochs}
            seeds.append(
                entry | score_splits(learner, relabelled, splits, saved.threshold, details)
            )
            details.weigh_columns(learner, run)
            for name, (baseline, its_threshold) in learner.baselines().items():
                baselines[name].append(score_splits(baseline, relabelled, splits, its_threshold))
        for note in () if is_own else learner.notes_on(bundle):
            say(note)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[0]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds)
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds)
    result |= node_counts(splits) | findings | details.headline(result[details.split])
    if learner.task.has_threshold:
        result["threshold"] = probability_of(threshold)
    if baselines:
        result["baselines"] = {name: _means(each, splits) for name, each in baselines.items()}
        result["members"] = [
            {"name": each[0]["name"]} | _means(each, ("valid", "share", "seconds"))
            for each in zip(*(saved.members for saved in checkpoints), strict=True)
        ]
    result |= learner.task.summary() | {
        "model": record.model,
        "refit": record.refit,
        "is_timed": bundle.manifest.is_timed,
        "parameters": learner.num_parameters(),
        "seeds": seeds,
        "run": str(run.path),
    }
    return result, details.summary()


def _means(entries: Sequence[dict[str, float]], keys: Iterable[str]) -> dict[str, float | None]:
    return {
        key: fmean(each[key] for each in entries) if key in entries[0] else None for key in keys
    }


def _rows_to_score(
    run: Run, bundle: Bundle, before_refit: bool
) -> tuple[dict[str, Rows], dict[str, Any]]:
    """Each split's rows, less those that the run has seen; and the result's keys about that.

    A key is None where the run cannot tell.
    """
    labelled = splits = scored_splits(bundle, run.record().settings["scored_nodes"])
    uses, moved, notes = compare_with_training(run, bundle)
    if uses is None and is_split_anew(run, bundle):
        raise InputError(
            f"{bundle.path} has this run's nodes with another split, and neither the run's own "
            "bundle nor a record of it is left to say which nodes it was trained on. A score "
            "could include them. Put its bundle back, or train again."
        )
    for note in notes:
        say(note)
    if before_refit:
        splits = labelled | {"test": labelled["test"][:0]}
    elif uses is not None:
        splits = held_out(labelled, uses, bundle, say)
    findings: dict[str, Any] = {
        f"{split}_nodes_left_out": None if uses is None else len(labelled[split]) - len(rows)
        for split, rows in splits.items()
    }
    findings["moved"] = None if moved is None else [move._asdict() for move in moved]
    return {split: if_scorable(bundle, rows) for split, rows in splits.items()}, findings


def scored_splits(bundle: Bundle, most: int | None) -> dict[str, Rows]:
    return {s.name.lower(): scored_rows(bundle, s, most) for s in (Split.VALID, Split.TEST)}


def node_counts(splits: dict[str, Rows]) -> dict[str, int]:
    return {f"{split}_nodes": len(rows) for split, rows in splits.items()}


def score_splits(
    learner: Predictor,
    bundle: Bundle,
    splits: dict[str, Rows],
    threshold: float,
    details: Details | None = None,
) -> dict[str, float]:
    """One seed's entry in a result. Each split is read once, and that pass feeds the details."""
    task, metric, loader = learner.task, learner.settings.metric, learner.inputs.loader(bundle)
    groups = learner.inputs.batched_together(bundle)
    entry = {"threshold": probability_of(threshold)} if task.has_threshold else {}
    for split, rows in splits.items():
        if not len(rows):
            continue
        outputs = finite_outputs(learner, loader, groups.get(split, rows), bundle)
        if groups:
            outputs = map(partial(Outputs.only, rows=rows), outputs)
        if details and split == details.split:
            by_metric = details.score(learner, outputs, threshold).by_metric
        else:
            by_metric = learner.score(outputs, threshold).by_metric
        entry[split] = by_metric[metric]
        entry |= {f"{split}_{name}": value for name, value in by_metric.items() if name != metric}
    if details:
        details.weigh_hops(learner, loader)
    return entry


def finite_outputs(
    learner: Predictor, loader: Loader, rows: Rows, bundle: Bundle
) -> Iterator[Outputs]:
    """Its outputs, with an error at the first that is not a finite number."""
    for batch in learner.outputs(loader, rows):
        is_finite = batch.values.isfinite().all(dim=1).cpu().numpy()
        if not is_finite.all():
            advice = extreme_value_advice(bundle) or (
                "Look for an extreme value in the columns of that node and of its neighbours, "
                "or train again with a lower learning_rate."
            )
            raise InputError(
                f"The model's output for {describe_row(bundle, batch.rows[is_finite.argmin()])} of "
                f"{bundle.path} is not a finite number, so nothing is scored or written. {advice}"
            )
        yield batch
