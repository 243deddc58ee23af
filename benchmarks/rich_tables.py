"""From CSV files of accounts, devices and payments to three weighted hops, under --memory 2GB.

python -m benchmarks.rich_tables

It runs at 5 and at 50 million edges, beside a script that does the same with pandas and SciPy.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import AS_THE_PEERS, Command, Finished, conclude, scratch

BUDGET_BYTES = 2 * 10**9
EDGE_COUNTS = (5_000_000, 50_000_000)
MOST_GROWTH = 1.3  # In the time for each edge.
DESCRIPTION = """
node_types:
  account: {files: accounts.csv, categorical: [postcode], text: [bio]}
  device: {}
relations:
  pays: {files: payments.csv, between: [account, account], weight: amount}
  uses: {files: logins.csv, between: [account, device]}
settings:
  ingest: {category_features: 32, text_features: 64}
  neighbor2seq: {rows: split}
"""
SAME_HOPS = """
import json, sys, numpy as np
ours, theirs = sys.argv[1:]
names = json.load(open(f"{ours}/manifest.json"))["feature_names"]
other_names = json.load(open(f"{theirs}/names.json"))
assert abs(len(names) - len(other_names)) <= 2, (len(names), len(other_names))
for name in ("type=device", "account.country=c0", "account.bio:w1"):
    found = np.load(f"{ours}/hop_3.npy", mmap_mode="r")[:, names.index(name)]
    expected = np.load(f"{theirs}/hop_3.npy", mmap_mode="r")[:, other_names.index(name)]
    np.testing.assert_allclose(found, expected, rtol=1e-2)
"""


def write_tables(folder: Path, edges: int) -> None:
    """Synthetic: a node for every ten edges, of which a fifth are devices. A tenth have labels."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    from pipeline.sources.synthetic import SyntheticSource

    accounts, devices, payments, step = edges * 8 // 100, edges // 50, edges * 8 // 10, 1 << 20
    graph = SyntheticSource(f"synthetic:products,nodes={accounts},edges={payments}").graph
    rng, odd = np.random.default_rng(0), np.uint64(0x9E3779B97F4A7C15)
    codes = (np.arange(1, accounts + 1, dtype=np.uint64) * odd).tolist()
    account_ids = pa.array([f"acct-{code:016x}" for code in codes])
    device_ids = pa.array([f"dev-{code:016x}" for code in codes[:devices]])

    def words(prefix: str, numbers: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    def skewed(most: int, count: int) -> np.ndarray:
        """Zipf's law."""
        return (most ** rng.random(count)).astype(int) - 1

    def account_rows(start: int, count: int) -> dict:
        bio = (words("w", skewed(20_000, count)) for _ in range(6))
        return {
            "id": account_ids[start : start + count],
            "label": rng.integers(2, size=count),
            "split": rng.choice(["", "train", "valid", "test"], count, p=[0.9, 0.06, 0.02, 0.02]),
            "age": pa.array(rng.integers(18, 90, count), mask=rng.random(count) < 0.1),
            "country": words("c", skewed(25, count)),
            "postcode": words("p", skewed(10**9, count)),
            "bio": pc.binary_join_element_wise(*bio, " "),
        }

    def payment_rows(start: int, count: int) -> dict:
        sources, targets = map(account_ids.take, graph.edges.read(start, start + count).T)
        return {"source": sources, "target": targets, "amount": rng.lognormal(3, 1, count).round(2)}

    def login_rows(_start: int, count: int) -> dict:
        sources = account_ids.take(rng.integers(accounts, size=count))
        return {"source": sources, "target": device_ids.take(rng.integers(devices, size=count))}

    folder.mkdir()
    (folder / "dataset.yaml").write_text(DESCRIPTION)
    tables = {
        "accounts": (account_rows, accounts),
        "payments": (payment_rows, payments),
        "logins": (login_rows, edges - payments),
    }
    for name, (rows, count) in tables.items():
        with (folder / f"{name}.csv").open("wb") as file:
            for start in range(0, count, step):
                options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
                pyarrow.csv.write_csv(
                    pa.table(rows(start, min(step, count - start))), file, options
                )


def show(title: str, done: Finished) -> None:
    stages = done.report["stages"].items() if done.report else ()
    parts = "".join(f", {name} {stage['seconds']:.1f}" for name, stage in stages)
    print(f"{title:<32}{done.seconds:6.1f} s{parts}; {done.peak_bytes / 1e9:.2f} GB", flush=True)


def main() -> None:
    ours, theirs = {}, {}
    with scratch(needed_gb=20) as folder:
        raw, root, out = folder / "tables", folder / "root", folder / "script"
        for edges in (100_000, *EDGE_COUNTS):  # The first fills the compile cache.
            # In a process of its own, as a child's peak counts its parent's.
            subprocess.run([sys.executable, "-m", __spec__.name, raw, str(edges)], check=True)
            job = ["--dataset", raw, "--root", root, "--memory", BUDGET_BYTES]
            ours[edges] = Command(
                "pipeline", "run", "--stage", "neighbor2seq", *job, *AS_THE_PEERS
            ).finish()
            if edges in EDGE_COUNTS:
                show(f"pipeline, {edges:,} edges", ours[edges])
                script = Command("benchmarks.pandas_script", raw, out, as_json=False)
                theirs[edges] = script.finish()
                show(f"script, {edges:,} edges", theirs[edges])
                bundle = ours[edges].report["bundles"]["hops"]
                subprocess.run([sys.executable, "-c", SAME_HOPS, bundle, out], check=True)
            for each in (raw, root, out):
                shutil.rmtree(each, ignore_errors=True)
    small, large = (ours[edges].seconds / edges * 1e9 for edges in EDGE_COUNTS)
    ratio = theirs[EDGE_COUNTS[-1]].seconds / ours[EDGE_COUNTS[-1]].seconds
    conclude(
        {
            "inside the budget": max(each.peak_bytes for each in ours.values()) <= BUDGET_BYTES,
            f"about linear: {small:.0f} and {large:.0f} ns an edge": large <= MOST_GROWTH * small,
            f"at least twice as fast as the script: {ratio:.2f}": ratio >= 2,
        }
    )


if __name__ == "__main__":
    write_tables(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
