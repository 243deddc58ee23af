"""The side of a cluster run that the command itself is."""

import logging
import queue
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

from hopmill.errors import HopmillError, InputError
from hopmill.progress import say
from pipeline.cluster import worker
from pipeline.cluster.orders import PhaseOrder, stamp_of
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.execute import Executor, Finished
from pipeline.engine.stage import Inputs, Phase, Task
from pipeline.job import Job, Request

CONNECT_TIMEOUT_S = 10
WORKERLESS_S = 600.0  # A batch system may take a while to start workers, or to replace them.
POLL_S = 1.0


class Cluster:
    def __init__(self, request: Request) -> None:
        if find_spec("distributed") is None:
            raise InputError("--scheduler needs the extra hopmill[cluster].")
        if request.scratch is not None:
            raise InputError("Workers must share their scratch, so --scheduler takes no --scratch.")
        self._request = request

    def __enter__(self) -> Self:
        from distributed import Client

        # Failures reach the user as our own messages.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        address = self._request.scheduler
        try:
            self.client: Any = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise HopmillError(f"No Dask scheduler answers at {address}: {error}") from error
        try:
            self.budget = self._budget()
        except BaseException:
            self.client.close()
            raise
        return self

    def __exit__(self, *_exception: object) -> None:
        with suppress(Exception):  # The cluster may be what has failed.
            self.client.run(worker.forget, on_error="ignore", callback_timeout=POLL_S)
        with suppress(Exception):
            self.client.close(timeout=POLL_S)

    def executor(self, job: Job) -> Executor:
        return _ClusterExecutor(self, job, self._request)

    def running_workers(self) -> list[dict[str, Any]]:
        try:
            workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        except Exception as error:  # A lost connection shows in many forms.
            raise self.lost() from error
        return [each for each in workers.values() if each["status"] == "running"]

    def wait_for_workers(self) -> list[dict[str, Any]]:
        started, is_said = time.monotonic(), False
        while not (workers := self.running_workers()):
            if time.monotonic() - started > WORKERLESS_S:
                raise HopmillError(
                    f"The cluster has had no running worker for {WORKERLESS_S:.0f} s. Finished "
                    "work is kept. Start workers, and repeat the command."
                )
            if not is_said:
                is_said = True
                say("Waiting for a worker to join the cluster.")
            time.sleep(POLL_S)
        return workers

    def lost(self) -> HopmillError:
        return HopmillError(
            f"The scheduler at {self._request.scheduler} has gone. Finished work is kept: start "
            "it again, and repeat the command."
        )

    def _budget(self) -> Budget:
        """Each worker's: that of the smallest, as all must plan the same slabs."""
        request, workers = self._request, self.wait_for_workers()
        limits = [worker.usable_bytes(each["memory_limit"]) for each in workers]
        limits = list(filter(None, [*limits, request.memory_bytes]))
        if not limits:
            raise InputError("The workers have no memory limit. Give them one, or give --memory.")
        threads = max(each["nthreads"] for each in workers)
        return Budget(min(limits), min(threads, request.workers or threads), worker.BASELINE_BYTES)


class _ClusterExecutor(Executor):
    def __init__(self, cluster: Cluster, job: Job, request: Request) -> None:
        self._cluster, self._stamp = cluster, stamp_of(job.dataset)
        self._budget = job.budget
        self._request = replace(
            request,
            dataset=job.dataset.origin,
            root=request.root.absolute(),
            name=job.dataset.folder.name,
            config=None,
            assignments=[f"{key}={value}" for key, value in job.context.config.values.items()],
        )

    def restart(self) -> None:
        self._attempt = uuid.uuid4().hex

    def _run(
        self, phase: Phase, tasks: Sequence[Task], build: Build, inputs: Inputs, finished: Finished
    ) -> None:
        self._budget.workers_for(phase.memory)  # Raises if it cannot fit.
        stage = build.record.identity.stage
        order = PhaseOrder(
            self._attempt,
            self._request,
            self._cluster.budget,
            self._stamp,
            stage,
            {name: each.path.absolute() for name, each in {**inputs, stage: build}.items()},
            [unit for task in tasks for unit in task.units if unit not in build.receipts],
        )
        streams: dict[object, deque[Task]] = {}
        for task in tasks:
            streams.setdefault(task.stream or object(), deque()).append(task)
        submissions = _Submissions(self._cluster, order)
        try:
            for stream in streams.values():
                submissions.submit(stream, None)
            while submissions.running:
                stream, result = submissions.next_result()
                if isinstance(result, Exception):
                    raise result
                address, receipts = result
                finished(receipts)
                if stream:  # That worker has its place in the stream.
                    submissions.submit(stream, address)
        finally:
            submissions.cancel()


class _Submissions:
    def __init__(self, cluster: Cluster, order: PhaseOrder) -> None:
        self._cluster, self._order = cluster, order
        self.running: dict[Any, deque[Task]] = {}
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, stream: deque[Task], address: str | None) -> None:
        unit, client = stream.popleft().units[0], self._cluster.client
        near = {"workers": [address], "allow_other_workers": True} if address else {}
        key = f"{self._order.stage}-{uuid.uuid4().hex}"
        try:
            future = client.submit(worker.run_unit, self._order, unit, key=key, **near)
        except Exception as error:
            raise self._cluster.lost() from error
        self.running[future] = stream
        future.add_done_callback(self._ended.put)

    def next_result(self) -> tuple[deque[Task], Any]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        while True:
            try:
                future = self._ended.get(timeout=POLL_S)
                # The worker that holds a result may die before it is fetched. Dask then runs
                # the task again, which may have to wait for a worker.
                result = future.result(timeout=5 * POLL_S)
                return self.running.pop(future), result
            except queue.Empty:
                self._cluster.wait_for_workers()
            except TimeoutError:
                self._cluster.wait_for_workers()
                self._ended.put(future)
            except (CancelledError, OSError) as error:
                raise self._cluster.lost() from error
            except KilledWorker as error:
                raise HopmillError(
                    f"Several workers have died in {self._order.stage}, perhaps for want of "
                    "memory. Finished work is kept. Give a lower --memory, and repeat the command."
                ) from error

    def cancel(self) -> None:
        """Drop the tasks that wait, and let those that are running end."""
        if self.running:
            with suppress(Exception):
                self._cluster.client.cancel(list(self.running))
                self._cluster.client.run(worker.abandon, self._order.attempt, on_error="ignore")
