"""Every stage on a synthetic graph with the counts of ogbn-papers100M, under --memory 16GB.

python -m benchmarks.papers100m [hops] [subgraphs] [--kill-at SHARE] [--root DIR]

The hops have all 128 columns, which are generated as they are read. With --kill-at, neighbor2seq is
killed after that share of its units, and resumed. With --root the files are kept.
"""

import argparse
import os
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.harness import Command, conclude, scratch, watching_disk
from hopmill.files import allocated_bytes

GRAPHS = {"hops": "synthetic:papers100M", "subgraphs": "synthetic:papers100M,features=16"}
BUDGET_BYTES = 16 * 10**9
MOST_SECONDS, MOST_DISK_BYTES, MOST_FILES = 6 * 60, 35 * 10**9, 20_000
ENDED = os.WEXITED | os.WNOHANG | os.WNOWAIT


class Job:
    def __init__(self, root: Path, graph: str, kill_at_share: float | None) -> None:
        self.root, self.folder, self.kill_at_share = root, root / "graph", kill_at_share
        self.options = ["--dataset", graph, "--name", "graph", "--root", root]
        self.options += ["--memory", BUDGET_BYTES]

    def plan(self, stage: str) -> dict:
        return Command("pipeline", "plan", *self.options, "--stage", stage).finish().report

    def run(self, stage: str, kill_at_share: float | None = None) -> tuple[float, int, int]:
        """Seconds, peak memory and peak disk, over both processes if the first is killed."""
        planned, runs = self.plan(stage), []
        free_bytes = shutil.disk_usage(self.root).free + allocated_bytes(self.root)
        with watching_disk(self.root, free_bytes) as used:
            if kill_at_share:
                command = Command("pipeline", "run", *self.options, "--stage", stage)
                units = kill_at_share * planned["stages"][stage]["units_total"]
                while len(list(self.folder.glob(f"store/{stage}/receipts/[!.]*"))) < units:
                    assert os.waitid(os.P_PID, command.process.pid, ENDED) is None
                    time.sleep(0.5)
                os.kill(command.process.pid, signal.SIGKILL)
                runs.append(command.finish())
            runs.append(Command("pipeline", "run", *self.options, "--stage", stage).finish())
        seconds, peak_bytes = sum(run.seconds for run in runs), max(run.peak_bytes for run in runs)
        kept = runs[-1].report["stages"][stage]["units_reused"]
        print(
            f"{stage:<13}{seconds:6.0f} s (plan {planned['seconds']:.0f}), "
            f"memory {peak_bytes / 1e9:.2f} GB (plan {planned['peak_memory_bytes'] / 1e9:.2f}), "
            f"disk {max(used) / 1e9:.1f} GB, {kept} units kept, {self.files():,} files",
            flush=True,
        )
        return seconds, peak_bytes, max(used)

    def files(self) -> int:
        return sum(len(names) for _, _, names in os.walk(self.folder / "store"))

    def verify(self) -> dict[str, bool]:
        done = Command("pipeline", "verify", *self.options).finish()
        print(
            f"verify       {done.seconds:6.0f} s, memory {done.peak_bytes / 1e9:.2f} GB", flush=True
        )
        rows = done.report["rows_recomputed"]
        return {
            f"verify recomputes {rows} rows and finds nothing": rows and not done.report["problems"]
        }


def hops(job: Job) -> dict[str, bool]:
    planned = job.plan("neighbor2seq")
    stages = job.run("ingest"), job.run("csr"), job.run("neighbor2seq", job.kill_at_share)
    times, memories, disks = zip(*stages, strict=True)
    memory_ratio = planned["peak_memory_bytes"] / max(memories)
    disk_ratio = planned["peak_disk_bytes"] / max(disks)
    idle = Command("pipeline", "run", *job.options, "--stage", "neighbor2seq").finish()
    helped = Command("pipeline", "--help", as_json=False).finish()
    return {
        f"under 6 minutes: {sum(times) / 60:.1f}": sum(times) < MOST_SECONDS,
        f"under 35 GB of disk: {max(disks) / 1e9:.1f}": max(disks) < MOST_DISK_BYTES,
        "inside the budget": max(memories) <= BUDGET_BYTES,
        f"planned memory 1 to 1.5 times the peak: {memory_ratio:.2f}": 1 <= memory_ratio <= 1.5,
        f"planned disk within 20%: {disk_ratio:.2f}": abs(disk_ratio - 1) <= 0.2,
        f"a run with nothing to do under 2 s: {idle.seconds:.2f}": idle.seconds < 2,
        f"--help under 0.5 s: {helped.seconds:.2f}": helped.seconds < 0.5,
    } | job.verify()


def subgraphs(job: Job) -> dict[str, bool]:
    job.run("csr")
    memories = [job.run(stage)[1] for stage in ("partition", "coarsen", "ppr")]
    return {
        "partition and coarsen inside the budget": max(memories[:2]) <= BUDGET_BYTES,
        f"under 20,000 files: {job.files():,}": job.files() < MOST_FILES,
    }


def main() -> None:
    parts = {"hops": hops, "subgraphs": subgraphs}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--kill-at", type=float)
    parser.add_argument("--root", type=Path)
    arguments, targets = parser.parse_args(), {}
    with nullcontext(arguments.root) if arguments.root else scratch(needed_gb=50) as root:
        root.mkdir(exist_ok=True)
        for name in arguments.parts:
            targets |= parts[name](Job(root, GRAPHS[name], arguments.kill_at))
    conclude(targets)


if __name__ == "__main__":
    main()
