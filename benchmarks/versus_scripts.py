"""From OGB's binary files to three hops on disk, as whole processes, beside in-memory scripts.

python -m benchmarks.versus_scripts [--main-only]
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import Command, Finished, conclude, scratch

GRAPH = "synthetic:products,features=128,targets=245000"
ROUNDS = 3
# A virtual machine hands freed memory back to its host, and pays to get it again. With a pause, no
# process inherits memory that the one before it has paid for.
PAUSE_S = 4
SAME_HOPS = """
import sys, numpy as np
ours, theirs = (np.load(f"{folder}/hop_3.npy", mmap_mode="r")[::7] for folder in sys.argv[1:])
assert (np.abs(ours - theirs).max(axis=1) <= 1e-3 * np.abs(theirs).max(axis=1)).all()
"""


def generate(graph: str, folder: Path, *options: str) -> Path:
    command = ["pipeline", "generate", graph, folder, "--layout", "ogb-binary", *options]
    subprocess.run([sys.executable, "-m", *command], check=True)
    return folder


def pipeline(raw: Path, *options: object) -> Finished:
    shutil.rmtree(root := raw.with_name("root"), ignore_errors=True)
    time.sleep(PAUSE_S)
    job = ["--dataset", raw, "--root", root, "--name", "graph", "--stage", "neighbor2seq"]
    return Command("pipeline", "run", *job, *options).finish()


def script(raw: Path, product: str, rows: str = "split") -> Finished:
    shutil.rmtree(out := raw.with_name("script"), ignore_errors=True)
    time.sleep(PAUSE_S)
    done = Command("benchmarks.in_memory_script", raw, out, product, rows, as_json=False).finish()
    bundle = raw.with_name("root") / "graph" / "bundles" / "hops"
    subprocess.run([sys.executable, "-c", SAME_HOPS, bundle, out], check=True)
    return done


def show(name: str, runs: list[Finished]) -> float:
    times = [run.seconds for run in runs]
    spread = f" ({min(times):.1f} to {max(times):.1f})" if runs[1:] else ""
    peak = max(run.peak_bytes for run in runs) / 1e9
    print(f"{name:<46}{median(times):6.1f} s{spread}, {peak:.2f} GB", flush=True)
    return median(times)


def main() -> None:
    with scratch(needed_gb=25) as folder:
        pipeline(generate("synthetic:demo,targets=100", folder / "small"))  # Compiles.
        raw = generate(GRAPH, folder / "raw")
        cases = {
            "pipeline": lambda: pipeline(raw),
            "script, embedding_bag": lambda: script(raw, "embedding_bag"),
            "pipeline, --memory 1GB": lambda: pipeline(raw, "--memory", "1GB"),
            "script, SciPy": lambda: script(raw, "scipy"),
        }
        # In turns, so that a slow spell falls on all alike.
        rounds = [{name: run() for name, run in cases.items()} for _ in range(ROUNDS)]
        ours, bag, small, scipy = (show(name, [each[name] for each in rounds]) for name in cases)

        if "--main-only" not in sys.argv:
            show("pipeline, one worker", [pipeline(raw, "--workers", 1)])
            show("pipeline, rows=all", [pipeline(raw, "--set", "neighbor2seq.rows=all")])
            show("script, embedding_bag, all rows", [script(raw, "embedding_bag", "all")])
            packed = generate(GRAPH, folder / "packed", "--compress")
            show("pipeline, compressed input", [pipeline(packed)])
            show("script, embedding_bag, compressed input", [script(packed, "embedding_bag")])
    conclude(
        {
            f"at least 4 times as fast as SciPy's: {scipy / ours:.2f}": scipy >= 4 * ours,
            f"no slower than embedding_bag's: {bag / ours:.2f} times as fast": bag >= ours,
            f"under 1GB, at most 2.5 times as long: {small / ours:.2f}": small <= 2.5 * ours,
        }
    )


if __name__ == "__main__":
    main()
