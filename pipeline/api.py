"""`pipeline run`, from Python. docs/python.md is the manual."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike, fspath
from typing import Any

from hopmill.errors import HopmillError, InputError
from hopmill.settings import flatten
from hopmill.wording import assigned

__all__ = ["run"]

ERROR_PREFIX = "Error: "


def run(
    dataset: str | PathLike[str],
    stage: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    **options: object,
) -> dict[str, Any]:
    """Bring stages up to date, and return what --json prints. `options` are the command's others.

    It runs as a process of its own. So its memory budget holds whatever the caller has loaded, and
    all that memory is free again for training.
    """
    command = [sys.executable, "-P", "-m", "pipeline", "run", "--json"]
    command += [f"--dataset={fspath(dataset)}"]
    command += [f"--stage={name}" for name in ([stage] if isinstance(stage, str) else stage)]
    command += [f"--set={each}" for each in assigned(flatten(settings or {}))]
    for name, value in options.items():
        if value is not None and value is not False:
            command.append(f"--{name}" if value is True else f"--{name}={value}")

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        assert process.stderr is not None
        with ThreadPoolExecutor(1) as reader:
            output = reader.submit(process.stdout.read)
            try:
                cause = _relay(process.stderr)
            except BaseException:
                process.terminate()  # It keeps its finished work.
                raise
    if process.returncode:
        kind = InputError if process.returncode == InputError.exit_status else HopmillError
        raise kind(
            cause or f"The pipeline ended with status {process.returncode}. Call it again to go on."
        )
    report: dict[str, Any] = json.loads(output.result())
    return report


def _relay(messages: Iterable[str]) -> str:
    """Show the progress, and return the error that it ends in, if any."""
    error: list[str] = []
    for line in messages:
        if error or line.startswith(ERROR_PREFIX):
            error.append(line)
        else:
            print(line, end="", file=sys.stderr, flush=True)
    return "".join(error).removeprefix(ERROR_PREFIX).strip()
