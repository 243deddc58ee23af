"""`trainer evaluate`: a run's scores on the validation and test rows."""

from functools import partial
from statistics import fmean, pstdev
from typing import Any

import torch

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.progress import say
from trainer.batches import Rows
from trainer.checkpoint import Checkpoint
from trainer.config import Loading, Metric
from trainer.details import Details
from trainer.devices import INFERENCE_ADVICE, explaining_memory
from trainer.finite import checked
from trainer.inference import Inferred, infer
from trainer.job import batched_together, if_scorable, scored_splits
from trainer.metrics import Scorer, probability_of
from trainer.models.base import Model
from trainer.runs import Run
from trainer.training_data import compare_with_training, is_split_anew
from trainer.training_data.seen import held_out


def evaluate(
    run: Run, bundle: Bundle, device: torch.device, loading: Loading = "auto"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each seed's scores, with their means, and the details for a report.

    A split that cannot be scored gets None.
    """
    record = run.record()
    first = Checkpoint.load(run.checkpoint_path(record.seeds[0]))
    manifest, metric = first.trained_on, record.settings["metric"]
    relabelled = bundle.with_classes_of(manifest)
    groups = None
    with explaining_memory(device, INFERENCE_ADVICE):
        # Restoring also refuses a bundle that does not suit, before it is compared with training's.
        if first.restore(bundle, device, loading).rows_interact:
            groups = batched_together(relabelled, record.settings["scored_nodes"])
    splits, findings = _rows_to_score(run, relabelled)
    details, seeds, validated = Details(relabelled, metric, splits), [], []
    with explaining_memory(device, INFERENCE_ADVICE):
        for seed in record.seeds:
            checkpoint = Checkpoint.load(run.checkpoint_path(seed))
            model = checkpoint.restore(bundle, device, loading)
            entry: dict[str, float] = {
                "seed": seed,
                "best_epoch": checkpoint.best_epoch,
                "epochs": checkpoint.epochs,
            }
            if manifest.task != "multiclass":
                entry["threshold"] = probability_of(checkpoint.threshold)
            entry |= score_splits(
                model, relabelled, splits, metric, checkpoint.threshold, details, groups
            )
            seeds.append(entry)
            validated.append(checkpoint.valid)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[0]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds)
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds)
    result |= node_counts(splits) | findings
    if manifest.task != "multiclass":  # That of the seed that `predict` takes.
        result["threshold"] = seeds[validated.index(max(validated))]["threshold"]
    if manifest.task == "binary":
        result["positive_class"] = manifest.classes[1]
    result |= {
        "model": record.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seeds": seeds,
        "run": str(run.path),
    }
    return result, details.summary()


def _rows_to_score(run: Run, bundle: Bundle) -> tuple[dict[str, Rows], dict[str, Any]]:
    """Each split's rows, less those that the run has seen; and the result's keys about that.

    A key is None where the run cannot tell.
    """
    labelled = splits = scored_splits(bundle, run.record().settings["scored_nodes"])
    comparison = compare_with_training(run, bundle)
    if comparison.uses is None and is_split_anew(run, bundle):
        raise InputError(
            f"{bundle.path} has this run's nodes with another split, and neither the run's own "
            "bundle nor a record of it is left to say which nodes it was trained on. A score "
            "could include them. Put its bundle back, or train again."
        )
    comparison.say_notes()
    findings: dict[str, Any] = dict.fromkeys(
        ["valid_nodes_left_out", "test_nodes_left_out", "moved"]
    )
    if comparison.uses is not None:
        splits, notes = held_out(labelled, comparison.uses, bundle)
        for note in notes:
            say(note)
        for split, rows in splits.items():
            findings[f"{split}_nodes_left_out"] = len(labelled[split]) - len(rows)
    if comparison.moved is not None:
        findings["moved"] = [move._asdict() for move in comparison.moved]
    return {split: if_scorable(bundle, rows) for split, rows in splits.items()}, findings


def node_counts(splits: dict[str, Rows]) -> dict[str, int]:
    return {f"{split}_nodes": len(rows) for split, rows in splits.items()}


def score_splits(
    model: Model,
    bundle: Bundle,
    splits: dict[str, Rows],
    metric: Metric,
    threshold: float,
    details: Details | None = None,
    groups: dict[str, Rows] | None = None,
) -> dict[str, float]:
    """One pass over each split, from which the details are taken too.

    With `groups`, a split's rows are scored in the batches of its whole group.
    """
    batches, entry = model.batches(bundle), {}
    for split, rows in splits.items():
        if len(rows):
            scorer = Scorer(bundle.manifest, metric, threshold)
            outputs = checked(infer(model, batches, groups[split] if groups else rows), bundle)
            if groups:
                outputs = map(partial(Inferred.only, rows=rows), outputs)
            if details and split == details.split:
                outputs = details.watch(outputs, scorer)
            for batch in outputs:
                scorer.add(batch.logits, batch.labels)
            scores = scorer.scores()
            entry[split] = scores.pop(metric)
            entry |= {f"{split}_{name}": value for name, value in scores.items()}
    if details:
        details.weigh_hops(model, batches)
    return entry


def summarise(result: dict[str, Any]) -> str:
    lines = []
    for split in ("valid", "test"):
        line = f"{split} {result['metric']}: "
        if result[split] is None:
            line += "none, as the scored nodes have no labels or only one class"
        else:
            line += f"{result[split]:.4f}"
            if len(result["seeds"]) > 1:
                line += f" +/- {result[f'{split}_deviation']:.4f} over {len(result['seeds'])} seeds"
            line += f" on {result[f'{split}_nodes']:,} labelled nodes"
            if "positive_class" in result:
                names = ("average_precision", "precision", "recall")
                beside = (name for name in names if name != result["metric"])
                scores = ", ".join(f"{name} {result[f'{split}_{name}']:.4f}" for name in beside)
                line += f" ({scores.replace('_', ' ')})"
        if left_out := result[f"{split}_nodes_left_out"]:
            line += f"; {left_out:,} more are left out, as the run has seen their labels"
        lines.append(line)
    for group in result.get("by_degree", ()):
        score = "none, as it has one class" if group["test"] is None else f"{group['test']:.4f}"
        lines.append(
            f"  degree {group['min_degree']:,} to {group['max_degree']:,}, "
            f"{group['nodes']:,} nodes: {score}"
        )
    if "positive_class" in result:
        lines.append(f"positive class: {result['positive_class']}")
    if "threshold" in result:
        whose = ", for the seed that validated best" if len(result["seeds"]) > 1 else ""
        lines.append(f"threshold: a probability above {result['threshold']:.3g}{whose}")
    return "\n".join([*lines, f"run: {result['run']}"])
