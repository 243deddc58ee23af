"""`trainer report`: one HTML page about a run, with no script and nothing to fetch.

It reads only what `fit` wrote, so it needs no bundle and scores nothing again.
"""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hopmill.errors import InputError
from hopmill.files import write_text
from hopmill.sizes import format_duration
from hopmill.wording import as_typed, row_noun
from trainer.metrics import METRICS, Metric, metric_named
from trainer.results.charts import Line, chart
from trainer.runs.folder import Run

MARK = b'<meta name="generator" content="Hopmill">'
# Of very many classes, the tables show the largest.
MOST_ROWS = 500
MOST_IN_MATRIX = 40
MOST_WITH_NUMBERS = 16
OTHERS = -1
BASELINE_TITLES = {"no_graph": "With no graph", "constant": "A constant prediction"}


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
        "size": lambda number: np.format_float_positional(number, 3, fractional=False, trim="-"),
        "duration": format_duration,
        "typed": as_typed,
    }
    noun = row_noun(metrics.get("is_timed", False))
    by_degree = [group[details["split"]] for group in details["by_degree"]]
    score_unit = _chart_unit(metric, metrics["valid"])
    page = environment.get_template("page.html").render(
        name=run.path.resolve().name,  # The page gets passed on, so it names no path.
        record=run.record(),
        metrics=metrics,
        details=details,
        metric=metric.title,
        row_noun=noun,
        in_percent=metric.kind == "share",
        other_scores=_other_scores(metrics),
        degree_bars=_bar_lengths(metric, by_degree),
        predictions=prediction_rows(details.get("by_prediction", [])),
        score_unit=score_unit,
        split={"test": "test", "valid": "validation"}[details["split"]],
        loss_chart=_learning_chart(
            run, metrics["seeds"], {"train": "train_loss", "valid": "valid_loss"}
        ),
        score_chart=_learning_chart(run, metrics["seeds"], {"valid": "valid"}, unit=score_unit),
        classes=class_rows(details, metrics[f"{details['split']}_nodes"]),
        matrix=confusion_matrix(details),
        time_bars=_bar_lengths(metric, [period["score"] for period in details.get("by_time", [])]),
        headline=_headline(metric, metrics, details["split"]),
        verdict=_verdict(metric, metrics, details["split"], noun),
        **_ranking_charts(details),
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
    full = max(sizes, default=0) if metric.kind == "error" else 1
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


def _learning_chart(
    run: Run, seeds: list[Any], keys: dict[str, str], unit: float = 1
) -> dict[str, Any]:
    """`keys` has an epoch's key for each kind of line."""
    lines = [
        Line(
            kind,
            [
                (at, epoch[key] / unit)
                for at, epoch in enumerate(run.history(seed["seed"]), start=1)
            ],
            f"seed {seed['seed']}, kept epoch {seed['best_epoch']}",
            [seed["best_epoch"] - 1],
        )
        for kind, key in keys.items()
        for seed in seeds
    ]
    return chart(lines, "epoch", least_x_step=1)


def _headline(metric: Metric, metrics: dict[str, Any], split: str) -> list[dict[str, Any]]:
    """The model's score, and then its baselines'."""
    scores = {"This model": metrics[split]} | {
        BASELINE_TITLES[name]: each[split] for name, each in metrics.get("baselines", {}).items()
    }
    bars = _bar_lengths(metric, [*scores.values()])
    return [
        {"name": n, "score": s, "bar": b} for (n, s), b in zip(scores.items(), bars, strict=True)
    ]


def _verdict(metric: Metric, metrics: dict[str, Any], split: str, noun: str) -> str | None:
    """Whether the baselines lie outside the score's interval."""
    if split == "valid":
        return (
            f"The validation {noun} were used to choose the model, so this score is optimistic, "
            "especially if they are few. Only test labels can tell whether the graph helps."
        )
    if not (interval := metrics.get("test_interval")) or "baselines" not in metrics:
        return None
    least = min(map(metric.merit, interval))
    no_graph, constant = (metric.merit(each[split]) for each in metrics["baselines"].values())
    if constant >= least:
        return "The model is not clearly better than a constant prediction."
    if no_graph >= least:
        return "The graph does not clearly help: a node's own columns score about as well."
    return "The graph helps: the score with no graph is worse than this model's whole 95% interval."


def _ranking_charts(details: dict[str, Any]) -> dict[str, Any]:
    if "curve" not in details:
        return {"curve_chart": None, "calibration_chart": None}
    curve = [(100 * point["recall"], 100 * point["precision"]) for point in details["curve"]]
    by_chance = Line("guide", [(0, curve[-1][1]), curve[-1]], "in a random order")
    groups = [(100 * each["probability"], 100 * each["share"]) for each in details["calibration"]]
    top = min(max(map(max, groups)) * 1.05, 100)
    calibration = [
        Line("guide", [(0, 0), (top, top)], "perfect"),
        Line("valid", groups, dots=range(len(groups))),
    ]
    return {
        "curve_chart": chart([by_chance, Line("valid", curve), Line("", [(0, 0)])], "recall"),
        "calibration_chart": chart(calibration, "predicted probability"),
    }
