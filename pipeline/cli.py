"""The `pipeline` command. Heavy imports wait inside the commands, so that --help is instant."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from pipeline.jobs.job import Request


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise click.BadParameter(f"{text!r} is not a size such as 8GB, 1.5GiB or 900MB.") from None


dataset_option = click.option(
    "--dataset",
    required=True,
    metavar="D",
    help="The graph to read: a path, a URL, a known dataset such as ogbn-papers100M, a dataset "
    "under the root, or synthetic:demo|arxiv|products|papers100M[,KEY=VALUE]...",
)
name_option = click.option(
    "--name",
    metavar="NAME",
    help="The name of the dataset's folder under the root. Default: taken from --dataset.",
)
memory_option = click.option(
    "--memory",
    "memory_bytes",
    callback=_parse_size,
    metavar="SIZE",
    help="The memory limit, such as 8GB. Default: 75% of the available memory.",
)
workers_option = click.option(
    "--workers",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="The number of threads that compute. Default: one for each core.",
)
scratch_option = click.option(
    "--scratch",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Put temporary data in this folder, such as on a fast local disk. If it is lost, it is "
    "rebuilt.",
)


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """The fields of a `Request`, and --json."""
    options = [
        dataset_option,
        click.option(
            "--stage",
            "stages",
            multiple=True,
            metavar="S",
            help="Include only this stage and the stages that it needs. May be repeated. Default: "
            "every stage or, with --like, those that make the same kind of bundle.",
        ),
        root_option,
        name_option,
        click.option(
            "--variant",
            metavar="V",
            help="Keep the bundle under this name, beside the default one.",
        ),
        click.option(
            "--like",
            metavar="RUN",
            help="Prepare new data in the same way as a run's training data, so that the run can "
            "score it. Give the run's path or name, or a bundle's path.",
        ),
        config_option,
        set_option,
        memory_option,
        workers_option,
        scratch_option,
        click.option(
            "--scheduler",
            metavar="ADDRESS",
            help="Run on the Dask cluster at this address. Its workers must share the root's file "
            "system.",
        ),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _request(like: str | None = None, **options: Any) -> "Request":
    from pipeline.jobs.job import Request
    from pipeline.like import read_preparation

    preparation = None if like is None else read_preparation(options["root"], like)
    return Request(**options, like=preparation)


def _show(report: dict[str, Any], as_json: bool) -> None:
    from pipeline.commands.reports import AS_TEXT

    command = click.get_current_context().command.name
    print_json(report) if as_json else click.echo(AS_TEXT[str(command)](report))


@click.group(cls=Commands, context_settings=HELP_OPTIONS)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Turn a graph's raw files into a bundle: the folder of arrays that `trainer` trains on."""


@main.command()
@job_options
@click.option(
    "--wait",
    is_flag=True,
    help="If another command is writing the same stage, wait for it instead of stopping.",
)
def run(as_json: bool, **options: Any) -> None:
    """Run the stages that are not up to date.

    If it stops, repeat the command and it continues from its saved work.
    """
    from pipeline.jobs.run import run

    report = run(_request(**options))
    if as_json:
        print_json(report)


@main.command()
@job_options
def plan(as_json: bool, **options: Any) -> None:
    """Show what `run` would do, and why.

    It also estimates the memory, the disk space and the time.
    """
    from pipeline.jobs.plan import plan

    _show(plan(_request(**options)), as_json)


@main.command()
@job_options
def status(as_json: bool, **options: Any) -> None:
    """Show whether each stage is done, partial, stale or missing."""
    from pipeline.jobs.status import status

    _show(status(_request(**options)), as_json)


@main.command()
@json_option
def settings(as_json: bool) -> None:
    """List every setting, with its default and what it does."""
    from hopmill.settings_listing import render
    from pipeline.commands.settings import settings

    print_json({"settings": settings()}) if as_json else click.echo(render(settings()))


@main.command()
@dataset_option
@root_option
@name_option
def inspect(dataset: str, root: Path, name: str | None) -> None:
    """Show how the files will be read.

    The output is a dataset.yaml, which you can edit and save beside the files.
    """
    from pipeline.commands.inspect import inspect

    click.echo(inspect(dataset, root, name))


@main.command()
@dataset_option
@root_option
@name_option
@memory_option
@workers_option
@scratch_option
@click.option(
    "--sample",
    type=click.IntRange(0),
    default=16,
    show_default=True,
    metavar="ROWS",
    help="The number of rows of each bundle to check by recomputing them with another method.",
)
@json_option
def verify(as_json: bool, sample: int, **options: Any) -> None:
    """Check the store and the bundles for damage.

    The exit status is 1 if a file is damaged, missing or stale. `pipeline run` then repairs it.
    """
    from pipeline.verify.dataset import verify

    _show(report := verify(_request(**options), sample), as_json)
    sys.exit(1 if report["problems"] else 0)


@main.command()
@dataset_option
@click.option(
    "--stage",
    "stages",
    multiple=True,
    metavar="S",
    help="Also delete this stage's results and its bundle, even if it is finished. May be "
    "repeated.",
)
@root_option
@name_option
@click.option(
    "--variant",
    metavar="V",
    help="Make --stage delete this variant's results, instead of the default one's.",
)
@click.option(
    "--unfinished",
    is_flag=True,
    help="Also delete unfinished work that `pipeline run` could resume.",
)
@scratch_option
@json_option
def clean(as_json: bool, unfinished: bool, **options: Any) -> None:
    """Delete temporary data and stale results.

    Raw files and trained runs are never deleted.
    """
    from pipeline.jobs.clean import clean

    _show(clean(_request(**options), unfinished), as_json)


@main.command()
@root_option
@json_option
def datasets(root: Path, as_json: bool) -> None:
    """List the known datasets, and those under the root."""
    from pipeline.commands.datasets import datasets

    _show(datasets(root), as_json)


@main.command()
@click.argument("name")
@root_option
def download(name: str, root: Path) -> None:
    """Download a known dataset, which `pipeline datasets` lists.

    If it stops, repeat the command to resume. If $HOPMILL_MIRROR is set, the files come from
    $HOPMILL_MIRROR/NAME/FILE.
    """
    from pipeline.download import download

    click.echo(download(name, root))


@main.command()
@click.argument("dataset", metavar="synthetic:NAME[,KEY=VALUE]...")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--layout",
    type=click.Choice(["ogb-csv", "ogb-binary", "parquet"]),
    default="ogb-csv",
    show_default=True,
    help="The format of the files to write.",
)
@click.option(
    "--compress",
    is_flag=True,
    help="Compress the .npz files of the ogb-binary layout, as OGB does.",
)
def generate(dataset: str, folder: Path, layout: str, compress: bool) -> None:
    """Write a synthetic graph to the folder DIR, as raw files."""
    from pipeline.commands.generate import generate

    generate(dataset, folder, layout, compress)
    click.echo(f"Wrote {dataset} to {folder}.")
