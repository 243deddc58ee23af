"""The real `dask scheduler` and `dask worker` processes, on loopback.

`through` is a command that starts one elsewhere: in a network namespace, where it has that `host`.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

LOOPBACK = "127.0.0.1"
NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]


class Cluster:
    def __init__(self, folder, stack, through, host):
        self._folder, self._stack, self.workers = folder, stack, []
        self.scheduler = self._start(
            through, host, "scheduler", "--port", 0, "--scheduler-file", folder / "address"
        )
        self.address = None
        while self.address is None:
            assert self.scheduler.poll() is None
            time.sleep(0.05)
            with suppress(FileNotFoundError, ValueError):
                self.address = json.loads((folder / "address").read_text())["address"]

    def add_worker(self, *options, threads=2, memory="2GB", through=(), host=LOOPBACK):
        limits = ["--no-nanny", "--nthreads", threads, "--memory-limit", memory]
        self.workers.append(self._start(through, host, "worker", self.address, *limits, *options))
        return self.workers[-1]

    def wait_for(self, count):
        from distributed import Client

        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)

    def _start(self, through, host, *arguments):
        command = [
            sys.executable,
            "-m",
            "dask",
            *map(str, arguments),
            "--host",
            host,
            *NO_DASHBOARD,
        ]
        log = self._stack.enter_context((self._folder / "dask.log").open("a"))
        # From another folder than the command's, as a batch system would start it.
        process = subprocess.Popen([*through, *command], stdout=log, stderr=log, cwd=self._folder)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextmanager
def running_cluster(folder, through=(), host=LOOPBACK):
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        yield Cluster(folder, stack, through, host)
