"""Which commands are at work on a store. Each holds a lock of its own, which others can see."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from hopmill import locks


class Presence:
    def __init__(self, store: Path) -> None:
        self._store, self._locks = store, store / ".locks"
        self._run_lock = self._locks / f"run-{uuid.uuid4().hex}.lock"

    def records_locked(self) -> AbstractContextManager[None]:
        """Held for a moment around a change to the shared records, or to who is at work."""
        return locks.holding(self._store / ".lock", str(self._store), wait=True)

    def lock(self, name: str, what: str, wait: bool) -> AbstractContextManager[None]:
        advice = "Repeat this command when it has ended, or add --wait."
        return locks.holding(self._locks / f"{name}.lock", what, wait, advice)

    @contextmanager
    def joined(self) -> Iterator[None]:
        with ExitStack() as self._held:
            with self.records_locked():
                self._held.enter_context(locks.holding(self._run_lock, "this run", wait=True))
            yield

    @contextmanager
    def leaving(self) -> Iterator[bool]:
        """Yields whether this is the last one. No other can join until the block ends."""
        with self.records_locked():
            self._held.close()
            if is_last := self.other() is None:
                shutil.rmtree(self._locks, ignore_errors=True)
            yield is_last

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a command that may change anything in the store."""
        with self.records_locked():
            if other := self.other():
                raise locks.HeldError(str(self._store), other, "Repeat this when it has ended.")
            yield

    def other(self) -> str | None:
        """Another process at work on the store, if there is one."""
        # Some systems leave only the note of a holder on another host.
        names = {path.name.removesuffix(locks.NOTE_SUFFIX) for path in self._locks.glob("run-*")}
        holders = (locks.holder_of(self._locks / name) for name in names - {self._run_lock.name})
        return next(filter(None, holders), None)
