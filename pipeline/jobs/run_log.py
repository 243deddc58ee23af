"""pipeline.log in a dataset's folder: a line of JSON for each event of each run."""

import json
import os
import platform
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pipeline.jobs.job import Job, Request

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


@contextmanager
def logged(job: Job, request: Request) -> Iterator[None]:
    log, started = job.dataset.folder.log, time.monotonic()
    log_event(
        log,
        "started",
        **job.report([stage.build_name for stage in job.stages]),
        memory_budget_bytes=job.budget.memory_bytes,
        workers=job.budget.workers,
        scheduler=request.scheduler,
        versions=versions(),
    )
    try:
        yield
    except BaseException as error:
        event = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        log_event(log, event, seconds=round(time.monotonic() - started, 1), cause=str(error))
        raise
    log_event(log, "finished", seconds=round(time.monotonic() - started, 1))
