"""The `trainer` command. Heavy imports wait inside the commands, so that --help is instant."""

import re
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
from hopmill.errors import HopmillError, InputError

bundle_option = click.option(
    "--bundle",
    "bundle_path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A bundle's folder, wherever it is.",
)
device_option = click.option("--device", help="Such as cpu or cuda:1. Default: CUDA when present.")
run_argument = click.argument("run_name", metavar="[RUN]", required=False)


class TrainerCommands(Commands):
    stop_grace_s = 25.0  # For a step to end and be saved. SLURM allows 30 s before it kills.
    stopped = "Stopped. A fit goes on when it is repeated with --out and its run's folder."

    def explain(self, error: Exception) -> HopmillError | None:
        # Torch has a class for this on CUDA, and on the CPU only the words.
        if re.search("out of memory|can't allocate memory", str(error)):
            return HopmillError(
                "Out of memory. Lower the setting batch_size, or hidden. A batch of the cluster "
                "sampler holds at least one part, so for it raise partition.parts."
            )
        return super().explain(error)


@click.group(cls=TrainerCommands, context_settings=HELP_OPTIONS)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Train node classifiers on the bundles that `pipeline run` writes."""


@main.command()
@click.option("--dataset", metavar="NAME", help="Default: the one most recently finished.")
@click.option("--variant", metavar="V", help="Use the bundle of `pipeline run --variant V`.")
@bundle_option
@root_option
@click.option(
    "--model",
    metavar="M",
    help="conv, attn or seignn. Default: conv if there is a hops bundle, else seignn.",
)
@config_option
@set_option
@click.option(
    "--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="The first seed."
)
@click.option(
    "--seeds", type=click.IntRange(1), default=1, metavar="COUNT", help="How many to train."
)
@device_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="RUN",
    help="The run's folder; give it again to resume. Default: a new one in the dataset's runs/.",
)
@json_option
def fit(
    dataset: str | None,
    variant: str | None,
    bundle_path: Path | None,
    root: Path,
    model: str | None,
    config: Path | None,
    assignments: tuple[str, ...],
    seed: int,
    seeds: int,
    device: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Train a model, choose its epoch on the validation split, and score it."""
    _require_torch()
    from hopmill.settings import check_known, parse_assignments, read_yaml
    from trainer.bundle import Bundle
    from trainer.datasets import find_bundle, find_dataset, owner_of
    from trainer.devices import choose_device
    from trainer.fit import Fit
    from trainer.models import DEFAULT_MODELS, MODELS
    from trainer.runs import Run, new_run

    if model is not None:
        check_known(model, MODELS, "model")
    if bundle_path is None:
        folder = find_dataset(root, dataset)
        kinds = [MODELS[model].bundle_kind] if model else list(DEFAULT_MODELS)
        bundle_path = find_bundle(folder, kinds, variant)
    elif dataset is None and variant is None:
        folder = owner_of(root, bundle_path)
    else:
        raise InputError("Give either --bundle, or --dataset and --variant.")
    overrides = (read_yaml(config) if config else {}) | parse_assignments(assignments)
    bundle = Bundle(bundle_path)
    model = model or DEFAULT_MODELS[bundle.manifest.kind]
    job = Fit(bundle, model, overrides, choose_device(device))
    run = Run(out) if out else new_run(folder, model)
    _report(job.run(run, range(seed, seed + seeds), root), as_json)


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
    _require_torch()
    from trainer.devices import choose_device
    from trainer.evaluate import evaluate
    from trainer.runs import find_finished_run

    run = find_finished_run(root, run_name)
    _report(evaluate(run, run.open_bundle(bundle_path), choose_device(device), by_degree), as_json)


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
    _require_torch()
    from trainer.devices import choose_device
    from trainer.predict import predict
    from trainer.runs import find_finished_run

    run = find_finished_run(root, run_name)
    count = predict(run, run.open_bundle(bundle_path), choose_device(device), output, embeddings)
    click.echo(f"Wrote {count:,} predictions of {run.path} to {output}.")


def _require_torch() -> None:
    if find_spec("torch") is None:
        raise HopmillError(
            "The trainer needs PyTorch. Install Hopmill with its extra, hopmill[trainer], or run:\n"
            "  pip install torch"
        )


def _report(result: dict[str, Any], as_json: bool) -> None:
    from trainer.evaluate import summarise

    if as_json:
        print_json(result)
    else:
        click.echo(summarise(result))
