"""Ingest of CSV files with string ids under --memory 2GB, at 5 and at 50 million edges.

python -m benchmarks.string_ids
"""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import AS_THE_PEERS, Command, conclude, scratch

BUDGET_BYTES = 2 * 10**9
EDGE_COUNTS = (5_000_000, 50_000_000)
EDGES_PER_NODE = 10
MOST_GROWTH = 1.3  # In the time for each edge.


def write_tables(folder: Path, edges: int) -> None:
    """A synthetic graph, whose ids are like acct-5f3a09c1d2e4b677."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from pipeline.sources.synthetic import SyntheticSource

    nodes, step = edges // EDGES_PER_NODE, 1 << 20
    graph = SyntheticSource(f"synthetic:products,nodes={nodes},edges={edges},features=8").graph
    codes = np.arange(1, nodes + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    ids = pa.array([f"acct-{code:016x}" for code in codes.tolist()])

    def node_rows(start: int) -> pa.Table:
        features, labels = (t.read(start, start + step) for t in (*graph.features, graph.labels))
        columns = {f"x{index}": column for index, column in enumerate(features.T)}
        return pa.table({"id": ids[start : start + step], "label": labels[:, 0], **columns})

    def edge_rows(start: int) -> pa.Table:
        sources, targets = graph.edges.read(start, start + step).T
        return pa.table({"source": ids.take(sources), "target": ids.take(targets)})

    folder.mkdir()
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    for name, rows, count in (("nodes", node_rows, nodes), ("edges", edge_rows, edges)):
        with pyarrow.csv.CSVWriter(
            folder / f"{name}.csv", rows(0).schema, write_options=options
        ) as file:
            for start in range(0, count, step):
                file.write_table(rows(start))


def main() -> None:
    peaks, seconds_per_edge = [], {}
    with scratch(needed_gb=6) as folder:
        for edges in (10_000, *EDGE_COUNTS):  # The first fills the compile cache.
            raw = folder / "tables"
            # In a process of its own, as a child's peak counts its parent's.
            subprocess.run([sys.executable, "-m", __spec__.name, raw, str(edges)], check=True)
            for case in ("with a node table", "from the edges alone"):
                job = ["--dataset", raw, "--root", folder / "root", "--memory", BUDGET_BYTES]
                done = Command("pipeline", "run", "--stage", "ingest", *job, *AS_THE_PEERS).finish()
                assert done.report["stages"]["ingest"]["shape"]["edges"] == edges
                print(
                    f"{edges:,} edges, {case}: {done.seconds:.1f} s, {done.peak_bytes / 1e6:.0f} MB"
                )
                peaks.append(done.peak_bytes)
                seconds_per_edge[case, edges] = done.report["stages"]["ingest"]["seconds"] / edges
                shutil.rmtree(folder / "root")
                (raw / "nodes.csv").unlink(missing_ok=True)
            shutil.rmtree(raw)
    targets = {"inside the budget": max(peaks) <= BUDGET_BYTES}
    for case in dict.fromkeys(case for case, _ in seconds_per_edge):
        small, large = (seconds_per_edge[case, edges] * 1e9 for edges in EDGE_COUNTS)
        targets[f"about linear, {case}: {small:.0f} and {large:.0f} ns an edge"] = (
            large <= MOST_GROWTH * small
        )
    conclude(targets)


if __name__ == "__main__":
    write_tables(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
