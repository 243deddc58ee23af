"""`trainer evaluate`: a run's scores on the validation and test rows."""

from statistics import fmean, pstdev
from typing import Any

import torch

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.progress import say
from trainer.data.rows import Rows
from trainer.devices import INFERENCE_ADVICE, Loading, explaining_memory
from trainer.results.details import Details
from trainer.results.scoring import node_counts, score_splits, scored_splits
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run
from trainer.runs.training_data import compare_with_training, is_split_anew
from trainer.runs.training_data.seen import held_out
from trainer.training.training_set import if_scorable


def evaluate(
    run: Run, bundle: Bundle, device: torch.device, loading: Loading = "auto"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each seed's scores, with their means; and the details for a report.

    A split that cannot be scored gets None.
    """
    record, best = run.record(), Checkpoint.best_of(run)
    metric, seeds = record.settings["metric"], dict[int, dict[str, float]]()
    with explaining_memory(device, INFERENCE_ADVICE):
        # First, since a bundle that does not suit the model cannot be compared with training's.
        learner = best.restore(run, bundle)
        relabelled = learner.task.relabelled(bundle)
        splits, findings = _rows_to_score(run, relabelled)
        details = Details(relabelled, metric, splits)
        for seed in record.seeds:
            saved = Checkpoint.load(run, seed)
            learner = saved.restore(run, bundle, loading).to(device)
            seeds[seed] = {"seed": seed, "best_epoch": saved.best_epoch, "epochs": saved.epochs}
            seeds[seed] |= score_splits(learner, relabelled, splits, saved.threshold, details)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[best.seed]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds.values())
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds.values())
    result |= node_counts(splits) | findings
    if learner.task.has_threshold:  # That of the seed that `predict` takes.
        result["threshold"] = seeds[best.seed]["threshold"]
    result |= learner.task.summary() | {
        "model": record.model,
        "parameters": learner.num_parameters(),
        "seeds": list(seeds.values()),
        "run": str(run.path),
    }
    return result, details.summary()


def _rows_to_score(run: Run, bundle: Bundle) -> tuple[dict[str, Rows], dict[str, Any]]:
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
    if uses is not None:
        splits = held_out(labelled, uses, bundle, say)
    findings: dict[str, Any] = {
        f"{split}_nodes_left_out": None if uses is None else len(labelled[split]) - len(rows)
        for split, rows in splits.items()
    }
    findings["moved"] = None if moved is None else [move._asdict() for move in moved]
    return {split: if_scorable(bundle, rows) for split, rows in splits.items()}, findings
