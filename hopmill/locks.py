"""Locks between processes, on one host or several, that a dead holder does not keep.

A lock is an flock, which the system frees when its holder dies, and a filelock lease beside it.
The lease is a note that names its holder, who touches it every second. It keeps others out on
shared file systems whose flock covers one host only, or that have no flock.

The rule for taking over a dead holder's note is ours. filelock's needs to create a file, which a
full disk refuses, and to swap two names atomically, which NFS and Lustre cannot do. It would also
take the whole lease to report a live holder, where one heartbeat is enough.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock, LeaseSettingsMismatch, SoftFileLease, Timeout

from hopmill.errors import HopmillError
from hopmill.files import UNWRITABLE_ERRORS, if_writable
from hopmill.progress import say

HEARTBEAT_S = 1.0
SILENT_BEATS = 15  # A holder that misses so many is dead.
POLL_S = 0.05
QUIET_WAIT_S = 2.0  # A longer wait is announced.
NOTE_SUFFIX = "-holder"
NO_FLOCK_ERRORS = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, *UNWRITABLE_ERRORS}
# No lease expires by filelock's rule. The duration in a note says whether its holder has the flock.
LEASE_WITH_FLOCK_S, LEASE_WITHOUT_FLOCK_S = 1e9, 2e9


class HeldError(HopmillError):
    def __init__(self, what: str, holder: str, advice: str) -> None:
        super().__init__(f"{what} is being written by {holder}. {advice}")


class _Holder(NamedTuple):
    host: str
    pid: int
    has_flock: bool


_dead: set[_Holder] = set()  # Holders that fell silent, whose other notes need not be watched.


@contextmanager
def holding(
    path: Path, what: str, wait: bool = False, advice: str = "Repeat this when it has ended."
) -> Iterator[None]:
    """Hold the lock at `path`. If another process has it, wait, or else raise HeldError."""
    with if_writable():
        path.parent.mkdir(parents=True, exist_ok=True)
    started, is_said = time.monotonic(), False
    with ExitStack() as held:
        while holder := _take(path, held):
            held.close()
            if not wait:
                raise HeldError(what, holder, advice)
            if not is_said and time.monotonic() - started > QUIET_WAIT_S:
                is_said = True
                say(f"Waiting for {what}, which is being written by {holder}.")
            time.sleep(POLL_S)
        yield


def holder_of(path: Path) -> str | None:
    """Who holds the lock now, if anyone does."""
    with ExitStack() as held:
        return _take(path, held)


def writing(folder: Path) -> AbstractContextManager[None]:
    return holding(folder / ".lock", str(folder))


def _take(path: Path, held: ExitStack) -> str | None:
    """Returns who is in the way, or None if the lock is now ours. `held` frees what was taken."""
    note = path.with_name(path.name + NOTE_SUFFIX)
    with suppress(Timeout, LeaseSettingsMismatch):  # Both mean that another process has it.
        has_flock = _take_flock(path, held)
        first = _heartbeat(note)
        latest = _watch(note, first, has_flock) if first else None
        if latest in (None, first):
            duration_s = LEASE_WITH_FLOCK_S if has_flock else LEASE_WITHOUT_FLOCK_S
            lease = SoftFileLease(note, lease_duration=duration_s, heartbeat_interval=HEARTBEAT_S)
            with if_writable():  # `clean` and `verify` must work where no note can be written.
                if latest:  # A dead holder's.
                    note.unlink(missing_ok=True)
                lease.acquire(blocking=False)
                held.callback(_release, lease)
            return None
    return _describe(_holder(note))


def _take_flock(path: Path, held: ExitStack) -> bool:
    """False where the file system has no flock, or is too full or read-only for the lock's file."""
    try:
        # filelock's fallback is a marker file, which would outlive a holder on another host.
        held.enter_context(FileLock(path, fallback_to_soft=False).acquire(blocking=False))
    except OSError as error:
        if error.errno not in NO_FLOCK_ERRORS:  # Timeout is an OSError too, with no number.
            raise
        return False
    return True


def _release(lease: SoftFileLease) -> None:
    with suppress(OSError):  # A note that is left behind falls silent, and is taken over.
        lease.release()


def _heartbeat(note: Path) -> tuple[int, int] | None:
    """Changes with each beat, and is None without a note. No two hosts' clocks are compared."""
    try:
        with note.open("rb") as file:  # Opening it makes NFS ask the server, and not its cache.
            status = os.fstat(file.fileno())
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _watch(note: Path, first: tuple[int, int], has_flock: bool) -> tuple[int, int] | None:
    """The note's next heartbeat: None if it was released, and still `first` if its holder died."""
    holder, started, is_said = _holder(note), time.monotonic(), False
    while (latest := _heartbeat(note)) == first and not _is_known_dead(holder, has_flock):
        if (waited_s := time.monotonic() - started) > SILENT_BEATS * HEARTBEAT_S:
            if holder:
                _dead.add(holder)
            break
        if waited_s > QUIET_WAIT_S and not is_said:
            is_said = True
            say(f"Checking that {_describe(holder)} has ended.")
        time.sleep(POLL_S)
    return latest


def _is_known_dead(holder: _Holder | None, has_flock: bool) -> bool:
    if holder is None or holder.host != socket.gethostname():
        return holder in _dead
    # On this host, we could not have the flock while a holder who took it was alive.
    return (has_flock and holder.has_flock) or not psutil.pid_exists(holder.pid)


def _holder(note: Path) -> _Holder | None:
    if owner := SoftFileLease(note).owner:
        host = owner.hostname.partition("?")[0]  # In a container, filelock adds its namespace.
        return _Holder(host, owner.pid, owner.lease_duration == LEASE_WITH_FLOCK_S)
    try:  # Version 0.1 wrote the host and the process on the first two lines.
        host, pid, *_ = note.read_text().split("\n")
        return _Holder(host, int(pid), has_flock=True)
    except (FileNotFoundError, ValueError):
        return None


def _describe(holder: _Holder | None) -> str:
    return f"process {holder.pid} on {holder.host}" if holder else "another process"
