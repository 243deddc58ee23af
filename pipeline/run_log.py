"""pipeline.log in a dataset's folder: a line of JSON for each event of each run."""

import json
import os
import platform
import socket
from contextlib import suppress
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

LIBRARIES = ("hopmill", "numpy", "numba", "dask", "pyarrow", "pymetis")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # Not every platform has pymetis.
            found[name] = version(name)
    return found


def log_event(path: Path, event: str, **fields: Any) -> None:
    line = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "process": f"{os.getpid()} on {socket.gethostname()}",
        "event": event,
        **fields,
    }
    # A log that cannot be written is no reason to stop, or to hide the error being logged.
    with suppress(OSError), path.open("a") as file:
        file.write(json.dumps(line) + "\n")
