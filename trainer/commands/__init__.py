"""The `trainer` commands. They only parse and print.

Heavy imports wait inside each command, so that --help is instant.
"""

from importlib.util import find_spec
from pathlib import Path

import click

from hopmill.errors import HopmillError

EXTRA_MODULES = ("torch", "array_api_compat", "jinja2", "optuna")

bundle_option = click.option(
    "--bundle",
    "bundle_path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A bundle's folder, wherever it is.",
)
device_option = click.option("--device", help="Such as cpu or cuda:1. Default: CUDA when present.")


def require_extra() -> None:
    if missing := [name for name in EXTRA_MODULES if find_spec(name) is None]:
        raise HopmillError(
            f"The trainer needs {', '.join(missing)}. Install Hopmill with its extra, "
            f"hopmill[trainer], or run:\n  pip install {' '.join(missing)}"
        )
