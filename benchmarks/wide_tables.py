"""Ingest of synthetic Parquet tables that are wide, or in many files.

python -m benchmarks.wide_tables
"""

import asyncio
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import AS_THE_PEERS, Command, conclude, scratch

# Each case's columns, rows and files.
CASES = {"narrow": (2_000, 5_000, 1), "wide": (20_000, 5_000, 1), "many": (400, 30_000, 1_500)}
TALL = (200, 300_000, 1)  # Its one row group is far larger than any cache.
ROUNDS, MOST_GROWTH, MOST_SLOWDOWN, MOST_FETCHES = 3, 12, 3, 2


def write_tables(folder: Path, case: str) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet

    columns, rows, files = CASES.get(case, TALL)
    rng, ids = np.random.default_rng(0), np.arange(rows)
    values = {f"x{at}": rng.standard_normal(rows, np.float32) for at in range(columns)}
    nodes = pa.table({"id": ids, "label": ids % 3, **values})
    (folder / "nodes").mkdir(parents=True)
    for file in range(files):
        part = nodes.slice(file * rows // files, rows // files)
        pyarrow.parquet.write_table(part, folder / "nodes" / f"part-{file}.parquet")
    edges = pa.table({"source": ids, "target": rng.permutation(ids)})
    pyarrow.parquet.write_table(edges, folder / "edges.parquet")


def read_with_arrow(folder: Path) -> None:
    import pyarrow.parquet

    assert pyarrow.parquet.read_table(folder / "nodes").num_rows


def fetched_from_a_url(raw: Path, root: Path) -> float:
    """How many times ingest fetches the files' bytes, from a web server on loopback."""
    from aiohttp import web

    sent = []

    async def count(_request: web.Request, response: web.StreamResponse) -> None:
        sent.append((response.content_length or 0) * (response.status == 206))

    async def serve() -> None:
        app = web.Application()
        app.router.add_static("/", raw, show_index=True)
        app.on_response_prepare.append(count)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/dataset.yaml"
        job = ["--dataset", url, "--root", root, "--name", "remote", "--stage", "ingest"]
        await asyncio.to_thread(Command("pipeline", "run", *job, *AS_THE_PEERS).finish)
        await runner.cleanup()

    (raw / "dataset.yaml").write_text("{nodes: nodes/part-0.parquet, edges: edges.parquet}")
    asyncio.run(serve())
    return sum(sent) / sum(path.stat().st_size for path in raw.rglob("*.parquet"))


def main() -> None:
    seconds, ratios = {}, {}
    with scratch(needed_gb=3) as folder:
        raw, root = folder / "tables", folder / "root"
        for case, (columns, rows, files) in CASES.items():
            subprocess.run([sys.executable, "-m", __spec__.name, raw, case], check=True)
            runs, peers = [], []
            for _ in range(ROUNDS):
                job = ["--dataset", raw, "--root", root, "--stage", "ingest"]
                runs.append(Command("pipeline", "run", *job, *AS_THE_PEERS).finish())
                peers.append(Command(__spec__.name, raw, as_json=False).finish().seconds)
                shutil.rmtree(root)
            shutil.rmtree(raw)
            seconds[case] = statistics.median(run.seconds for run in runs)
            ratios[case] = seconds[case] / statistics.median(peers)
            print(
                f"{columns:,} columns, {rows:,} rows, {files:,} files: {seconds[case]:.1f} s and "
                f"{runs[-1].peak_bytes / 1e6:.0f} MB; Arrow alone {statistics.median(peers):.1f} s"
            )
        subprocess.run([sys.executable, "-m", __spec__.name, raw, "tall"], check=True)
        fetched = fetched_from_a_url(raw, root)
    growth = seconds["wide"] / seconds["narrow"]
    conclude(
        {
            f"ten times the columns take {growth:.1f} times as long": growth <= MOST_GROWTH,
            f"at a URL, a file is fetched {fetched:.2f} times": fetched <= MOST_FETCHES,
            f"many files take {ratios['many']:.1f} times as long as Arrow alone": (
                ratios["many"] <= MOST_SLOWDOWN
            ),
        }
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, case]:
            write_tables(Path(folder), case)
        case [folder]:
            read_with_arrow(Path(folder))
        case _:
            main()
