"""The `pipeline` command. Heavy imports wait inside the commands, so that --help is instant."""

from collections.abc import Callable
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


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise click.BadParameter(f"{text!r} is not a size such as 8GB, 1.5GiB or 900MB.") from None


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """The fields of a `Request`, and --json."""
    options = [
        click.option(
            "--dataset",
            required=True,
            metavar="D",
            help="A path, a URL, a known name such as ogbn-papers100M, a dataset under the root, "
            "or synthetic:demo|arxiv|products|papers100M[,KEY=VALUE]...",
        ),
        click.option(
            "--stage",
            "stages",
            multiple=True,
            metavar="S",
            help="This stage and those it needs. May be repeated. Default: all.",
        ),
        root_option,
        click.option("--name", metavar="NAME", help="Another name for the dataset's folder."),
        click.option("--variant", metavar="V", help="Keep this bundle beside the default one."),
        config_option,
        set_option,
        click.option(
            "--memory",
            "memory_bytes",
            callback=_parse_size,
            metavar="SIZE",
            help="The most memory to use, such as 8GB. Default: 75% of what is available.",
        ),
        click.option(
            "--workers",
            type=click.IntRange(1, 4096),
            metavar="N",
            help="The most threads to use. Default: one for each core.",
        ),
        click.option(
            "--scratch",
            type=click.Path(file_okay=False, path_type=Path),
            metavar="DIR",
            help="Keep working data here, such as on a node's local disk. Losing it is safe.",
        ),
        click.option(
            "--scheduler",
            metavar="ADDRESS",
            help="Run on this Dask cluster, whose workers share the root's file system.",
        ),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=Commands, context_settings=HELP_OPTIONS)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Turn a raw graph into a bundle for `trainer`, inside a memory budget."""


@main.command()
@job_options
@click.option("--wait", is_flag=True, help="If another run is writing a stage, wait for it.")
def run(as_json: bool, **options: Any) -> None:
    """Bring stages up to date. Repeat the command to resume it."""
    from pipeline.commands.run import run
    from pipeline.job import Request

    report = run(Request(**options))
    if as_json:
        print_json(report)


@main.command()
@job_options
def plan(as_json: bool, **options: Any) -> None:
    """Say what `run` would do and why, with its memory, disk and rough time."""
    from pipeline.commands.plan import plan, render
    from pipeline.job import Request

    report = plan(Request(**options))
    print_json(report) if as_json else click.echo(render(report))


@main.command()
@job_options
def status(as_json: bool, **options: Any) -> None:
    """Say whether each stage is done, partial, stale or missing."""
    from pipeline.commands.status import render, status
    from pipeline.job import Request

    report = status(Request(**options))
    print_json(report) if as_json else click.echo(render(report))


@main.command()
@root_option
@json_option
def datasets(root: Path, as_json: bool) -> None:
    """List the datasets that are known by name, and those under the root."""
    from pipeline.commands.datasets import datasets, render

    report = datasets(root)
    print_json(report) if as_json else click.echo(render(report))


@main.command()
@click.argument("name")
@root_option
def download(name: str, root: Path) -> None:
    """Fetch a known dataset. Repeat the command to resume it.

    With $HOPMILL_MIRROR set, files come from $HOPMILL_MIRROR/NAME/FILE.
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
)
@click.option("--compress", is_flag=True, help="Deflate the .npz files of ogb-binary, as OGB does.")
def generate(dataset: str, folder: Path, layout: str, compress: bool) -> None:
    """Write a synthetic graph as raw files."""
    from pipeline.commands.generate import generate

    generate(dataset, folder, layout, compress)
    click.echo(f"Wrote {dataset} to {folder}.")
