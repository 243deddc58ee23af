"""Runs a phase's tasks, on Dask's threads unless a cluster takes their place."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from hopmill.progress import progress
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.cores import computing
from pipeline.engine.stage import Inputs, Phase, Task

Graph = dict[tuple[str, int], tuple[Any, ...]]
Finished = Callable[[Sequence[Receipt]], None]

# Flushing only waits for the disk. It is not left to fall far behind, as a kill would lose it.
FLUSHES_PER_WORKER = 2


class Executor(ABC):
    def run_phase(self, phase: Phase, build: Build, inputs: Inputs) -> None:
        build.planned_units += sum(len(task.units) for task in phase.tasks)
        tasks = [task for task in phase.tasks if any(u not in build.receipts for u in task.units)]
        if not tasks:
            return
        if absent := [chunk for array in phase.reads for chunk in array.absent_chunks()]:
            raise UnreadableChunksError(absent)
        title = f"{build.record.identity.stage}, {phase.title}"
        with progress(title, sum(len(task.units) for task in tasks), "units") as advance:

            def finished(receipts: Sequence[Receipt]) -> None:
                for receipt in receipts:
                    build.note(receipt)
                advance(len(receipts))

            self._run(phase, tasks, build, inputs, finished)

    def restart(self) -> None:  # noqa: B027
        """The stages are about to be planned again from the top."""

    @abstractmethod
    def _run(
        self, phase: Phase, tasks: Sequence[Task], build: Build, inputs: Inputs, finished: Finished
    ) -> None:
        """On return, every task's receipts are on disk."""


class Threads(Executor):
    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def _run(
        self, phase: Phase, tasks: Sequence[Task], build: Build, inputs: Inputs, finished: Finished
    ) -> None:
        workers = self._budget.workers_for(phase.memory)
        prepare(phase, self._budget)
        flushes: deque[Future[None]] = deque()

        def run(task: Task, *_predecessor: object) -> Sequence[Receipt]:
            receipts = run_task(task)
            flushes.append(flushing.submit(build.save_receipts, receipts))
            return receipts

        def after_task(receipts: Sequence[Receipt]) -> None:
            finished(receipts)
            while flushes and (flushes[0].done() or len(flushes) > FLUSHES_PER_WORKER * workers):
                flushes.popleft().result()

        graph: Graph = {}
        last_of_stream: dict[str | None, list[tuple[str, int]]] = {}
        for index, task in enumerate(tasks):
            graph["task", index] = (partial(run, task), *last_of_stream.get(task.stream, []))
            if task.stream is not None:
                last_of_stream[task.stream] = [("task", index)]
        with ThreadPoolExecutor(FLUSHES_PER_WORKER * workers) as flushing:
            _compute(graph, phase, self._budget, after_task)
        for flush in flushes:
            flush.result()


def prepare(phase: Phase, budget: Budget) -> None:
    """Fill the memory that the phase's tasks share."""
    if phase.prepare:
        loads: Graph = {("load", index): (job,) for index, job in enumerate(phase.prepare)}
        with progress(f"loading for {phase.title}", len(loads), "blocks") as advance:
            _compute(loads, phase, budget, lambda _: advance(1))


def run_task(task: Task) -> Sequence[Receipt]:
    receipts = task.run()
    assert [receipt.unit for receipt in receipts] == list(task.units)
    return receipts


def _compute(graph: Graph, phase: Phase, budget: Budget, on_result: Callable[[Any], None]) -> None:
    import dask.threaded  # A run with nothing to do never gets here, and should not pay for it.

    def after_task(_key: object, result: Any, *_state: object) -> None:
        on_result(result)

    def on_a_core(job: Callable[..., Any], *arguments: Any) -> Any:
        with computing(cores):
            return job(*arguments)

    cores = threading.Semaphore(budget.workers)
    graph = {key: (partial(on_a_core, job), *rest) for key, (job, *rest) in graph.items()}
    # Leaving the pool waits for running tasks, so that none writes after a failure or Ctrl-C.
    with ThreadPoolExecutor(budget.threads_for(phase.memory)) as pool:
        callbacks = [(None, None, None, after_task, None)]
        dask.threaded.get(graph, list(graph), pool=pool, callbacks=callbacks)
