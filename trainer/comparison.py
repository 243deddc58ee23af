"""`trainer runs`: one line for each run. It needs neither torch nor the bundles."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from hopmill.errors import InputError
from hopmill.progress import say
from hopmill.sizes import format_duration
from hopmill.wording import assigned
from trainer.datasets import find_dataset
from trainer.runs import Run, find_run, known_runs

SCORES = ("valid", "valid_deviation", "test", "test_deviation", "parameters")
COUNTS = ("valid_nodes", "test_nodes")
UNWRAPPED_WIDTH = 10_000


def compare(root: Path, names: Sequence[str], dataset: str | None) -> list[dict[str, Any]]:
    """By dataset and metric, and then from the best on validation down."""
    only = find_dataset(root, dataset).name if dataset else None
    if names:
        rows = [_row(find_run(root, name)) for name in names]
    else:
        rows = []
        for run in map(Run, known_runs(root)):
            try:
                rows.append(_row(run))
            except InputError as error:  # One bad folder should not hide the others.
                say(f"Left out: {error}")
    return sorted(
        (row for row in rows if only in (None, row["dataset"])),
        key=lambda row: (
            *_group(row),
            math.inf if row["valid"] is None else -row["valid"],
            row["run"],
        ),
    )


def show(rows: Sequence[dict[str, Any]], root: Path) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNWRAPPED_WIDTH
    if not rows:
        console.print(f"No run is under {root}. Start with `trainer fit`.")
    for number, ((dataset, metric), group) in enumerate(groupby(rows, _group)):
        table = Table(box=None, pad_edge=False)
        for name in ("run", "model", "bundle", "valid", "test", "seeds", "weights", "time"):
            is_number = name in ("seeds", "weights", "time")
            table.add_column(name, justify="right" if is_number else "left", overflow="fold")
        table.add_column("settings", overflow="fold")
        for row in group:
            table.add_row(*_cells(row))
        with console.capture() as captured:
            console.print("\n" * bool(number) + f"{dataset}, by {metric}", table)
        print(*map(str.rstrip, captured.get().splitlines()), sep="\n")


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


def _group(row: dict[str, Any]) -> tuple[str, str]:
    return row["dataset"], row["metric"]


def _cells(row: dict[str, Any]) -> list[str]:
    def score(split: str) -> str:
        if row[split] is None:
            return "none" if row["finished"] else "unfinished"
        deviation = f" ± {row[f'{split}_deviation']:.4f}" if row["seeds"] > 1 else ""
        return f"{row[split]:.4f}{deviation} on {row[f'{split}_nodes']:,} nodes"

    return [
        Path(row["run"]).name,
        row["model"],
        row["bundle"],
        score("valid"),
        score("test"),
        str(row["seeds"]),
        f"{row['parameters']:,}" if row["finished"] else "",
        format_duration(row["training_seconds"]) if row["finished"] else "",
        " ".join(assigned(({"recipe": row["recipe"]} if row["recipe"] else {}) | row["settings"])),
    ]
