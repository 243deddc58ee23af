"""From OGB's binary files to three hops on disk, as whole processes, beside an in-memory script.

python -m benchmarks.versus_scripts [main] [others]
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


def script(raw: Path, *options: object) -> Finished:
    shutil.rmtree(out := raw.with_name("script"), ignore_errors=True)
    time.sleep(PAUSE_S)
    done = Command("benchmarks.in_memory_script", raw, out, *options, as_json=False).finish()
    bundle = raw.with_name("root") / "graph" / "bundles" / "hops"
    subprocess.run([sys.executable, "-c", SAME_HOPS, bundle, out], check=True)
    return done


def show(name: str, runs: list[Finished]) -> float:
    times = [run.seconds for run in runs]
    spread = f" ({min(times):.1f} to {max(times):.1f})" if runs[1:] else ""
    peak = max(run.peak_bytes for run in runs) / 1e9
    print(f"{name:<46}{median(times):6.1f} s{spread}, {peak:.2f} GB", flush=True)
    return median(times)


def in_turns(raw: Path) -> dict[str, bool]:
    cases = {
        "pipeline": lambda: pipeline(raw),
        "script": lambda: script(raw),
        "pipeline, --memory 1GB": lambda: pipeline(raw, "--memory", "1GB"),
    }
    # So that a slow spell falls on all alike.
    rounds = [{name: run() for name, run in cases.items()} for _ in range(ROUNDS)]
    ours, theirs, small = (show(name, [each[name] for each in rounds]) for name in cases)
    return {
        f"at least 2.5 times as fast as the script: {theirs / ours:.2f}": theirs >= 2.5 * ours,
        f"under 1GB, no slower than it: {theirs / small:.2f} times as fast": theirs >= small,
    }


def others(raw: Path) -> dict[str, bool]:
    cases = {
        "rows=all": (["--set", "neighbor2seq.rows=all"], ["--all-rows"]),
        "10 hops": (["--set", "neighbor2seq.hops=10"], ["--hops", 10]),
        "label hops": (["--set", "neighbor2seq.label_hops=2"], ["--label-hops", 2]),
        "compressed input": ([], []),
    }
    targets = {}
    for name, (settings, options) in cases.items():
        files = raw if settings else generate(GRAPH, raw.with_name("packed"), "--compress")
        ours = show(f"pipeline, {name}", [pipeline(files, *settings)])
        theirs = show(f"script, {name}", [script(files, *options)])
        targets[f"{name}, no slower than the script: {theirs / ours:.2f}"] = theirs >= ours
    return targets


def main() -> None:
    parts, targets = {"main": in_turns, "others": others}, {}
    with scratch(needed_gb=20) as folder:
        small = generate("synthetic:demo,targets=100", folder / "small")
        pipeline(
            small, "--set", "store.keep_bytes=0", "--set", "neighbor2seq.label_hops=1"
        )  # Compiles.
        raw = generate(GRAPH, folder / "raw")
        for name in sys.argv[1:] or parts:
            targets |= parts[name](raw)
    conclude(targets)


if __name__ == "__main__":
    main()
