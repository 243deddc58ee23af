"""The commands that train, and those that list what they can be given."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hopmill.cli import config_option, json_option, print_json, root_option, set_option
from trainer import MAX_SEED
from trainer.commands import bundle_option, device_option, require_extra, text

TRIALS = 30
SEED = click.IntRange(0, MAX_SEED)
FOLDER = click.Path(file_okay=False, path_type=Path)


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


@click.command()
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
    require_extra()
    from trainer.experiments.choice import Choice
    from trainer.experiments.fit import fit

    result = fit(Choice(**options), range(seed, seed + seeds), out)
    print_json(result) if as_json else click.echo(text.of_scores(result))


@click.command()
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
    require_extra()
    from trainer.experiments.choice import Choice
    from trainer.experiments.tune import Search

    search = Search(Choice(**options), seed, out)
    result = search.run(trials or (None if minutes else TRIALS), deadline)
    print_json(result) if as_json else click.echo(text.of_search(result))


@click.command()
@click.option("--model", metavar="M", default="conv", help="Whose settings. Default: conv.")
@json_option
def settings(model: str, as_json: bool) -> None:
    """List a model's settings, which --set and --config can change."""
    require_extra()
    from hopmill.settings import check_known
    from hopmill.settings_listing import listing, render
    from trainer.training.catalog import MODELS

    check_known(model, MODELS, "model")
    rows = listing({"": MODELS[model].settings_type}, {})
    print_json({"model": model, "settings": rows}) if as_json else click.echo(render(rows))


@click.command()
def recipes() -> None:
    """List the papers' settings, which --recipe can name."""
    from trainer.experiments.recipes import every_recipe

    click.echo("\n\n".join(map(text.of_recipe, every_recipe().values())))
