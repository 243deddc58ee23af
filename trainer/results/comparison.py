"""`trainer runs`: one line for each run. It needs neither torch nor the bundles."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopmill.errors import InputError
from hopmill.progress import say
from hopmill.runs import find_run_path, known_runs
from trainer.runs.folder import Run

SCORES = ("valid", "valid_deviation", "test", "test_deviation", "parameters")
COUNTS = ("valid_nodes", "test_nodes")


def compare(root: Path, names: Sequence[str], dataset: str | None) -> list[dict[str, Any]]:
    """By dataset and metric, and then from the best on validation down."""
    if names:
        rows = [_row(Run(find_run_path(root, name))) for name in names]
    else:
        rows = []
        for run in map(Run, known_runs(root)):
            try:
                rows.append(_row(run))
            except InputError as error:  # One bad folder should not hide the others.
                say(f"Left out: {error}")
    return sorted(
        (row for row in rows if dataset in (None, row["dataset"])),
        key=lambda row: (
            row["dataset"],
            row["metric"],
            math.inf if row["valid"] is None else -row["valid"],
            row["run"],
        ),
    )


def _row(run: Run) -> dict[str, Any]:
    record = run.record()
    metrics = run.read(run.metrics_path) if run.is_scored() else {}
    return {
        "run": str(run.path),
        "dataset": record.dataset,
        "bundle": Path(record.bundle).name,
        "model": record.model,
        "recipe": record.recipe,
        "metric": record.settings["metric"],
        **{key: metrics.get(key) for key in (*SCORES, *COUNTS)},
        "training_seconds": metrics["speed"]["training_seconds"] if metrics else None,
        "seeds": len(record.seeds),
        "finished": bool(metrics),
        "settings": {key: v for key, v in record.changed_settings.items() if key != "metric"},
    }
