"""What the benchmarks share: scratch space, whole processes, and targets."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hopmill.limits import core_limit
from hopmill.repeating import repeating

PRODUCTS = "synthetic:products,features=128"
# As many rows as ogbn-papers100M has targets. The rest of that graph leaves no trace in a bundle.
PAPERS_ROWS = 1_546_782
PAPERS100M_RECIPE = "neighbor2seq-papers100M"
# A user's own tables would get more by default than the peers compute.
AS_THE_PEERS = [
    f"--set={setting}"
    for setting in (
        "neighbor2seq.operator=walk",
        "neighbor2seq.label_hops=0",
        "ingest.edge_counts=false",
    )
]


@contextmanager
def scratch(needed_gb: int) -> Iterator[Path]:
    """A folder under $TMPDIR that is deleted afterwards."""
    memory_gib = psutil.virtual_memory().total / 2**30
    print(f"{platform.machine()}, {core_limit()} cores, {memory_gib:.0f} GiB", flush=True)
    with tempfile.TemporaryDirectory(prefix="hopmill-") as folder:
        if shutil.disk_usage(folder).free < needed_gb * 10**9:
            sys.exit(f"This needs {needed_gb} GB free in {folder}. Point TMPDIR elsewhere.")
        yield Path(folder)


@dataclass(frozen=True)
class Finished:
    report: Any  # None if it was killed.
    seconds: float
    peak_bytes: int


class Command:
    """`pipeline` or `trainer` as a process. Its peak counts this one's, which must stay small."""

    def __init__(
        self, program: str, *arguments: object, as_json: bool = True, through: Sequence[str] = ()
    ) -> None:
        self._started = time.monotonic()
        command = [sys.executable, "-m", program, *map(str, arguments), *["--json"] * as_json]
        self.process = subprocess.Popen([*through, *command], stdout=subprocess.PIPE)

    def finish(self) -> Finished:
        output = self.process.stdout.read()
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        if self.process.returncode > 0:
            sys.exit(f"{self.process.args} failed.")
        report = json.loads(output) if output.startswith(b"{") else None
        return Finished(report, time.monotonic() - self._started, usage.ru_maxrss * 1024)


@contextmanager
def watching_disk(folder: Path, free_before: int) -> Iterator[list[int]]:
    """Yields a list whose largest value is the most that the disk has gained. Keep it idle."""
    used = [0]
    with repeating(0.05, lambda: used.append(free_before - shutil.disk_usage(folder).free)):
        yield used


def papers_bundle(root: Path, rows: int = PAPERS_ROWS, hops: int = 3) -> Path:
    """Synthetic, with that dataset's columns and classes."""
    job = ["--dataset", f"synthetic:papers100M,nodes={rows},targets={rows}", "--root", root]
    options = ["--stage", "neighbor2seq", "--set", f"neighbor2seq.hops={hops}"]
    return Path(Command("pipeline", "run", *job, *options).finish().report["bundles"]["hops"])


def one_thread_each() -> ThreadPoolExecutor:
    """For trainings: small models get more done side by side than on all the cores in turn."""
    os.environ["OMP_NUM_THREADS"] = "1"
    return ThreadPoolExecutor(core_limit())


def conclude(targets: dict[str, bool]) -> None:
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    sys.exit(0 if all(targets.values()) else 1)
