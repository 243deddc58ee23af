"""What runs in each of a cluster's worker processes."""

import asyncio
import pickle
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hopmill.errors import HopmillError, InputError
from hopmill.sizes import format_bytes
from pipeline.engine import budget, direct
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.builds import RECORD_NAME, Receipt, WritableBuild
from pipeline.engine.execute import prepare
from pipeline.engine.phases import Phase
from pipeline.engine.records import fingerprint, read_record

BASELINE_BYTES = budget.BASELINE_BYTES + 60_000_000  # With Dask's own worker.


def usable_bytes(memory_limit: int | None) -> int:
    """Dask pauses a worker at 80% of its limit, and would never resume one that holds a slab."""
    return int(budget.DEFAULT_SHARE * (memory_limit or 0))


def stamp_of(raw_files: Sequence[Path]) -> str:
    """The same only where the same Hopmill sees the same raw files."""
    statuses = (file.stat() for file in raw_files)
    return fingerprint([version("hopmill"), [(s.st_size, s.st_mtime_ns) for s in statuses]])


@dataclass(frozen=True)
class Order:
    """What the command leaves with the scheduler, for one phase."""

    key: str
    raw_files: Sequence[Path]
    stamp: str
    pickled: bytes  # The phase, its build and the budget. It is opened once the stamps agree.


class _Loaded:
    """A phase that this worker is ready to do the work of."""

    def __init__(self, order: Order) -> None:
        if stamp_of(order.raw_files) != order.stamp:
            raise HopmillError(
                "A worker has another version of Hopmill, or sees other raw files. They must be "
                "at the same path for all the workers, and must not change during a run."
            )
        opened: tuple[Phase, WritableBuild, budget.Budget] = pickle.loads(order.pickled)
        self.key, (self._phase, self._build, self._budget) = order.key, opened
        if not (self._build.path / RECORD_NAME).exists():
            raise HopmillError(
                f"A worker cannot see {self._build.path}. The root must be on a file system that "
                "all the workers share, at the same path."
            )

    def prepare(self, memory_limit: int | None) -> None:
        memory_bytes = min(filter(None, [usable_bytes(memory_limit), self._budget.memory_bytes]))
        allowed = replace(self._budget, memory_bytes=memory_bytes)
        if not allowed.allows(self._phase.memory, 1):
            raise HopmillError(
                f"A worker with only {format_bytes(memory_limit or 0)} has joined. Repeat the "
                "command, and the work will be sized for it."
            )
        direct.among_hosts.set()
        prepare(self._phase, allowed)
        self._threads = threading.Semaphore(allowed.workers_for(self._phase.memory))

    def run(self, index: int) -> Sequence[Receipt]:
        work = self._phase.work[index]
        # Dask runs a task again when it loses the result with a worker.
        if len(receipts := self._saved(work.units)) == len(work.units):
            return receipts
        for earlier in self._phase.work[:index] if work.stream else ():
            if earlier.stream == work.stream:  # It may read what another worker has just written.
                self._build.note(self._saved([*{*earlier.units} - self._build.receipts.keys()]))
        with self._threads:
            receipts = work.run()
        self._build.save_receipts(receipts)
        return receipts

    def _saved(self, units: Sequence[str]) -> list[Receipt]:
        paths = map(self._build.receipt_path, units)
        return [receipt for path in paths if (receipt := read_record(path, Receipt))]


class _State:
    """A worker has one phase loaded at a time, so that it holds one slab."""

    changed = threading.Condition()
    loaded: _Loaded | None = None
    running = 0


def run_work(run_key: str, order_key: str, index: int) -> tuple[str, Sequence[Receipt]] | Exception:
    """Returns the worker's address and the receipts."""
    from distributed import get_worker

    worker: Any = get_worker()
    try:
        with _having(run_key, order_key, worker.memory_manager.memory_limit) as loaded:
            return worker.address, loaded.run(index)
    except Exception as error:
        return _plain(error)


def _plain(error: Exception) -> Exception:
    """One that is sure to reach the command. Dask can hang on one that cannot be unpickled."""
    if isinstance(error, UnreadableChunksError):
        return UnreadableChunksError(error.chunks)
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    for kind in (InputError, HopmillError, OSError, MemoryError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"On a worker:\n{traceback.format_exc(limit=-20)}")


@contextmanager
def _having(run_key: str, order_key: str, memory_limit: int | None) -> Iterator[_Loaded]:
    from distributed import get_client

    def is_loaded() -> bool:
        return _State.loaded is not None and _State.loaded.key == order_key

    with _State.changed:
        _State.changed.wait_for(lambda: not _State.running or is_loaded())
        if not is_loaded():
            pickled = get_client().get_metadata(run_key, None)
            if not pickled or (order := pickle.loads(pickled)).key != order_key:
                raise HopmillError("The run has ended.")
            # The new phase takes over what it shares with the old, which goes before any loading.
            loaded, _State.loaded = _Loaded(order), None
            loaded.prepare(memory_limit)
            _State.loaded = loaded
        assert _State.loaded is not None
        loaded = _State.loaded
        _State.running += 1
    try:
        yield loaded
    finally:
        with _State.changed:
            _State.running -= 1
            _State.changed.notify_all()


async def unload() -> None:
    """Return when no work is running. This runs on the event loop, which must not be held up."""

    def when_idle() -> None:
        with _State.changed:
            _State.changed.wait_for(lambda: not _State.running)
            _State.loaded = None

    await asyncio.to_thread(when_idle)
