"""`trainer report`: one HTML page about a run, with no script and nothing to fetch.

It reads only what `fit` wrote, so it needs no bundle and scores nothing again.
"""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from hopmill.errors import InputError
from hopmill.files import write_text
from hopmill.sizes import format_duration
from hopmill.wording import as_typed
from trainer.runs.folder import Run

MARK = b'<meta name="generator" content="Hopmill">'
METRIC_NAMES = {"roc_auc": "ROC-AUC", "f1": "F1", "micro_f1": "micro-F1", "macro_f1": "macro-F1"}
# Of very many classes, the tables show the largest.
MOST_ROWS = 500
MOST_IN_MATRIX = 40
MOST_WITH_NUMBERS = 16
OTHERS = -1
WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 46, 464, 10, 220
TICKS = 5


def write_report(run: Run, output: Path | None) -> Path:
    output = output or run.path / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {output} must end in .html.")
    if output.exists() and output.stat().st_size:
        with output.open("rb") as file:
            if MARK not in file.read(1024):
                raise InputError(
                    f"{output} holds something other than a report. Give another --output."
                )
    if not run.is_scored():
        raise InputError(
            f"{run.path} has not been scored. Repeat its `trainer fit` with --out {run.path}."
        )
    environment = Environment(
        loader=PackageLoader("trainer.results", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share: "n/a" if share is None else f"{100 * share:.1f}",
        "count": lambda number: (
            f"{number:,.0f}" if number >= 10 or number % 1 == 0 else f"{number:.1f}"
        ),
        "duration": format_duration,
        "typed": as_typed,
    }
    metrics, details = run.read(run.metrics_path), run.read(run.details_path)
    page = environment.get_template("page.html").render(
        name=run.path.resolve().name,  # The page gets passed on, so it names no path.
        record=run.record(),
        metrics=metrics,
        details=details,
        metric=METRIC_NAMES.get(metrics["metric"], metrics["metric"].replace("_", " ")),
        split={"test": "test", "valid": "validation"}[details["split"]],
        loss_chart=_chart(run, metrics["seeds"], {"train": "train_loss", "valid": "valid_loss"}),
        score_chart=_chart(run, metrics["seeds"], {"valid": "valid"}, scale=100),
        classes=class_rows(details, metrics[f"{details['split']}_nodes"]),
        matrix=confusion_matrix(details),
    )
    write_text(output, page)
    return output


class Matrix(NamedTuple):
    names: list[str | None]  # None stands for all the classes that are not shown.
    rows: list[list[tuple[float, float]]]  # Nodes, and their share of the true class.
    has_numbers: bool


def class_rows(details: dict[str, Any], nodes: int) -> list[dict[str, Any]]:
    rows = []
    for index in _largest(details, MOST_ROWS):
        row = details["by_class"][index]
        missed, false = row["nodes"] - row["correct"], row["predicted"] - row["correct"]
        counts = {"missed": missed, "false": false, "rejected": nodes - row["nodes"] - false}
        rows.append(row | counts | {"name": str(details["classes"][index])})
    return rows


def confusion_matrix(details: dict[str, Any]) -> Matrix | None:
    """None when a node can have several classes."""
    if not details["confusion"]:
        return None
    shown, cells = _largest(details, MOST_IN_MATRIX), Counter[tuple[int, int]]()
    for *pair, nodes in details["confusion"]:
        true, predicted = (index if index in shown else OTHERS for index in pair)
        cells[true, predicted] += nodes
    if any(OTHERS in pair for pair in cells):
        shown.append(OTHERS)
    rows = [[cells[true, predicted] for predicted in shown] for true in shown]
    return Matrix(
        [None if index == OTHERS else str(details["classes"][index]) for index in shown],
        [[(nodes, nodes / (sum(row) or 1)) for nodes in row] for row in rows],
        has_numbers=len(shown) <= MOST_WITH_NUMBERS,
    )


def _largest(details: dict[str, Any], most: int) -> list[int]:
    """In the classes' own order."""
    by_class = details["by_class"]
    return sorted(sorted(range(len(by_class)), key=lambda index: -by_class[index]["nodes"])[:most])


def _chart(run: Run, seeds: list[Any], keys: dict[str, str], scale: float = 1) -> dict[str, Any]:
    """Learning curves, in an SVG's coordinates. `keys` has an epoch's key for each kind of line."""
    curves = [
        (kind, seed, [scale * epoch[key] for epoch in run.history(seed["seed"])])
        for kind, key in keys.items()
        for seed in seeds
    ]
    every = [value for *_, values in curves for value in values]
    x_ticks = round_ticks(0, max(len(values) for *_, values in curves), least_step=1)
    y_ticks = round_ticks(min(every), max(every))

    def place(epoch: float, value: float) -> tuple[float, float]:
        across, up = epoch / x_ticks[-1], (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    return {
        "size": (WIDTH, HEIGHT),
        "frame": (LEFT, RIGHT, BOTTOM),
        "x_ticks": [(place(tick, 0)[0], f"{tick:g}") for tick in x_ticks],
        "y_ticks": [(place(0, tick)[1], f"{tick:g}") for tick in y_ticks],
        "lines": [
            (kind, seed, [place(epoch, value) for epoch, value in enumerate(values, start=1)])
            for kind, seed, values in curves
        ],
    }


def round_ticks(low: float, high: float, least_step: float = 1e-3) -> list[float]:
    """At least two, which span the range in steps of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / TICKS, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
