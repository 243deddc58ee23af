"""Timed rows as a script would make them: a snapshot of the graph for each distinct time.

python -m benchmarks.snapshot_script TABLES OUT HALF_LIFE_IN_DAYS...

It has the pipeline's statistics and two decayed hops. A snapshot's hops read the neighbours as they
are at the row's time, so only hop 0 has the same values as the pipeline's. All is in memory.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse


def statistics(nodes, ends, ages, amounts, decays):
    """Of one direction, by name. The edges are in the order of time."""

    def total(weights):
        return np.bincount(ends, weights, nodes)

    age, last = np.full(nodes, 1e4), np.zeros(nodes)
    least, largest = np.full(nodes, np.inf), np.zeros(nodes)
    age[ends], last[ends] = ages, amounts
    np.minimum.at(least, ends, amounts)
    np.maximum.at(largest, ends, amounts)
    counts, sums = total(None), total(amounts)
    found = {"age": age, "count": counts, "sum": sums, "mean": sums / np.maximum(counts, 1)}
    found |= {"min": np.where(counts, least, 0), "max": largest, "last": last}
    for place, decay in enumerate(decays):
        found[f"count.{place}"] = weights = total(decay)
        found[f"mean.{place}"] = total(decay * amounts) / np.maximum(weights, 1e-30)
    return {name: np.arcsinh(values).astype(np.float32) for name, values in found.items()}


def main(tables: Path, out: Path, half_lives: list[float]) -> None:
    def read(name):
        frame = pd.read_parquet(tables / f"{name}.parquet").sort_values("time", kind="stable")
        return frame.assign(time=(frame["time"] - pd.Timestamp(0)) / pd.Timedelta(days=1))

    own, edges, rows = pd.read_parquet(tables / "nodes.parquet"), read("edges"), read("labels")
    numbers = pd.Index(own.pop("id"))
    sources, targets = (
        numbers.get_indexer(edges[e]).astype(np.int32) for e in ("source", "target")
    )
    times, amounts, nodes = edges["time"].to_numpy(), edges["amount"].to_numpy(), len(numbers)
    hops = [[], [], []]
    for time, ids in rows.groupby("time")["id"]:
        known, wanted = slice(times.searchsorted(time)), numbers.get_indexer(ids)
        ages = time - times[known]
        decays = [np.exp2(-ages / half_life) for half_life in half_lives]
        columns = {name: values.to_numpy(np.float32) for name, values in own.items()}
        for direction, ends in (("out", sources), ("in", targets)):
            found = statistics(nodes, ends[known], ages, amounts[known], decays)
            columns |= {f"{direction}.{name}": values for name, values in found.items()}
        columns |= {f"mask.{at}": np.ones(nodes, np.float32) for at in range(len(decays))}

        # One sort serves all the half-lives: its columns are the entries' places in `pairs`.
        pairs = np.r_[sources[known], targets[known]], np.r_[targets[known], sources[known]]
        by_row = sparse.csr_array(
            (pairs[1], (pairs[0], np.arange(len(pairs[0])))), (nodes, max(len(pairs[0]), 1))
        )
        names, parts = [], []
        for place, decay in enumerate(decays):
            its = [
                n
                for n in columns
                if n.endswith(f".{place}") or (place == 1 and not n[-1].isdigit())
            ]
            weights = np.tile(decay.astype(np.float32), 2)[by_row.indices]
            matrix = sparse.csr_array((weights, by_row.data, by_row.indptr), (nodes, nodes))
            first = np.column_stack([columns[name] for name in its])
            second = matrix @ first
            names, parts = (
                names + its,
                [*parts, (first[wanted], second[wanted], matrix[wanted] @ second)],
            )
        for hop, pieces in zip(hops, zip(*parts, strict=True), strict=True):
            hop.append(np.hstack(pieces))
    out.mkdir()
    for number, hop in enumerate(hops):
        np.save(out / f"hop_{number}.npy", np.concatenate(hop))
    rows.to_parquet(out / "rows.parquet", index=False)
    (out / "names.json").write_text(json.dumps(names))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [*map(float, sys.argv[3:])])
