"""The command's side of a cluster run: it hands out the work, and gathers the receipts."""

import queue
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
from distributed import KilledWorker

from hopmill.errors import HopmillError
from hopmill.progress import progress, say
from pipeline.cluster import worker
from pipeline.cluster.driver import POLL_S, Cluster
from pipeline.engine.builds import WritableBuild
from pipeline.engine.execute import Executor, OnDone, note_run
from pipeline.engine.phases import Chain, Phase
from pipeline.jobs.job import Job

MOST_DEATHS = 3  # In one chain, with no finished unit between them.


@dataclass
class _Running:
    """A chain on its worker."""

    chain: Chain
    phases: Iterator[Phase]
    future: Any = None  # Of the phase that is running, whose units are these.
    units: Sequence[str] = ()
    has_gained: bool = False  # It has finished a unit.


class ClusterExecutor(Executor):
    def __init__(self, cluster: Cluster, job: Job) -> None:
        super().__init__(job.budget)
        self._cluster = cluster
        self._raw_files = [file.absolute() for file in job.dataset.raw_files]
        self._stamp = worker.stamp_of(self._raw_files)

    def run_work(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        """Any worker may take any piece."""
        self._cluster.post(order := self._order(phase, build))
        streams: dict[object, deque[int]] = {}
        for index, work in enumerate(phase.work):
            streams.setdefault(work.stream or index, deque()).append(index)
        tasks, run_key = _Tasks(self._cluster), self._cluster.run_key

        def submit(stream: deque[int], address: str | None) -> None:
            near = {"workers": [address], "allow_other_workers": True} if address else {}
            arguments = run_key, order.key, stream.popleft()
            tasks.submit(stream, worker.run_work, arguments, f"{order.key}-{arguments[-1]}", near)

        with closing(tasks):
            for stream in streams.values():
                submit(stream, None)
            while tasks.running:
                if (ended := tasks.next_result()) is None:
                    self._cluster.wait_for_workers()
                    continue
                stream, result = ended
                if isinstance(result, Exception):
                    raise _deaths(build) if isinstance(result, KilledWorker) else result
                address, receipts = result
                on_done(receipts)
                if stream:  # That worker has its place in the stream.
                    submit(stream, address)

    def _run_chains(self, phase: Phase, build: WritableBuild, units_run: set[str]) -> None:
        """Each worker takes a chain to its end, and then the next that is waiting."""
        waiting, running = deque(phase.chains), dict[str, _Running]()
        tasks, deaths = _Tasks(self._cluster), Counter[Chain]()

        def go_on(address: str) -> None:
            each = running[address]
            pending = (self._pending(step, build) for step in each.phases)
            if (step := next((step for step in pending if step.work), None)) is None:
                del running[address]
                advance(1)
                return
            order, after = self._order(step, build), each.future and each.future.key
            there = {"workers": [address]}
            each.future = tasks.submit(address, worker.run_link, (order, after), order.key, there)
            each.units = [unit for work in step.work for unit in work.units]

        def start_again(address: str) -> None:
            each = running.pop(address)
            tasks.drop(each.future)
            note_run(build.saved_receipts(each.units), build, units_run)
            has_gained = each.has_gained or any(unit in build.receipts for unit in each.units)
            deaths[each.chain] = 1 if has_gained else deaths[each.chain] + 1
            if deaths[each.chain] == MOST_DEATHS:
                raise _deaths(build)
            say(f"{build.name}: the worker at {address} has gone, and another takes its work.")
            waiting.appendleft(each.chain)

        title = f"{build.name}, {phase.title}"
        with closing(tasks), progress(title, len(waiting), "parts") as advance:
            while waiting or running:
                alive = self._cluster.wait_for_workers()
                for address in running.keys() - alive:
                    start_again(address)
                for address in alive:
                    while waiting and address not in running:
                        running[address] = _Running(chain := waiting.popleft(), chain())
                        go_on(address)
                if running and (ended := tasks.next_result()):
                    address, result = ended
                    if isinstance(result, KilledWorker | worker.ChainLostError):
                        start_again(address)
                    elif isinstance(result, Exception):
                        raise result
                    else:
                        note_run(result, build, units_run)
                        running[address].has_gained |= bool(result)
                        go_on(address)

    def _order(self, phase: Phase, build: WritableBuild) -> worker.Order:
        key, pickled = (
            f"{build.name}-{uuid.uuid4().hex}",
            cloudpickle.dumps((phase, build, self.budget)),
        )
        return worker.Order(key, self._raw_files, self._stamp, pickled)


def _deaths(build: WritableBuild) -> HopmillError:
    return HopmillError(
        f"Several workers have died in {build.name}, perhaps for want of memory. Finished work is "
        "kept. Give a lower --memory, and repeat the command."
    )


class _Tasks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.running: dict[Any, Any] = {}  # Each future's tag.
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(
        self, tag: Any, task: Callable[..., Any], arguments: Any, key: str, where: Mapping[str, Any]
    ) -> Any:
        with self._cluster.connected():
            future = self._cluster.client.submit(partial(task, *arguments), key=key, **where)
        self.running[future] = tag
        future.add_done_callback(self._ended.put)
        return future

    def next_result(self) -> tuple[Any, Any] | None:
        """A task's tag, and what it returned. None if none has ended for a moment."""
        try:
            if (future := self._ended.get(timeout=POLL_S)) not in self.running:
                return None
            # The worker that holds a result may die before it is fetched. Dask then runs the task
            # again, which may have to wait for a worker.
            result = future.result(timeout=5 * POLL_S)
        except queue.Empty:
            return None
        except TimeoutError:
            self._ended.put(future)
            return None
        except (CancelledError, OSError) as error:
            raise self._cluster.lost() from error
        except KilledWorker as error:
            result = error
        return self.running.pop(future), result

    def drop(self, future: Any) -> None:
        self.running.pop(future, None)
        with self._cluster.connected():
            self._cluster.client.cancel([future])

    def close(self) -> None:
        """Drop the tasks that wait, and let those that are running end."""
        if self.running:
            with suppress(Exception):
                self._cluster.client.cancel(list(self.running))
                self._cluster.post(None)
                self._cluster.client.run(worker.unload, on_error="ignore")
