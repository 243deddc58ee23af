"""One holder at a time, under a lock that dies with its holder.

Some shared file systems lock on one host only. So the holder also keeps rewriting a note beside the
lock, and a process on another host watches whether that note changes. No clocks are compared.
"""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from hopmill.errors import HopmillError
from hopmill.progress import say
from hopmill.repeating import repeating

HEARTBEAT_S = 1.0
SILENT_BEATS = 15  # After so many are missed, the holder is dead.
POLL_S = 0.05
QUIET_WAIT_S = 2.0
NOTE_SUFFIX = "-holder"

_dead: set[str] = set()  # Holders that fell silent. Their other locks need no watching.


class HeldError(HopmillError):
    def __init__(self, what: str, holder: str, advice: str) -> None:
        super().__init__(f"{what} is being written by {holder}. {advice}")


@contextmanager
def holding(
    path: Path, what: str, wait: bool = False, advice: str = "Repeat this when it has ended."
) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, note = FileLock(path), _Note(path)
    started, is_said = time.monotonic(), False
    try:
        while holder := _take(lock, note):
            if not wait:
                raise HeldError(what, holder, advice)
            if not is_said and time.monotonic() - started > QUIET_WAIT_S:
                is_said = True
                say(f"Waiting for {what}, which is being written by {holder}.")
            time.sleep(POLL_S)
        with note.beating():
            yield
    finally:
        lock.release()


def holder_of(path: Path) -> str | None:
    """Who holds the lock now, if anyone does."""
    lock, note = FileLock(path), _Note(path)
    try:
        lock.acquire(blocking=False)
        return note.live_elsewhere()
    except Timeout:
        return note.holder()
    finally:
        lock.release()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    with holding(folder / ".lock", str(folder)):
        yield


def _take(lock: FileLock, note: "_Note") -> str | None:
    """Who is in the way, or None once the lock and the note are ours."""
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return note.holder()
    if holder := note.live_elsewhere() or note.claim():
        lock.release()
    return holder


def _process_of(note: str) -> str:
    return " ".join(note.split("\n")[:2])


class _Note:
    """Its lines are the host, the process, a token, and the number of the beat."""

    def __init__(self, lock: Path) -> None:
        self._path = lock.with_name(lock.name + NOTE_SUFFIX)
        self._own = f"{socket.gethostname()}\n{os.getpid()}\n{uuid.uuid4().hex}\n"

    def holder(self) -> str:
        host, process, *_ = [*self._read().split("\n"), "", ""]
        return f"process {process} on {host}" if process else "another process"

    def live_elsewhere(self) -> str | None:
        """With the lock in hand, a note from this host is a dead holder's. Those are removed."""
        first = self._read()
        if first and not first.startswith(f"{socket.gethostname()}\n"):
            deadline = time.monotonic() + SILENT_BEATS * HEARTBEAT_S
            if not (is_known := _process_of(first) in _dead):
                say(f"Checking that {self.holder()} has ended.")
            while not is_known and time.monotonic() < deadline and (latest := self._read()):
                if latest != first:
                    return self.holder()
                time.sleep(POLL_S)
            if self._read() == first:
                _dead.add(_process_of(first))
        self._path.unlink(missing_ok=True)
        return None

    def claim(self) -> str | None:
        try:
            with self._path.open("x") as file:
                file.write(self._own)
        except FileExistsError:
            return self.holder()
        except OSError:
            pass  # On a full disk the lock alone must do, or nothing could be cleaned up.
        return None

    @contextmanager
    def beating(self) -> Iterator[None]:
        numbers = count()

        def beat() -> None:
            with suppress(OSError), self._path.open("r+") as file:
                if file.read().startswith(self._own):
                    file.seek(0)
                    file.write(f"{self._own}{next(numbers)}")

        try:
            with repeating(HEARTBEAT_S, beat):
                yield
        finally:
            with suppress(OSError):
                if self._read().startswith(self._own):
                    self._path.unlink()

    def _read(self) -> str:
        try:
            return self._path.read_text(errors="replace")
        except FileNotFoundError:
            return ""
