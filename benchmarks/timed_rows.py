"""From a Parquet log of events to two hops of timed rows, under --memory 4GB.

python -m benchmarks.timed_rows [--events 100000000]

There is a node and a row for every ten events. It runs at that size and at a tenth of it, with
nearly every time distinct and with 50 distinct times. At the tenth, with 50 times, it runs beside
a script that builds a snapshot of the graph for each.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Command, Finished, conclude, scratch, watching_disk

BUDGET_BYTES = 4 * 10**9
FEW_TIMES, MANY_TIMES = 50, 10**12
DAYS, HALF_LIVES = 500, (2, 10, 60)
DISK_BYTES_PER_EVENT = 200
MOST_GROWTH = 1.3  # In the time for each event.
MOST_TIMES_RATIO = 1.3  # Between the two numbers of distinct times, either way.
LEAST_SPEED_UP = 5
DESCRIPTION = """
edges: {files: edges.parquet, time: time}
labels: {files: labels.parquet, time: time}
"""
SAME_COUNTS = """
import json, sys, numpy as np, pandas as pd
ours, theirs, half_life = sys.argv[1:]
def column(folder, rows, names, name):
    order = pd.read_parquet(f"{folder}/{rows}.parquet").sort_values(["time", "id"]).index
    return np.load(f"{folder}/hop_0.npy", mmap_mode="r")[:, names.index(name)][order]
names = json.load(open(f"{ours}/manifest.json"))["feature_names"]
other_names = json.load(open(f"{theirs}/names.json"))
assert abs(len(names) - len(other_names)) <= 1, (len(names), len(other_names))
found = column(ours, "ids", names, f"edges.in.count.{half_life}d")
np.testing.assert_allclose(found, column(theirs, "rows", other_names, "in.count.1"), atol=1e-5)
"""


def write_tables(folder: Path, events: int, times: int) -> None:
    """Synthetic, with the degrees of a graph of products. The events are in no order of time."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet

    from pipeline.sources.synthetic import SyntheticSource

    nodes, step, rng = events // 10, 1 << 20, np.random.default_rng(0)
    graph = SyntheticSource(f"synthetic:products,nodes={nodes},edges={events}").graph

    def stamps(count: int, first: int) -> pa.Array:
        ticks = rng.integers(first, times + first, count) * (DAYS * 86_400 * 10**6 // times)
        return pa.array(ticks + 1_700_000_000 * 10**6, pa.timestamp("us"))

    def node_rows(start: int, count: int) -> dict:
        ids = np.arange(start, start + count)
        return {"id": ids, "age": rng.integers(18, 90, count), "limit": rng.lognormal(7, 1, count)}

    def edge_rows(start: int, count: int) -> dict:
        sources, targets = graph.edges.read(start, start + count).T
        amounts = rng.lognormal(3, 1, count).round(2)
        return {"source": sources, "target": targets, "time": stamps(count, 0), "amount": amounts}

    def label_rows(start: int, count: int) -> dict:
        ids = np.arange(start, start + count)
        return {"id": ids, "time": stamps(count, 1), "label": rng.integers(2, size=count)}

    folder.mkdir()
    (folder / "dataset.yaml").write_text(DESCRIPTION)
    tables = {
        "nodes": (node_rows, nodes),
        "edges": (edge_rows, events),
        "labels": (label_rows, nodes),
    }
    for name, (rows, count) in tables.items():
        schema = pa.table(rows(0, 1)).schema
        with pyarrow.parquet.ParquetWriter(folder / f"{name}.parquet", schema) as writer:
            for start in range(0, count, step):
                writer.write_table(pa.table(rows(start, min(step, count - start))))


def show(title: str, done: Finished, more: str = "") -> None:
    stages = done.report["stages"].items() if done.report else ()
    parts = "".join(f", {name} {stage['seconds']:.1f}" for name, stage in stages)
    memory = f"{done.peak_bytes / 1e9:.2f} GB of memory"
    print(f"{title:<46}{done.seconds:6.1f} s{parts}; {memory}{more}", flush=True)


def main(large: int) -> None:
    small, ours = large // 10, {}
    cases = [(events, times) for events in (small, large) for times in (MANY_TIMES, FEW_TIMES)]
    with scratch(needed_gb=large * DISK_BYTES_PER_EVENT // 10**9 + 1) as folder:
        raw, root, out = folder / "tables", folder / "root", folder / "script"
        for events, times in [(20_000, FEW_TIMES), *cases]:  # The first fills the compile cache.
            # In a process of its own, as a child's peak counts its parent's.
            writing = ["--events", events, "--times", times, "--write", raw]
            subprocess.run([sys.executable, "-m", __spec__.name, *map(str, writing)], check=True)
            job = ["--dataset", raw, "--root", root, "--memory", BUDGET_BYTES]
            job += ["--set", f"neighbor2seq.half_lives={','.join(map(str, HALF_LIVES))}"]
            with watching_disk(folder, shutil.disk_usage(folder).free) as used:
                done = Command("pipeline", "run", *job).finish()
            if (events, times) in cases:
                ours[events, times] = done
                title = f"{events:,} events, {times if times == FEW_TIMES else 'distinct'} times"
                show(f"pipeline, {title}", done, f", {max(used) / 1e9:.1f} GB of disk")
            if (events, times) == (small, FEW_TIMES):
                script = Command("benchmarks.snapshot_script", raw, out, *HALF_LIVES, as_json=False)
                show(f"script, {title}", theirs := script.finish())
                compared = done.report["bundles"]["hops"], out, str(HALF_LIVES[1])
                subprocess.run([sys.executable, "-c", SAME_COUNTS, *compared], check=True)
            for each in (raw, root, out):
                shutil.rmtree(each, ignore_errors=True)
    growth = ours[large, MANY_TIMES].seconds / ours[small, MANY_TIMES].seconds * small / large
    by_times = ours[large, MANY_TIMES].seconds / ours[large, FEW_TIMES].seconds
    speed_up = theirs.seconds / ours[small, FEW_TIMES].seconds
    conclude(
        {
            "inside the budget": max(each.peak_bytes for each in ours.values()) <= BUDGET_BYTES,
            f"about linear: {growth:.2f} times as long for each event": growth <= MOST_GROWTH,
            f"distinct times take as long as {FEW_TIMES}: {by_times:.2f}": (
                1 / MOST_TIMES_RATIO <= by_times <= MOST_TIMES_RATIO
            ),
            f"at least {LEAST_SPEED_UP} times as fast as the script: {speed_up:.1f}": (
                speed_up >= LEAST_SPEED_UP
            ),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--write", type=Path, help="only write the tables, to this folder")
    parser.add_argument("--times", type=int, default=MANY_TIMES, help="how many they may have")
    options = parser.parse_args()
    if options.write:
        write_tables(options.write, options.events, options.times)
    else:
        main(options.events)
