"""Ingest of 20M CSV edges between 2M string ids, against DuckDB reading and joining them.

python -m benchmarks.versus_duckdb
"""

import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import AS_THE_PEERS, Command, conclude, scratch
from hopmill.limits import core_limit

EDGES, ROUNDS, LEAST_RATIO, AIM = 20_000_000, 5, 0.9, 1.5
BUDGET_BYTES = 2 * 10**9
# It keeps the node table and the numbered edges in memory, and writes nothing.
QUERIES = (
    """CREATE TABLE nodes AS SELECT $columns, row_number() OVER ()::INT AS node
    FROM read_csv($nodes)""",
    """CREATE TABLE edges AS SELECT a.node AS source, b.node AS target FROM read_csv($edges)
    JOIN nodes a ON source = a.id JOIN nodes b ON target = b.id""",
)


def read_and_join(folder: Path, node_columns: str) -> None:
    import duckdb

    database = duckdb.connect(config={"memory_limit": "2GB", "threads": core_limit()})
    database.execute("SET enable_progress_bar = false")
    for table, query in zip(("nodes", "edges"), QUERIES, strict=True):
        query = query.replace("$columns", node_columns)
        database.execute(query.replace(f"${table}", repr(str(folder / f"{table}.csv"))))
    assert database.execute("SELECT count(*) FROM edges").fetchone() == (EDGES,)


def main() -> None:
    ours, theirs, ids_only, peaks = [], [], [], []
    with scratch(needed_gb=3) as folder:
        raw, root = folder / "tables", folder / "root"
        subprocess.run([sys.executable, "-m", "benchmarks.string_ids", raw, str(EDGES)], check=True)
        job = ["--dataset", raw, "--root", root, "--memory", BUDGET_BYTES, "--stage", "ingest"]
        for _ in range(ROUNDS + 1):  # The first fills the caches.
            done = Command("pipeline", "run", *job, *AS_THE_PEERS).finish()
            assert done.report["stages"]["ingest"]["shape"]["edges"] == EDGES
            shutil.rmtree(root)
            peer = Command(__spec__.name, raw, "*", as_json=False).finish()
            ids_only.append(Command(__spec__.name, raw, "id", as_json=False).finish().seconds)
            print(f"Hopmill {done.seconds:.2f} s, DuckDB {peer.seconds:.2f} s", flush=True)
            ours.append(done.seconds)
            theirs.append(peer.seconds)
            peaks.append((done.peak_bytes, peer.peak_bytes))
    own, other = statistics.median(ours[1:]), statistics.median(theirs[1:])
    own_peak, other_peak = map(max, zip(*peaks[1:], strict=True))
    print(f"Hopmill: {own:.2f} s, {own_peak / 1e6:.0f} MB")
    print(f"DuckDB: {other:.2f} s, {other_peak / 1e6:.0f} MB")
    print(f"DuckDB, reading only the ids of the nodes: {statistics.median(ids_only[1:]):.2f} s")
    ratio = other / own
    conclude(
        {
            f"{ratio:.2f} times as fast; at least {LEAST_RATIO} (aim {AIM})": ratio >= LEAST_RATIO,
            "inside the budget": own_peak <= BUDGET_BYTES,
        }
    )


if __name__ == "__main__":
    read_and_join(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
