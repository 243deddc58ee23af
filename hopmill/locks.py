"""One holder at a time, under a lock that dies with its holder.

Some shared file systems lock on one host only. So the holder also keeps rewriting a note beside the
lock, and a process on another host watches whether that note changes. No clocks are compared.
Where there can be no lock at all, as on some Lustre mounts, the note alone serves.
"""

import errno
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import filelock
import psutil

from hopmill.errors import HopmillError
from hopmill.files import UNWRITABLE_ERRORS, if_writable
from hopmill.progress import say
from hopmill.repeating import repeating

HEARTBEAT_S = 1.0
SILENT_BEATS = 15  # After so many are missed, the holder is dead.
POLL_S = 0.05
QUIET_WAIT_S = 2.0
NOTE_SUFFIX = "-holder"
UNLOCKED_MARK = "unlocked-"  # Starts the token of a holder that has only its note.
NO_LOCK_ERRORS = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, *UNWRITABLE_ERRORS}

# filelock's own fallback is a marker file, which would outlive a holder on another host.
FileLock = partial(filelock.FileLock, fallback_to_soft=False)

_dead: set[str] = set()  # Holders that fell silent. Their other locks need no watching.


class HeldError(HopmillError):
    def __init__(self, what: str, holder: str, advice: str) -> None:
        super().__init__(f"{what} is being written by {holder}. {advice}")


@contextmanager
def holding(
    path: Path, what: str, wait: bool = False, advice: str = "Repeat this when it has ended."
) -> Iterator[None]:
    with if_writable():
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
        return note.live_holder(_acquire(lock))
    except filelock.Timeout:
        return note.holder()
    finally:
        lock.release()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    with holding(folder / ".lock", str(folder)):
        yield


def _take(lock: filelock.BaseFileLock, note: "_Note") -> str | None:
    """Who is in the way, or None once the lock and the note are ours."""
    try:
        is_locked = _acquire(lock)
    except filelock.Timeout:
        return note.holder()
    if holder := note.live_holder(is_locked) or note.claim(is_locked):
        lock.release()
    return holder


def _acquire(lock: filelock.BaseFileLock) -> bool:
    """False where the file system has no locks, or is too full or read-only to make one."""
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in NO_LOCK_ERRORS:  # Timeout, which says that it is held, has none.
            raise
        return False
    return True


def _process_of(note: str) -> str:
    return " ".join(note.split("\n")[:2])


def _is_known_dead(note: str, is_locked: bool) -> bool:
    """Whether its holder has ended, as far as can be told without waiting for a beat."""
    host, process, token, *_ = [*note.split("\n"), "", ""]
    if not note:  # Its holder is about to write it, or found the disk full.
        return is_locked
    if host != socket.gethostname():
        return _process_of(note) in _dead
    if is_locked and not token.startswith(UNLOCKED_MARK):  # Or it would still have the lock.
        return True
    return process.isdigit() and not psutil.pid_exists(int(process))


class _Note:
    """Its lines are the host, the process, a token, and the number of the beat."""

    def __init__(self, lock: Path) -> None:
        self._path = lock.with_name(lock.name + NOTE_SUFFIX)
        self._own: str | None = None

    def holder(self) -> str:
        host, process, *_ = [*(self._read() or "").split("\n"), "", ""]
        return f"process {process} on {host}" if process else "another process"

    def live_holder(self, is_locked: bool) -> str | None:
        """Who keeps the note beating, if anyone does. A dead holder's note is removed."""
        if (first := self._read()) is None:
            return None
        if not _is_known_dead(first, is_locked):
            started, is_said = time.monotonic(), False
            while (latest := self._read()) == first:
                waited_s = time.monotonic() - started
                if waited_s > SILENT_BEATS * HEARTBEAT_S:
                    _dead.add(_process_of(first))
                    break
                if waited_s > QUIET_WAIT_S and not is_said:
                    is_said = True
                    say(f"Checking that {self.holder()} has ended.")
                time.sleep(POLL_S)
            if latest != first:
                return None if latest is None else self.holder()
        with if_writable():
            self._path.unlink(missing_ok=True)
        return None

    def claim(self, is_locked: bool) -> str | None:
        token = ("" if is_locked else UNLOCKED_MARK) + uuid.uuid4().hex
        own = f"{socket.gethostname()}\n{os.getpid()}\n{token}\n"
        # A full or read-only disk takes no note, and must still be open to `clean` and `verify`.
        try:
            file = self._path.open("x")
        except FileExistsError:
            return self.holder() if os.access(self._path.parent, os.W_OK) else None
        except OSError as error:
            if error.errno not in UNWRITABLE_ERRORS:
                raise
            return None
        try:
            with file:
                file.write(own)
        except OSError:
            self._path.unlink(missing_ok=True)
        else:
            self._own = own
        return None

    @contextmanager
    def beating(self) -> Iterator[None]:
        numbers = count()

        def beat() -> None:
            with suppress(OSError), self._path.open("r+") as file:
                if self._own and file.read().startswith(self._own):
                    file.seek(0)
                    file.write(f"{self._own}{next(numbers)}")

        try:
            with repeating(HEARTBEAT_S, beat):
                yield
        finally:
            with suppress(OSError):
                if self._own and (self._read() or "").startswith(self._own):
                    self._path.unlink()

    def _read(self) -> str | None:
        try:
            return self._path.read_text(errors="replace")
        except FileNotFoundError:
            return None
