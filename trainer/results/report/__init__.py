"""`trainer report`: one HTML page about a run, with no script and nothing to fetch.

It reads only what `fit` wrote, so it needs no bundle and scores nothing again.
"""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hopmill.errors import InputError
from hopmill.files import write_text
from hopmill.sizes import format_duration
from hopmill.wording import as_typed
from trainer.results.report.classes import class_rows, confusion_matrix
from trainer.results.report.curves import Series, line_chart
from trainer.runs.folder import Run

MARK = b'<meta name="generator" content="Hopmill">'
METRIC_NAMES = {"roc_auc": "ROC-AUC", "f1": "F1", "micro_f1": "micro-F1", "macro_f1": "macro-F1"}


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
        loader=PackageLoader(__name__, ""),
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
    write_text(output, environment.get_template("page.html").render(_content(run)))
    return output


def _content(run: Run) -> dict[str, Any]:
    record, metrics, details = run.record(), run.read(run.metrics_path), run.read(run.details_path)
    histories = {entry["seed"]: run.history(entry["seed"]) for entry in metrics["seeds"]}

    def curves(key: str, kind: str, scale: float = 1) -> list[Series]:
        return [
            Series(
                kind,
                seed["seed"],
                [scale * epoch[key] for epoch in histories[seed["seed"]]],
                seed["best_epoch"],
            )
            for seed in metrics["seeds"]
        ]

    return {
        "name": run.path.resolve().name,  # The page gets passed on, so it names no path.
        "record": record,
        "metrics": metrics,
        "details": details,
        "metric": METRIC_NAMES.get(metrics["metric"], metrics["metric"].replace("_", " ")),
        "split": {"test": "test", "valid": "validation"}[details["split"]],
        "loss_chart": line_chart(curves("train_loss", "train") + curves("valid_loss", "valid")),
        "score_chart": line_chart(curves("valid", "valid", scale=100)),
        "classes": class_rows(details, metrics[f"{details['split']}_nodes"]),
        "matrix": confusion_matrix(details),
    }
