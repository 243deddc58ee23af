"""`trainer evaluate`: a run's scores on the validation and test rows."""

from statistics import fmean, pstdev
from typing import Any

import torch

from hopmill.errors import InputError
from trainer.batches import Rows
from trainer.bundle import Bundle, Split
from trainer.checkpoint import Checkpoint
from trainer.inference import score_rows
from trainer.metrics import METRICS
from trainer.runs import Run


def scorable_rows(bundle: Bundle, split: Split) -> Rows:
    """The split's labelled rows, or none when they cannot define the task's metric."""
    rows = bundle.labelled_rows(split)
    if bundle.manifest.task == "binary" and bundle.array("labels")[rows].sum() in (0, len(rows)):
        return rows[:0]
    return rows


def evaluate(run: Run, bundle: Bundle, device: torch.device) -> dict[str, Any]:
    """Each seed's scores, and their means. A split that cannot be scored gets None."""
    record, manifest = run.record(), bundle.manifest
    metric = METRICS[manifest.task]
    splits = {
        split.name.lower(): scorable_rows(bundle, split) for split in (Split.VALID, Split.TEST)
    }
    seeds: list[dict[str, Any]] = []
    for seed in record.seeds:
        checkpoint = Checkpoint.load(run.checkpoint_path(seed))
        model = checkpoint.restore(bundle, device)
        if checkpoint.trained_on.classes != manifest.classes:
            raise InputError(f"{bundle.path} has other classes than this run was trained on.")
        entry: dict[str, float] = {
            "seed": seed,
            "best_epoch": checkpoint.best_epoch,
            "epochs": checkpoint.epochs,
        }
        for split, rows in splits.items():
            if len(rows):
                scores = score_rows(model, bundle, rows)
                entry |= {split: scores.pop(metric)}
                entry |= {f"{split}_{name}": value for name, value in scores.items()}
        seeds.append(entry)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[0]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds)
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds)
    if manifest.task == "binary":
        result["positive_class"] = manifest.classes[1]
    return result | {
        "model": record.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seeds": seeds,
        "run": str(run.path),
    }


def summarise(result: dict[str, Any]) -> str:
    lines = []
    for split in ("valid", "test"):
        line = f"{split} {result['metric']}: "
        if result[split] is None:
            line += "none, as the split has no labels or only one class"
        else:
            line += f"{result[split]:.4f}"
            if len(result["seeds"]) > 1:
                line += f" +/- {result[f'{split}_deviation']:.4f} over {len(result['seeds'])} seeds"
            if "positive_class" in result:
                line += f" (average precision {result[f'{split}_average_precision']:.4f})"
        lines.append(line)
    if "positive_class" in result:
        lines.append(f"positive class: {result['positive_class']}")
    return "\n".join([*lines, f"run: {result['run']}"])
