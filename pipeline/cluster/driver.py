"""The command's side of a cluster run: it hands out the work, and gathers the receipts."""

import logging
import pickle
import queue
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import cloudpickle

from hopmill.errors import HopmillError, InputError
from hopmill.progress import say
from pipeline.cluster import worker
from pipeline.engine.budget import Budget
from pipeline.engine.builds import WritableBuild
from pipeline.engine.execute import Executor, OnDone
from pipeline.engine.phases import Phase
from pipeline.jobs.job import Job, Request

CONNECT_TIMEOUT_S = 10
WORKERLESS_S = 600.0  # A batch system may take a while to start workers, or to replace them.
POLL_S = 1.0


class Cluster:
    def __init__(self, request: Request) -> None:
        if find_spec("distributed") is None:
            raise InputError("--scheduler needs the extra hopmill[cluster].")
        if request.scratch is not None:
            raise InputError("Workers must share their scratch, so --scheduler takes no --scratch.")
        self._request, self.run_key = request, f"hopmill-{uuid.uuid4().hex}"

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
            self.post(None)
            self.client.run(worker.unload, on_error="ignore", callback_timeout=POLL_S)
        with suppress(Exception):
            self.client.close(timeout=POLL_S)

    def executor(self, job: Job) -> Executor:
        raw_files = [file.absolute() for file in job.dataset.raw_files]
        return _ClusterExecutor(job.budget, self, raw_files, worker.stamp_of(raw_files))

    def post(self, order: worker.Order | None) -> None:
        """Put it in the place of the last. No worker starts on an order that is no longer there."""
        with self.connected():
            self.client.set_metadata(self.run_key, order and pickle.dumps(order))

    @contextmanager
    def connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A lost connection shows in many forms.
            raise self.lost() from error

    def running_workers(self) -> list[dict[str, Any]]:
        with self.connected():
            workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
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


@dataclass
class _ClusterExecutor(Executor):
    cluster: Cluster
    raw_files: Sequence[Path]
    stamp: str

    def _run(self, phase: Phase, build: WritableBuild, on_done: OnDone) -> None:
        pickled = cloudpickle.dumps((phase, build, self.budget))
        order = worker.Order(
            f"{build.name}-{uuid.uuid4().hex}", self.raw_files, self.stamp, pickled
        )
        self.cluster.post(order)
        streams: dict[object, deque[int]] = {}
        for index, work in enumerate(phase.work):
            streams.setdefault(work.stream or index, deque()).append(index)
        submissions = _Submissions(self.cluster, order.key, build.name)
        try:
            for stream in streams.values():
                submissions.submit(stream, None)
            while submissions.running:
                stream, result = submissions.next_result()
                if isinstance(result, Exception):
                    raise result
                address, receipts = result
                on_done(receipts)
                if stream:  # That worker has its place in the stream.
                    submissions.submit(stream, address)
        finally:
            submissions.cancel()


class _Submissions:
    def __init__(self, cluster: Cluster, order_key: str, stage: str) -> None:
        self._cluster, self._order_key, self._stage = cluster, order_key, stage
        self.running: dict[Any, deque[int]] = {}
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, stream: deque[int], address: str | None) -> None:
        arguments = self._cluster.run_key, self._order_key, stream.popleft()
        near = {"workers": [address], "allow_other_workers": True} if address else {}
        key = f"{self._order_key}-{arguments[-1]}"
        with self._cluster.connected():
            future = self._cluster.client.submit(worker.run_work, *arguments, key=key, **near)
        self.running[future] = stream
        future.add_done_callback(self._ended.put)

    def next_result(self) -> tuple[deque[int], Any]:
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
                    f"Several workers have died in {self._stage}, perhaps for want of "
                    "memory. Finished work is kept. Give a lower --memory, and repeat the command."
                ) from error

    def cancel(self) -> None:
        """Drop the tasks that wait, and let those that are running end."""
        if self.running:
            with suppress(Exception):
                self._cluster.client.cancel(list(self.running))
                self._cluster.post(None)
                self._cluster.client.run(worker.unload, on_error="ignore")
