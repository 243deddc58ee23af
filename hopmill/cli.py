"""The options and the error handling that both commands share."""

import atexit
import gc
import json
import sys
from pathlib import Path
from typing import Any

import click

from hopmill.errors import HopmillError
from hopmill.files import FULL_DISK_ERRORS
from hopmill.progress import say
from hopmill.stopping import is_stopping, stoppable

# Collecting what Numba or torch has made would keep a finished command a quarter of a second.
atexit.register(gc.freeze)


class Commands(click.Group):
    """Turns an expected failure into a message and an exit status."""

    stop_grace_s = 4.0  # For the units in flight to end, and be kept.
    stopped = "Stopped. Finished work is kept: repeat the command to go on."

    def invoke(self, ctx: click.Context) -> Any:
        with stoppable(self.stop_grace_s, self.stopped):
            try:
                return super().invoke(ctx)
            except (KeyboardInterrupt, Exception) as error:
                # A library may have caught the interrupt, and raised something else.
                if isinstance(error, KeyboardInterrupt) or is_stopping():
                    say(self.stopped)
                    sys.exit(1)
                if (expected := self.explain(error)) is None:
                    raise
                say(f"Error: {expected}")
                sys.exit(expected.exit_status)

    def explain(self, error: Exception) -> HopmillError | None:
        """None for what is click's to handle, as a broken pipe is, or a fault of ours."""
        if isinstance(error, OSError | MemoryError) and not isinstance(error, BrokenPipeError):
            cause = str(error) or type(error).__name__
            advice = "Fix this"
            if getattr(error, "errno", None) in FULL_DISK_ERRORS:
                advice = "The disk or the quota is full. Make room, as `pipeline clean` does"
            return HopmillError(f"{cause}\nFinished work is kept. {advice}, and run it again.")
        return error if isinstance(error, HopmillError) else None


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


HELP_OPTIONS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

root_option = click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="HOPMILL_ROOT",
    default="data",
    metavar="DIR",
    help="The folder that holds all datasets. Default: $HOPMILL_ROOT, or else ./data.",
)
config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file of settings that override the defaults.",
)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change one setting. It overrides --config, and may be repeated.",
)
json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the result as one JSON object on standard output.",
)
