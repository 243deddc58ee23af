"""The `trainer` commands. They only parse and print.

Heavy imports wait inside each command, so that --help is instant.
"""

import math
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from hopmill.cli import config_option, json_option, print_json, root_option, set_option
from trainer import MAX_SEED
from trainer.commands import text

bundle_option = click.option(
    "--bundle",
    "bundle_path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Use the bundle in this folder, which need not be under the root.",
)
device_option = click.option(
    "--device",
    help="The device to compute on, such as cpu or cuda:1. Default: a CUDA GPU, if there is one.",
)
Decorator = Callable[[Any], Any]

TRIALS = 30
SEED = click.IntRange(0, MAX_SEED)
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
run_argument = click.argument("run_name", metavar="[RUN]", required=False)


def stacked(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def minutes_option(help: str) -> Decorator:
    return click.option(
        "--minutes", type=click.FloatRange(0, min_open=True), metavar="M", help=help
    )


def moment_after(minutes: float | None) -> float:
    """On the monotonic clock."""
    return time.monotonic() + 60 * minutes if minutes else math.inf


run_options = stacked(run_argument, bundle_option, root_option, device_option)  # Of `open_run`.
choice_options = stacked(  # Of a `Choice`.
    click.option(
        "--dataset",
        metavar="NAME",
        help="The dataset to train on. Default: the one that the pipeline finished most recently.",
    ),
    click.option(
        "--variant", metavar="V", help="Use the bundle that `pipeline run --variant V` made."
    ),
    bundle_option,
    root_option,
    click.option(
        "--model",
        metavar="M",
        help="The model to train: auto, trees, conv, attn, mlp, sgc, sign, gamlp or seignn. "
        "Default: auto for your own tables, conv for other data, or seignn if there is no hops "
        "bundle.",
    ),
    click.option(
        "--recipe",
        metavar="NAME",
        help="Use a paper's training settings: a name from `trainer recipes`, or none. Default: "
        "the dataset's own recipe, if it has one.",
    ),
    config_option,
    set_option,
    device_option,
)


@click.command()
@choice_options
@click.option(
    "--seed",
    type=SEED,
    default=0,
    metavar="N",
    help="The random seed. With --seeds, it is the first of them. Default: 0.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=1,
    metavar="COUNT",
    help="Train the model this many times, with consecutive seeds. Default: 1.",
)
@click.option(
    "--out",
    type=FOLDER,
    metavar="RUN",
    help="The folder for the run. Give the same one again to resume. Default: a new folder in the "
    "dataset's runs/.",
)
@minutes_option("Finish in about this many minutes, and keep the best model so far.")
@click.option(
    "--refit",
    is_flag=True,
    help="After choosing the model, retrain it on all the labels. Such a run has no test score.",
)
@json_option
def fit(
    seed: int,
    seeds: int,
    out: Path | None,
    minutes: float | None,
    refit: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a model and score it.

    It keeps the version with the best validation score, in a folder called a run.
    """
    started, finish_by = time.monotonic(), moment_after(minutes)
    from trainer.experiments.choice import Choice
    from trainer.experiments.fit import fit

    result = fit(Choice(**options), range(seed, seed + seeds), out, refit, finish_by, started)
    print_json(result) if as_json else click.echo(text.of_scores(result))


@click.command()
@choice_options
@click.option(
    "--trials",
    type=click.IntRange(1),
    metavar="N",
    help=f"Stop after this many trials in all. Default: {TRIALS}, unless --minutes is given.",
)
@minutes_option("Stop after this many minutes. The current trial is saved, and can be resumed.")
@click.option(
    "--seed",
    type=SEED,
    default=0,
    metavar="N",
    help="The random seed of the search, and of each trial's training. Default: 0.",
)
@click.option(
    "--out",
    type=FOLDER,
    metavar="DIR",
    help="The folder for the search. Default: one in the dataset's searches/.",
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
    """Search for the settings with the best validation score.

    It writes them to a file for `trainer fit --config`. Settings given with --config or --set stay
    fixed. If it stops, repeat the command to resume.
    """
    started, deadline = time.monotonic(), moment_after(minutes)
    from trainer.experiments.choice import Choice
    from trainer.experiments.tune import Search

    search = Search(Choice(**options), seed, out)
    result = search.run(trials or (None if minutes else TRIALS), deadline, started)
    print_json(result) if as_json else click.echo(text.of_search(result))


@click.command()
@click.option(
    "--model", metavar="M", default="conv", help="The model whose settings to list. Default: conv."
)
@json_option
def settings(model: str, as_json: bool) -> None:
    """List a model's settings, which --set and --config can change."""
    from hopmill.settings import check_known
    from hopmill.settings_listing import listing, render
    from trainer.training.catalog import MODELS

    check_known(model, MODELS, "model")
    settings_type = MODELS[model].settings_type
    rows = listing({"": settings_type}, settings_type.DEFAULTS)
    heading = f"The settings of {model}. --model takes {', '.join(MODELS)}.\n\n"
    print_json({"model": model, "settings": rows}) if as_json else click.echo(
        heading + render(rows)
    )


@click.command()
def recipes() -> None:
    """List the papers' training settings, for use with --recipe."""
    from trainer.experiments.recipes import every_recipe

    click.echo("\n\n".join(map(text.of_recipe, every_recipe().values())))


@click.command()
@run_options
@click.option(
    "--by-degree",
    is_flag=True,
    help="Also score the test nodes in five equal groups, from the lowest degree to the highest.",
)
@json_option
def evaluate(by_degree: bool, as_json: bool, **options: Any) -> None:
    """Score a run on the validation and test splits.

    RUN is a run's path or name. The default is the latest run.
    """
    from trainer.results.evaluate import evaluate
    from trainer.runs.checkpoint import open_run

    result, details = evaluate(*open_run(**options))
    if by_degree:
        result["by_degree"] = details["by_degree"] if details["split"] == "test" else []
    print_json(result) if as_json else click.echo(text.of_scores(result))


@click.command()
@run_options
@click.option("--output", required=True, type=FILE, help="The .parquet or .csv file to write.")
@click.option(
    "--explain",
    is_flag=True,
    help="Add the column `reasons`: the inputs that affected each score most.",
)
@click.option(
    "--probabilities", is_flag=True, help="Add a column with the probability of each class."
)
@click.option(
    "--embeddings",
    is_flag=True,
    help="Add each node's embedding, which is the input to the network's last layer.",
)
def predict(
    output: Path, explain: bool, probabilities: bool, embeddings: bool, **options: Any
) -> None:
    """Write a run's prediction for each row of the bundle.

    RUN is a run's path or name. The default is the latest run.
    """
    from trainer.results.predict import Extras, predict
    from trainer.runs.checkpoint import open_run

    run, bundle, device = open_run(**options)
    predict(run, bundle, device, output, Extras(explain, probabilities, embeddings))
    click.echo(f"Wrote {bundle.num_rows:,} predictions of {run.path} to {output}.")


@click.command()
@click.argument("run_names", metavar="[RUN]...", nargs=-1)
@click.option("--dataset", metavar="NAME", help="List only the runs on this dataset.")
@root_option
@json_option
def runs(run_names: tuple[str, ...], dataset: str | None, root: Path, as_json: bool) -> None:
    """Compare runs, with the best validation score first.

    Each RUN is a run's path or name. The default is every run that was made with this root.
    """
    from trainer.experiments.datasets import find_dataset
    from trainer.runs.folder import compare_runs

    rows = compare_runs(root, run_names, find_dataset(root, dataset).name if dataset else None)
    print_json({"runs": rows}) if as_json else click.echo(text.of_runs(rows, root))


@click.command()
@run_argument
@root_option
@click.option(
    "--output", type=FILE, help="The .html file to write. Default: report.html in the run's folder."
)
def report(run_name: str | None, root: Path, output: Path | None) -> None:
    """Write a self-contained HTML page about a run.

    RUN is a run's path or name. The default is the latest run.
    """
    from trainer.results.report import write_report
    from trainer.runs.folder import find_finished_run

    click.echo(f"Wrote {write_report(find_finished_run(root, run_name), output)}.")
