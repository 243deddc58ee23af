"""The side of a cluster run that each worker process is."""

import asyncio
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hopmill.errors import HopmillError, InputError
from hopmill.sizes import format_bytes
from pipeline.cluster.orders import PhaseOrder, stamp_of
from pipeline.engine import budget
from pipeline.engine.arrays import ArrayLayout, UnreadableChunksError
from pipeline.engine.builds import Build, BuildRecord, Receipt
from pipeline.engine.execute import prepare, run_task
from pipeline.engine.records import read_record
from pipeline.engine.stage import Phase, Task
from pipeline.job import Job

BASELINE_BYTES = budget.BASELINE_BYTES + 60_000_000  # With Dask's own worker.


def usable_bytes(memory_limit: int | None) -> int:
    """Dask pauses a worker at 80% of its limit, and would never resume one that holds a slab."""
    return int(budget.DEFAULT_SHARE * (memory_limit or 0))


class _Replica(Build):
    """A build that a stage can plan on without changing it. That is left to the driver."""

    is_replica = True

    def declare(self, layouts: dict[str, ArrayLayout]) -> None:
        self._update(arrays=self.record.arrays | layouts)

    def free(self, names: Iterable[str], keep_bytes: int = 0) -> None:
        pass

    def _save(self, record: BuildRecord) -> None:
        pass


class _Replay:
    """One attempt at one stage, planned as far as the phase that this worker was last given."""

    def __init__(self, order: PhaseOrder) -> None:
        self.key = order.attempt, order.stage
        self.order: PhaseOrder | None = None
        builds = {name: _Replica.open(path) for name, path in order.builds.items()}
        if None in builds.values():
            raise HopmillError(
                f"A worker cannot see {order.builds[order.stage]}. The root must be on a file "
                "system that all the workers share, at the same path."
            )
        inputs = {name: build for name, build in builds.items() if build is not None}
        job = Job(order.request, order.budget)
        if stamp_of(job.dataset) != order.stamp:
            raise HopmillError(
                "A worker has another version of Hopmill, or sees other raw files. They must be "
                "at the same path for all the workers, and must not change during a run."
            )
        budget.return_freed_memory()
        self.build, self._budget = inputs.pop(order.stage), job.budget
        stage = next(stage for stage in job.stages if stage.name == order.stage)
        self._phases: Iterator[Phase] = stage.phases(self.build, inputs)
        self._tasks: dict[str, Task] = {}

    def advance(self, order: PhaseOrder, memory_limit: int | None) -> None:
        # Plan from the receipts that the driver planned from, whatever has been finished since.
        self.build.refresh()
        for unit in order.pending:
            self.build.receipts.pop(unit, None)
        self._tasks.clear()
        phase = next(
            phase
            for phase in self._phases
            if any(order.pending[0] in task.units for task in phase.tasks)
        )
        limit_bytes = usable_bytes(memory_limit) or self._budget.memory_bytes
        own = budget.Budget(
            min(limit_bytes, self._budget.memory_bytes),
            self._budget.workers,
            self._budget.baseline_bytes,
        )
        if not own.allows(phase.memory, 1):
            raise HopmillError(
                f"A worker with only {format_bytes(memory_limit or 0)} has joined. Repeat the "
                "command, and the work will be sized for it."
            )
        prepare(phase, own)
        self._tasks = {task.units[0]: task for task in phase.tasks if task.units}
        self.slots, self.order = threading.Semaphore(own.workers_for(phase.memory)), order

    def run(self, unit: str) -> Sequence[Receipt]:
        task = self._tasks[unit]
        # Dask runs a task again when it loses the result with a worker.
        found = [read_record(self.build.receipt_path(each), Receipt) for each in task.units]
        if all(found):
            return list(filter(None, found))
        for earlier in self._tasks.values() if task.stream else ():
            if earlier is task:
                break
            if earlier.stream == task.stream:
                self._take_in(earlier.units)
        with self.slots:
            receipts = run_task(task)
        self.build.save_receipts(receipts)
        return receipts

    def _take_in(self, units: Sequence[str]) -> None:
        for unit in units:
            is_new = unit not in self.build.receipts
            if is_new and (receipt := read_record(self.build.receipt_path(unit), Receipt)):
                self.build.note(receipt)


class _State:
    """A worker works on one phase at a time, so that it holds one slab."""

    changed = threading.Condition()
    replay: _Replay | None = None
    running = 0
    abandoned: set[str] = set()  # noqa: RUF012


def run_unit(order: PhaseOrder, unit: str) -> tuple[str, Sequence[Receipt]] | Exception:
    """Run the task that starts with this unit. Returns the worker's address and the receipts."""
    from distributed import get_worker

    worker: Any = get_worker()
    try:
        with _at_phase(order, worker.memory_manager.memory_limit) as replay:
            return worker.address, replay.run(unit)
    except Exception as error:
        return _plain(error)


def _plain(error: Exception) -> Exception:
    """One that is sure to reach the driver. Dask can hang on one that cannot be unpickled."""
    if isinstance(error, UnreadableChunksError):
        return UnreadableChunksError(error.chunks)
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    for kind in (InputError, HopmillError, OSError, MemoryError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"On a worker:\n{traceback.format_exc(limit=-20)}")


@contextmanager
def _at_phase(order: PhaseOrder, memory_limit: int | None) -> Iterator[_Replay]:
    with _State.changed:
        _State.changed.wait_for(lambda: not _State.running or _is_at(order))
        if order.attempt in _State.abandoned:
            raise HopmillError("The run has ended.")
        if not _is_at(order):
            replay, _State.replay = _State.replay, None  # After a failure it starts afresh.
            if replay is None or replay.key != (order.attempt, order.stage):
                del replay  # Its slab goes before the next is made.
                replay = _Replay(order)
            replay.advance(order, memory_limit)
            _State.replay = replay
        assert _State.replay is not None
        current = _State.replay
        _State.running += 1
    try:
        yield current
    finally:
        with _State.changed:
            _State.running -= 1
            _State.changed.notify_all()


def _is_at(order: PhaseOrder) -> bool:
    return _State.replay is not None and _State.replay.order == order


async def abandon(attempt: str) -> None:
    """Refuse this attempt's tasks from now on, and return when none is running."""
    _State.abandoned.add(attempt)
    await forget()


async def forget() -> None:
    """Let go of the slab. These two run on the worker's event loop, which must not be held up."""

    def when_idle() -> None:
        with _State.changed:
            _State.changed.wait_for(lambda: not _State.running)
            _State.replay = None

    await asyncio.to_thread(when_idle)
