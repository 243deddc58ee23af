"""The `trainer` command."""

import click

from hopmill.cli import HELP_OPTIONS, Commands
from trainer.commands.results import evaluate, predict, report, runs
from trainer.commands.training import fit, recipes, settings, tune


class TrainerCommands(Commands):
    stop_grace_s = 25.0  # For a step to end and be saved. SLURM allows 30 s before it kills.
    stopped = "Stopped. To go on, repeat the command, with the --out above if it names one."


@click.group(
    cls=TrainerCommands,
    commands=[fit, tune, settings, recipes, evaluate, predict, runs, report],
    context_settings=HELP_OPTIONS,
)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Train node classifiers on the bundles that `pipeline run` writes."""
