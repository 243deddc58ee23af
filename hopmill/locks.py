"""One writer at a time for a folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hopmill.errors import HopmillError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system releases when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, holder = FileLock(folder / ".lock"), folder / ".lock-holder"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        who = holder.read_text() if holder.exists() else "another process"
        raise HopmillError(
            f"{folder} is being written by {who}. Wait for it to end, then repeat this command."
        ) from None
    try:
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        holder.unlink(missing_ok=True)
        lock.release()
