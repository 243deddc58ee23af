"""`trainer evaluate`: a run's scores on the validation and test rows."""

from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from trainer.batches import Rows
from trainer.bundle import Bundle, Split
from trainer.checkpoint import Checkpoint
from trainer.inference import score_groups
from trainer.metrics import METRICS
from trainer.runs import Run

DEGREE_GROUPS = 5


def scorable_rows(bundle: Bundle, split: Split, most: int | None) -> Rows:
    """The split's labelled rows, or a fixed sample. None if they cannot define the metric."""
    rows = bundle.labelled_rows(split)
    if most is not None and len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    if bundle.manifest.task == "binary" and bundle.array("labels")[rows].sum() in (0, len(rows)):
        return rows[:0]
    return rows


def evaluate(
    run: Run, bundle: Bundle, device: torch.device, by_degree: bool = False
) -> dict[str, Any]:
    """Each seed's scores, and their means. A split that cannot be scored gets None."""
    record = run.record()
    manifest = Checkpoint.load(run.checkpoint_path(record.seeds[0])).trained_on
    bundle = bundle.with_classes_of(manifest)
    metric = METRICS[manifest.task]
    splits = {
        split.name.lower(): scorable_rows(bundle, split, record.settings["scored_nodes"])
        for split in (Split.VALID, Split.TEST)
    }
    groups = _degree_groups(bundle, splits["test"]) if by_degree else []
    seeds: list[dict[str, Any]] = []
    group_scores: list[list[float | None]] = []
    for seed in record.seeds:
        checkpoint = Checkpoint.load(run.checkpoint_path(seed))
        model = checkpoint.restore(bundle, device)
        entry: dict[str, float] = {
            "seed": seed,
            "best_epoch": checkpoint.best_epoch,
            "epochs": checkpoint.epochs,
        }
        for split, rows in splits.items():
            if len(rows):
                scores, *parts = score_groups(
                    model, bundle, rows, groups if split == "test" else []
                )
                if parts:
                    group_scores.append([part.get(metric) for part in parts])
                entry |= {split: scores.pop(metric)}
                entry |= {f"{split}_{name}": value for name, value in scores.items()}
        seeds.append(entry)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[0]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds)
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds)
    result |= {f"{split}_nodes": len(rows) for split, rows in splits.items()}
    if by_degree:
        degrees = bundle.array("degree")
        result["by_degree"] = [
            {
                "min_degree": int(degrees[group[0]]),
                "max_degree": int(degrees[group[-1]]),
                "nodes": len(group),
                "test": None if None in scores else fmean(scores),
            }
            for group, scores in zip(groups, zip(*group_scores, strict=True), strict=True)
        ]
    if manifest.task == "binary":
        result["positive_class"] = manifest.classes[1]
    return result | {
        "model": record.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seeds": seeds,
        "run": str(run.path),
    }


def _degree_groups(bundle: Bundle, rows: Rows) -> list[Rows]:
    """Equal groups, from the lowest degree up. Nodes of one degree may fall in two."""
    order = rows[np.argsort(bundle.array("degree")[rows], kind="stable")]
    return [group for group in np.array_split(order, DEGREE_GROUPS) if len(group)]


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
    for group in result.get("by_degree", ()):
        score = "none, as it has one class" if group["test"] is None else f"{group['test']:.4f}"
        lines.append(
            f"  degree {group['min_degree']:,} to {group['max_degree']:,}, "
            f"{group['nodes']:,} nodes: {score}"
        )
    if "positive_class" in result:
        lines.append(f"positive class: {result['positive_class']}")
    return "\n".join([*lines, f"run: {result['run']}"])
