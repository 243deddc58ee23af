"""pipeline.log in a dataset's folder: a line of JSON for each event of each run."""

import json
import os
import platform
import socket
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

LIBRARIES = ("hopmill", "numpy", "numba", "dask", "pyarrow", "pymetis")


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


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
