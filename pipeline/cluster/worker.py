"""What runs in each of a cluster's worker processes."""

import asyncio
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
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
from pipeline.engine.execute import Threads
from pipeline.engine.phases import Phase
from pipeline.engine.records import fingerprint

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

    is_complete = False  # This process has done all of it.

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

    def prepare(self, memory_limit: int | None, threads: int) -> None:
        memory_bytes = min(filter(None, [usable_bytes(memory_limit), self._budget.memory_bytes]))
        workers = min(self._budget.workers, threads)
        allowed = self._allowed = replace(self._budget, memory_bytes=memory_bytes, workers=workers)
        if not allowed.allows(self._phase.memory, 1):
            raise HopmillError(
                f"A worker with only {format_bytes(memory_limit or 0)} has joined. Repeat the "
                "command, and the work will be sized for it."
            )
        direct.among_hosts.set()
        budget.keep_freed_memory(self._phase.keeps_freed_memory)
        self._threads = threading.Semaphore(allowed.workers_for(self._phase.memory))

    def run(self, index: int) -> Sequence[Receipt]:
        work = self._phase.work[index]
        # Dask runs a task again when it loses the result with a worker.
        if work.units and len(receipts := self._build.saved_receipts(work.units)) == len(
            work.units
        ):
            return receipts
        for earlier in self._phase.work[:index] if work.stream else ():
            if earlier.stream == work.stream:  # It may read what another worker has just written.
                self._build.note(
                    self._build.saved_receipts({*earlier.units} - self._build.receipts.keys())
                )
        with self._threads:
            receipts = work.run()
        self._build.save_receipts(receipts)
        return receipts

    def run_all(self, is_wanted: Callable[[], bool]) -> Sequence[Receipt]:
        receipts: list[Receipt] = []

        def on_done(new: Sequence[Receipt]) -> None:
            receipts.extend(new)
            if not is_wanted():
                raise HopmillError("The run has ended.")

        Threads(self._allowed).run_work(self._phase, self._build, on_done)
        self.is_complete = True
        return receipts


class _State:
    """A worker has one phase loaded at a time, so that it holds one slab."""

    changed = threading.Condition()
    loaded: _Loaded | None = None
    running = 0


class ChainLostError(Exception):
    """The process does not hold what the chain's last phase left in memory."""


def run_work(run_key: str, order_key: str, index: int) -> tuple[str, Sequence[Receipt]] | Exception:
    """One piece of the phase that is posted. Returns the worker's address and the receipts."""
    from distributed import get_client, get_worker

    def posted() -> Order:
        pickled = get_client().get_metadata(run_key, None)
        order: Order | None = pickled and pickle.loads(pickled)
        if not order or order.key != order_key:
            raise HopmillError("The run has ended.")
        return order

    try:
        with _having(order_key, posted) as loaded:
            return get_worker().address, loaded.run(index)
    except Exception as error:
        return _plain(error)


def run_link(order: Order, after: str | None) -> Sequence[Receipt] | Exception:
    """A whole phase of a chain, which goes on from the order `after`."""
    from distributed import get_worker

    def checked() -> Order:
        last = _State.loaded
        if after and not (last and last.key == after and last.is_complete):
            raise ChainLostError
        return order

    # Dask cannot stop a running task. It only marks it, if the command cancels it or dies.
    task = get_worker().state.tasks[order.key]
    try:
        with _having(order.key, checked) as loaded:
            return loaded.run_all(lambda: task.state != "cancelled")
    except Exception as error:
        return _plain(error)


def _plain(error: Exception) -> Exception:
    """One that is sure to reach the command. Dask can hang on one that cannot be unpickled."""
    if isinstance(error, UnreadableChunksError):
        return UnreadableChunksError(error.chunks)
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    for kind in (ChainLostError, InputError, HopmillError, OSError, MemoryError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"On a worker:\n{traceback.format_exc(limit=-20)}")


@contextmanager
def _having(order_key: str, fetch: Callable[[], Order]) -> Iterator[_Loaded]:
    from distributed import get_worker

    worker: Any = get_worker()

    def is_loaded() -> bool:
        return _State.loaded is not None and _State.loaded.key == order_key

    with _State.changed:
        _State.changed.wait_for(lambda: not _State.running or is_loaded())
        if not is_loaded():
            # The new phase takes over what it shares with the old, which goes before any loading.
            loaded, _State.loaded = _Loaded(fetch()), None
            loaded.prepare(worker.memory_manager.memory_limit, worker.state.nthreads)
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
