"""Runs one phase on Dask's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hopmill.progress import progress
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build, Receipt, write_receipt
from pipeline.engine.stage import Phase, Task

Graph = dict[tuple[str, int], tuple[Any, ...]]


def run_phase(phase: Phase, build: Build, budget: Budget) -> None:
    build.planned_units += sum(len(task.units) for task in phase.tasks)
    tasks = [task for task in phase.tasks if any(unit not in build.receipts for unit in task.units)]
    if not tasks:
        return
    if absent := [chunk for array in phase.reads for chunk in array.absent_chunks()]:
        raise UnreadableChunksError(absent)
    workers = budget.workers_for(phase.memory)
    title = f"{build.record.identity.stage}, {phase.title}"

    if phase.prepare:
        with progress(f"{title}, loading", len(phase.prepare), "blocks") as advance:
            loads: Graph = {("load", index): (job,) for index, job in enumerate(phase.prepare)}
            _compute(loads, workers, lambda _: advance(1))

    with progress(title, sum(len(task.units) for task in tasks), "units") as advance:

        def finished(receipts: Sequence[Receipt]) -> None:
            for receipt in receipts:
                build.note(receipt)
            advance(len(receipts))

        _compute(_task_graph(tasks, build.receipts_path), workers, finished)


def _task_graph(tasks: Sequence[Task], receipts_path: Path) -> Graph:
    graph: Graph = {}
    last_of_stream: dict[str | None, list[tuple[str, int]]] = {}
    for index, task in enumerate(tasks):
        key = ("task", index)
        graph[key] = (partial(_run_task, task, receipts_path), *last_of_stream.get(task.stream, []))
        if task.stream is not None:
            last_of_stream[task.stream] = [key]
    return graph


def _run_task(task: Task, receipts_path: Path, *_predecessor: object) -> Sequence[Receipt]:
    receipts = task.run()
    assert [receipt.unit for receipt in receipts] == list(task.units)
    for receipt in receipts:
        write_receipt(receipts_path, receipt)
    return receipts


def _compute(graph: Graph, workers: int, on_result: Callable[[Any], None]) -> None:
    import dask.threaded  # A run with nothing to do never gets here, and should not pay for it.

    def after_task(_key: object, result: Any, *_state: object) -> None:
        on_result(result)

    # Leaving the pool waits for running tasks, so that none writes after a failure or Ctrl-C.
    with ThreadPoolExecutor(workers) as pool:
        callbacks = [(None, None, None, after_task, None)]
        dask.threaded.get(graph, list(graph), pool=pool, callbacks=callbacks)
