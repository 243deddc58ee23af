"""Runs a phase's work, on Dask's threads unless a cluster takes their place."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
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

    def run(self, phases: Iterable[Phase], build: WritableBuild, units_run: set[str]) -> None:
        """Run the work that lacks a receipt, and add its units to `units_run`."""
        for phase in phases:
            if phase.chains:
                self._run_chains(phase, build, units_run)
            elif (pending := self._pending(phase, build)).work:
                self._run_shared(pending, build, units_run)

    def _run_shared(self, phase: Phase, build: WritableBuild, units_run: set[str]) -> None:
        with progress(f"{build.name}, {phase.title}", len(phase.work), "pieces") as advance:

            def on_done(receipts: Sequence[Receipt]) -> None:
                note_run(receipts, build, units_run)
                advance(1)

            self.run_work(phase, build, on_done)

    def _run_chains(self, phase: Phase, build: WritableBuild, units_run: set[str]) -> None:
        for chain in phase.chains:
            self.run(chain(), build, units_run)

    def _pending(self, phase: Phase, build: WritableBuild) -> Phase:
        """With only the work that is left. Raises if that could not run."""
        pending = [work for work in phase.work if work.is_pending(build.receipts)]
        if pending:
            reads = (*phase.reads, *(array for work in pending for array in work.reads))
            distinct = {array.path: array for array in reads}.values()
            if absent := [chunk for array in distinct for chunk in array.absent_chunks()]:
                raise UnreadableChunksError(absent)
            self.budget.workers_for(phase.memory)  # Raises if not even one fits.
        return replace(phase, work=pending)

    @abstractmethod
    def run_work(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        """On return, all the receipts are on disk."""


def note_run(receipts: Sequence[Receipt], build: WritableBuild, units_run: set[str]) -> None:
    build.note(receipts)
    units_run.update(receipt.unit for receipt in receipts)


class Threads(Executor):
    def run_work(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        most_flushes = FLUSHES_PER_WORKER * self.budget.workers_for(phase.memory)
        keep_freed_memory(phase.keeps_freed_memory)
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
