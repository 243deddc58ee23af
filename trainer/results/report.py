"""`trainer report`: one HTML page about a run, with no script and nothing to fetch.

It reads only what `fit` wrote, so it needs no bundle and scores nothing again.
"""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from hopmill.errors import InputError
from hopmill.files import write_text
from hopmill.sizes import format_duration
from hopmill.wording import as_typed
from trainer.metrics import METRICS, Metric, metric_named
from trainer.runs.folder import Run

MARK = b'<meta name="generator" content="Hopmill">'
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
    metrics, details = run.read(run.metrics_path), run.read(run.details_path)
    metric = metric_named(metrics["metric"])
    environment.filters |= {
        "score": partial(_score, metric),
        "percent": _percent,
        "count": lambda number: (
            f"{number:,.0f}" if number >= 10 or number % 1 == 0 else f"{number:.1f}"
        ),
        "duration": format_duration,
        "typed": as_typed,
    }
    by_degree = [group[details["split"]] for group in details["by_degree"]]
    score_unit = _chart_unit(metric, metrics["valid"])
    page = environment.get_template("page.html").render(
        name=run.path.resolve().name,  # The page gets passed on, so it names no path.
        record=run.record(),
        metrics=metrics,
        details=details,
        metric=metric.title,
        in_percent=metric.kind == "share",
        other_scores=_other_scores(metrics),
        degree_bars=_bar_lengths(metric, by_degree),
        predictions=prediction_rows(details.get("by_prediction", [])),
        score_unit=score_unit,
        split={"test": "test", "valid": "validation"}[details["split"]],
        loss_chart=_chart(run, metrics["seeds"], {"train": "train_loss", "valid": "valid_loss"}),
        score_chart=_chart(run, metrics["seeds"], {"valid": "valid"}, unit=score_unit),
        classes=class_rows(details, metrics[f"{details['split']}_nodes"]),
        matrix=confusion_matrix(details),
    )
    write_text(output, page)
    return output


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{100 * share:.1f}"


def _score(metric: Metric, score: float | None) -> str:
    return _percent(score) if score is None or metric.kind == "share" else metric.show(score)


def _other_scores(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """A regression's metrics beside the chosen one, of the last split that is scored."""
    split, name = ("valid", "Validation") if metrics["test"] is None else ("test", "Test")
    return [
        (f"{name} {metric.title}", metric.show(metrics[f"{split}_{key}"]))
        for key, metric in METRICS.items()
        if metric.is_of_numbers and f"{split}_{key}" in metrics
    ]


def _bar_lengths(metric: Metric, scores: list[float | None]) -> list[float]:
    """From 0 to 1. An error has no bound, so the largest fills its bar."""
    sizes = [max(score or 0, 0) for score in scores]
    full = max(sizes) if metric.kind == "error" else 1
    return [size / (full or 1) for size in sizes]


def _chart_unit(metric: Metric, score: float) -> float:
    """What 1 on the axis stands for. It keeps the ticks' labels short."""
    if metric.kind == "share":
        return 0.01
    is_short = metric.kind == "fit" or not score or 0.1 <= score < 1000
    return 1.0 if is_short else 10.0 ** math.floor(math.log10(score))


def prediction_rows(groups: list[dict[str, float]]) -> list[dict[str, Any]]:
    """With enough digits to tell the groups apart, however large the labels' offset is."""
    if not groups:
        return []
    largest = max(abs(group[key]) for group in groups for key in ("prediction", "label"))
    error = min(group["error"] for group in groups)
    digits = 6
    if 0 < error < largest:
        digits = min(max(3 + math.ceil(math.log10(largest) - math.log10(error)), digits), 17)
    bars = _bar_lengths(METRICS["mae"], [group["error"] for group in groups])
    return [
        {key: f"{group[key]:,.{digits}g}" for key in ("prediction", "label")}
        | {"nodes": group["nodes"], "error": METRICS["mae"].show(group["error"]), "bar": bar}
        for group, bar in zip(groups, bars, strict=True)
    ]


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


def _chart(run: Run, seeds: list[Any], keys: dict[str, str], unit: float = 1) -> dict[str, Any]:
    """Learning curves, in an SVG's coordinates. `keys` has an epoch's key for each kind of line."""
    curves = [
        (kind, seed, [epoch[key] / unit for epoch in run.history(seed["seed"])])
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
