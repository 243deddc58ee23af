"""Runs a phase's work, on Dask's threads unless a cluster takes their place."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hopmill.progress import progress
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Budget, keep_freed_memory
from pipeline.engine.builds import Receipt, WritableBuild
from pipeline.engine.cores import computing
from pipeline.engine.phases import Phase, Work

DaskGraph = dict[tuple[str, int], tuple[Any, ...]]
OnDone = Callable[[Sequence[Receipt]], None]

# Flushing only waits for the disk. It is not left to fall far behind, as a kill would lose it.
FLUSHES_PER_WORKER = 2


@dataclass
class Executor(ABC):
    budget: Budget

    def run_phase(self, phase: Phase, build: WritableBuild, units_run: set[str]) -> None:
        """Run the work that lacks a receipt, and add its units to `units_run`."""
        pending = [work for work in phase.work if not build.receipts.keys() >= set(work.units)]
        if not pending:
            return
        reads = (*phase.reads, *(array for work in pending for array in work.reads))
        distinct = {array.path: array for array in reads}.values()
        if absent := [chunk for array in distinct for chunk in array.absent_chunks()]:
            raise UnreadableChunksError(absent)
        self.budget.workers_for(phase.memory)  # Raises if not even one fits.
        count = sum(len(work.units) for work in pending)
        with progress(f"{build.name}, {phase.title}", count, "units") as advance:

            def on_done(receipts: Sequence[Receipt]) -> None:
                build.note(receipts)
                units_run.update(receipt.unit for receipt in receipts)
                advance(len(receipts))

            self._run(replace(phase, work=pending), build, on_done)

    @abstractmethod
    def _run(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        """On return, all the receipts are on disk."""


class Threads(Executor):
    def _run(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        most_flushes = FLUSHES_PER_WORKER * self.budget.workers_for(phase.memory)
        prepare(phase, self.budget)
        flushes: deque[Future[None]] = deque()

        def run(work: Work, *_predecessor: object) -> Sequence[Receipt]:
            receipts = work.run()
            flushes.append(flushing.submit(build.save_receipts, receipts))
            return receipts

        def after_work(receipts: Sequence[Receipt]) -> None:
            on_done(receipts)
            while flushes and (flushes[0].done() or len(flushes) > most_flushes):
                flushes.popleft().result()

        graph: DaskGraph = {}
        last_of_stream: dict[str | None, list[tuple[str, int]]] = {}
        for index, work in enumerate(phase.work):
            graph["work", index] = (partial(run, work), *last_of_stream.get(work.stream, []))
            if work.stream is not None:
                last_of_stream[work.stream] = [("work", index)]
        with ThreadPoolExecutor(most_flushes) as flushing:
            _compute(graph, phase, self.budget, after_work)
        for flush in flushes:
            flush.result()


def prepare(phase: Phase, budget: Budget) -> None:
    """Make this process ready for the phase's work."""
    keep_freed_memory(phase.keeps_freed_memory)
    if phase.loads:
        graph: DaskGraph = {("load", index): (load,) for index, load in enumerate(phase.loads)}
        with progress(f"loading for {phase.title}", len(graph), "blocks") as advance:
            _compute(graph, phase, budget, lambda _: advance(1))


def _compute(
    graph: DaskGraph, phase: Phase, budget: Budget, on_each: Callable[[Any], None]
) -> None:
    import dask.threaded  # A run with nothing to do never gets here, and should not pay for it.

    def after_each(_key: object, returned: Any, *_state: object) -> None:
        on_each(returned)

    def on_a_core(function: Callable[..., Any], *arguments: Any) -> Any:
        with computing(cores):
            return function(*arguments)

    cores = threading.Semaphore(budget.workers)
    graph = {key: (partial(on_a_core, call), *rest) for key, (call, *rest) in graph.items()}
    # Leaving the pool waits for running work, so that none writes after a failure or Ctrl-C.
    with ThreadPoolExecutor(budget.threads_for(phase.memory)) as pool:
        callbacks = [(None, None, None, after_each, None)]
        dask.threaded.get(graph, list(graph), pool=pool, callbacks=callbacks)
