"""The `trainer` command."""

from importlib.util import find_spec

import click

from hopmill.cli import HELP_OPTIONS, Commands
from hopmill.errors import HopmillError
from trainer.commands import evaluate, fit, predict, recipes, report, runs, settings, tune

EXTRA = ("torch", "array_api_compat", "jinja2", "lightgbm", "optuna", "scipy")


class TrainerCommands(Commands):
    stop_grace_s = 25.0  # For a step to end and be saved. SLURM allows 30 s before it kills.
    stopped = "Stopped. To go on, repeat the command, with the --out above if it names one."

    def explain(self, error: Exception) -> HopmillError | None:
        if isinstance(error, ImportError) and (missing := [m for m in EXTRA if not find_spec(m)]):
            return HopmillError(
                f"The trainer needs {', '.join(missing)}. Install Hopmill with its extra, "
                f"hopmill[trainer], or run:\n  pip install {' '.join(missing)}"
            )
        return super().explain(error)


@click.group(
    cls=TrainerCommands,
    commands=[fit, tune, settings, recipes, evaluate, predict, runs, report],
    context_settings=HELP_OPTIONS,
)
@click.version_option(package_name="hopmill")
def main() -> None:
    """Train models on the bundles that `pipeline run` writes, and predict with them."""
