"""The command's connection to a cluster."""

import logging
import pickle
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, Self

from hopmill.errors import HopmillError, InputError
from hopmill.progress import say
from pipeline.cluster import worker
from pipeline.engine.budget import Budget
from pipeline.jobs.job import Request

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
        for name in ("distributed", "distributed.client", "asyncio"):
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

    def running_workers(self) -> dict[str, dict[str, Any]]:
        with self.connected():
            workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return {address: each for address, each in workers.items() if each["status"] == "running"}

    def wait_for_workers(self) -> dict[str, dict[str, Any]]:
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
        limits = [worker.usable_bytes(each["memory_limit"]) for each in workers.values()]
        limits = list(filter(None, [*limits, request.memory_bytes]))
        if not limits:
            raise InputError("The workers have no memory limit. Give them one, or give --memory.")
        threads = max(each["nthreads"] for each in workers.values())
        threads = min(threads, request.workers or threads)
        return Budget(min(limits), threads, worker.BASELINE_BYTES, processes=len(workers))
