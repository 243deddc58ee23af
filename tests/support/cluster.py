"""The real `dask scheduler` and `dask worker` processes, on loopback."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack, self.workers = folder, stack, []
        self.scheduler = self._start(
            "scheduler", "--port", 0, "--scheduler-file", folder / "address"
        )
        self.address = None
        while self.address is None:
            assert self.scheduler.poll() is None
            time.sleep(0.05)
            with suppress(FileNotFoundError, ValueError):
                self.address = json.loads((folder / "address").read_text())["address"]

    def add_worker(self, *options, threads=2, memory="2GB"):
        limits = ["--no-nanny", "--nthreads", threads, "--memory-limit", memory]
        self.workers.append(self._start("worker", self.address, *limits, *options))
        return self.workers[-1]

    def wait_for(self, count):
        from distributed import Client

        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        log = self._stack.enter_context((self._folder / "dask.log").open("a"))
        # From another folder than the command's, as a batch system would start it.
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextmanager
def running_cluster(folder):
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        yield Cluster(folder, stack)
