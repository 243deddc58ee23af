"""The commands that use trained runs."""

from pathlib import Path

import click

from hopmill.cli import json_option, print_json, root_option
from trainer.commands import bundle_option, device_option, require_extra, text

run_argument = click.argument("run_name", metavar="[RUN]", required=False)


@click.command()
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
    require_extra()
    from trainer.devices import choose_device
    from trainer.results.evaluate import evaluate
    from trainer.runs.folder import find_finished_run

    run = find_finished_run(root, run_name)
    result, details = evaluate(run, run.open_bundle(bundle_path), choose_device(device))
    if by_degree:
        result["by_degree"] = details["by_degree"] if details["split"] == "test" else []
    print_json(result) if as_json else click.echo(text.of_scores(result))


@click.command()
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
    require_extra()
    from trainer.devices import choose_device
    from trainer.results.predict import predict
    from trainer.runs.folder import find_finished_run

    run = find_finished_run(root, run_name)
    bundle = run.open_bundle(bundle_path)
    predict(run, bundle, choose_device(device), output, embeddings)
    click.echo(f"Wrote {bundle.num_rows:,} predictions of {run.path} to {output}.")


@click.command()
@click.argument("run_names", metavar="[RUN]...", nargs=-1)
@click.option("--dataset", metavar="NAME", help="Only this dataset's runs.")
@root_option
@json_option
def runs(run_names: tuple[str, ...], dataset: str | None, root: Path, as_json: bool) -> None:
    """Compare runs, by default all under the root, with the best on validation first."""
    from trainer.experiments.datasets import find_dataset
    from trainer.results.comparison import compare

    rows = compare(root, run_names, find_dataset(root, dataset).name if dataset else None)
    print_json({"runs": rows}) if as_json else click.echo(text.of_runs(rows, root))


@click.command()
@run_argument
@root_option
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An .html file. Default: report.html in the run's folder.",
)
def report(run_name: str | None, root: Path, output: Path | None) -> None:
    """Write one self-contained HTML page about RUN, by default the latest."""
    require_extra()
    from trainer.results.report import write_report
    from trainer.runs.folder import find_finished_run

    click.echo(f"Wrote {write_report(find_finished_run(root, run_name), output)}.")
