"""The `trainer` command. Heavy imports wait inside the commands, so that --help is instant."""

import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from hopmill.cli import (
    HELP_OPTIONS,
    Commands,
    config_option,
    json_option,
    print_json,
    root_option,
    set_option,
)
from hopmill.errors import HopmillError
from trainer import MAX_SEED

TRIALS = 30
SEED = click.IntRange(0, MAX_SEED)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXTRA_MODULES = ("torch", "array_api_compat", "jinja2", "optuna")

bundle_option = click.option(
    "--bundle",
    "bundle_path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A bundle's folder, wherever it is.",
)
device_option = click.option("--device", help="Such as cpu or cuda:1. Default: CUDA when present.")
run_argument = click.argument("run_name", metavar="[RUN]", required=False)


def choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments of a `Choice`."""
    options = [
        click.option("--dataset", metavar="NAME", help="Default: the one most recently finished."),
        click.option(
            "--variant", metavar="V", help="Use the bundle of `pipeline run --variant V`."
        ),
        bundle_option,
        root_option,
        click.option(
            "--model",
            metavar="M",
            help="conv, attn, mlp, sgc, sign, gamlp or seignn. "
            "Default: conv if there is a hops bundle, else seignn.",
        ),
        click.option(
            "--recipe",
            metavar="NAME",
            help="One of `trainer recipes`, or none. Default: the dataset's own, if it has one.",
        ),
        config_option,
        set_option,
        device_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


class TrainerCommands(Commands):
    stop_grace_s = 25.0  # For a step to end and be saved. SLURM allows 30 s before it kills.
    stopped = "Stopped. To go on, repeat the command, with the --out above if it names one."


@click.group(cls=TrainerCommands, context_settings=HELP_OPTIONS)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Train node classifiers on the bundles that `pipeline run` writes."""


@main.command()
@choice_options
@click.option("--seed", type=SEED, default=0, metavar="N", help="The first seed.")
@click.option(
    "--seeds", type=click.IntRange(1), default=1, metavar="COUNT", help="How many to train."
)
@click.option(
    "--out",
    type=FOLDER,
    metavar="RUN",
    help="The run's folder; give it again to resume. Default: a new one in the dataset's runs/.",
)
@json_option
def fit(seed: int, seeds: int, out: Path | None, as_json: bool, **options: Any) -> None:
    """Train a model, choose its epoch on the validation split, and score it."""
    _require_extra()
    from trainer.choice import Choice
    from trainer.evaluate import summarise
    from trainer.fit import fit

    result = fit(Choice(**options), range(seed, seed + seeds), out)
    print_json(result) if as_json else click.echo(summarise(result))


@main.command()
@choice_options
@click.option(
    "--trials",
    type=click.IntRange(1),
    metavar="N",
    help=f"Stop when the search has so many. Default: {TRIALS}, unless --minutes is given.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    metavar="M",
    help="Stop when this command has run so long. The trial under way is saved.",
)
@click.option("--seed", type=SEED, default=0, metavar="N", help="Of the search and its trainings.")
@click.option(
    "--out", type=FOLDER, metavar="DIR", help="Default: a folder in the dataset's searches/."
)
@json_option
def tune(
    trials: int | None,
    minutes: float | None,
    seed: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Search settings on the validation split, and write the best for `fit --config`.

    Those given with --config or --set stay fixed. Repeat the command to resume it.
    """
    deadline = time.monotonic() + 60 * minutes if minutes else math.inf
    _require_extra()
    from trainer.choice import Choice
    from trainer.tune import Search, summarise

    search = Search(Choice(**options), seed, out)
    result = search.run(trials or (None if minutes else TRIALS), deadline)
    print_json(result) if as_json else click.echo(summarise(result))


@main.command()
@run_argument
@bundle_option
@root_option
@device_option
@click.option("--by-degree", is_flag=True, help="Also score five equal groups of the test nodes.")
@json_option
def evaluate(
    run_name: str | None,
    bundle_path: Path | None,
    root: Path,
    device: str | None,
    by_degree: bool,
    as_json: bool,
) -> None:
    """Score RUN, by default the latest, on the validation and test splits."""
    _require_extra()
    from trainer.devices import choose_device
    from trainer.evaluate import evaluate, summarise
    from trainer.runs import find_finished_run

    run = find_finished_run(root, run_name)
    result, details = evaluate(run, run.open_bundle(bundle_path), choose_device(device))
    if by_degree:
        result["by_degree"] = details["by_degree"] if details["split"] == "test" else []
    print_json(result) if as_json else click.echo(summarise(result))


@main.command()
@run_argument
@bundle_option
@root_option
@device_option
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .parquet or .csv file.",
)
@click.option(
    "--embeddings", is_flag=True, help="Add each node's embedding: the classifier's input."
)
def predict(
    run_name: str | None,
    bundle_path: Path | None,
    root: Path,
    device: str | None,
    output: Path,
    embeddings: bool,
) -> None:
    """Write the prediction of RUN, by default the latest, for each node of the bundle."""
    _require_extra()
    from trainer.devices import INFERENCE_ADVICE, choose_device, explaining_memory
    from trainer.predict import predict
    from trainer.runs import find_finished_run

    run = find_finished_run(root, run_name)
    bundle, place = run.open_bundle(bundle_path), choose_device(device)
    with explaining_memory(place, INFERENCE_ADVICE):
        count = predict(run, bundle, place, output, embeddings)
    click.echo(f"Wrote {count:,} predictions of {run.path} to {output}.")


@main.command()
@click.argument("run_names", metavar="[RUN]...", nargs=-1)
@click.option("--dataset", metavar="NAME", help="Only this dataset's runs.")
@root_option
@json_option
def runs(run_names: tuple[str, ...], dataset: str | None, root: Path, as_json: bool) -> None:
    """Compare runs, by default all under the root, with the best on validation first."""
    from trainer.comparison import compare, show

    rows = compare(root, run_names, dataset)
    print_json({"runs": rows}) if as_json else show(rows, root)


@main.command()
@run_argument
@root_option
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An .html file. Default: report.html in the run's folder.",
)
def report(run_name: str | None, root: Path, output: Path | None) -> None:
    """Write one self-contained HTML page about RUN, by default the latest."""
    _require_extra()
    from trainer.report import write_report
    from trainer.runs import find_finished_run

    click.echo(f"Wrote {write_report(find_finished_run(root, run_name), output)}.")


@main.command()
def recipes() -> None:
    """List the papers' settings, which --recipe can name."""
    from trainer.recipes import describe, every_recipe

    click.echo("\n\n".join(map(describe, every_recipe().values())))


def _require_extra() -> None:
    if missing := [name for name in EXTRA_MODULES if find_spec(name) is None]:
        raise HopmillError(
            f"The trainer needs {', '.join(missing)}. Install Hopmill with its extra, "
            f"hopmill[trainer], or run:\n  pip install {' '.join(missing)}"
        )
