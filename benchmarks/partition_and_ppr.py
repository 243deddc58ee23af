"""`multilevel` beside pymetis, and PPR beside PyG's `get_ppr`, on the same graph and cores.

python -m benchmarks.partition_and_ppr [FOLDER]

FOLDER holds real graphs in OGB's layout, whose cuts are then given too.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import Command, conclude, scratch

DATASET = "synthetic:products,targets=20000"
BUDGET_BYTES = 2 * 10**9
PARTS = 100


def partition(dataset: object, root: Path, method: str, *options: object):
    job = ["--dataset", dataset, "--root", root, *options]
    Command("pipeline", "run", *job, "--stage", "csr").finish()
    settings = ["--set", f"partition.method={method}", "--set", f"partition.parts={PARTS}"]
    return Command("pipeline", "run", *job, "--stage", "partition", *settings).finish()


def compare_partitions(bundle: Path, ours) -> dict[str, bool]:
    import pymetis

    indptr, indices = (
        np.load(bundle / f"{name}.npy").astype(int) for name in ("indptr", "indices")
    )
    started = time.monotonic()
    result = pymetis.part_graph(PARTS, pymetis.CSRAdjacency(indptr, indices))
    seconds = time.monotonic() - started
    cuts, balances = [], []
    for part in (np.load(bundle / "part.npy"), np.asarray(result.vertex_part, np.int32)):
        cuts.append(np.mean(part.repeat(np.diff(indptr)) != part[indices]))
        balances.append(np.bincount(part).max() * PARTS / len(part))
        print(f"{len(np.unique(part))} parts, cut {cuts[-1]:.4f}, balance {balances[-1]:.3f}")
    print(
        f"multilevel {ours.seconds:.1f} s, {ours.peak_bytes / 1e6:.0f} MB; pymetis {seconds:.1f} s"
    )
    return {
        f"{seconds / ours.seconds:.1f} times as fast as pymetis, target 3": seconds
        >= 3 * ours.seconds,
        f"{cuts[0] / cuts[1]:.3f} times its cut, target 1.05": cuts[0] <= 1.05 * cuts[1],
        "the largest part at most 1.1 times the mean": balances[0] <= 1.1,
        "inside --memory 2GB": ours.peak_bytes <= BUDGET_BYTES,
    }


def compare_ppr(bundle: Path) -> dict[str, bool]:
    """Both on the graph with its coarse nodes, which PyG needs written out."""
    import numba
    from scipy import sparse
    from torch_geometric.utils import ppr as pyg

    from hopmill.limits import core_limit
    from pipeline.kernels.ppr import table_bits
    from pipeline.stages.ppr import PprSettings, PushGraph

    def load(name: str) -> np.ndarray:
        return np.load(bundle / f"{name}.npy")

    indptr, indices, part, targets = map(load, ("indptr", "indices", "part", "node_index"))
    graph, parts, pairs = PushGraph.of(bundle), len(load("coarse_features")), load("coarse_edges")
    settings = PprSettings(top_k=32, alpha=0.15, epsilon=1e-4, rows="split")
    bits = table_bits(len(part), int(np.diff(indptr).max()), settings.alpha, settings.epsilon)

    def ones(rows: np.ndarray, columns: np.ndarray, height: int) -> sparse.coo_array:
        values = np.ones(len(rows), bool)
        return sparse.coo_array((values, (rows, columns)), shape=(height, parts))

    members, joined = (
        ones(np.arange(len(part)), part, len(part)),
        ones(*pairs.T, part.max() + 1),
    )
    plain = sparse.csr_array((np.ones(len(indices), bool), indices, indptr))
    blocks = [[plain, members], [members.T, joined + joined.T]]
    explicit = sparse.block_array([[block.tocsr() for block in row] for row in blocks]).tocsr()
    rowptr, col = explicit.indptr.astype(int), explicit.indices.astype(int)
    # The kernel that `get_ppr` compiles and calls, without its sorting of edges before and after.
    get_ppr = numba.jit(nopython=True, parallel=True)(pyg._get_ppr)
    numba.set_num_threads(core_limit())

    def ours(nodes: np.ndarray) -> list:
        with ThreadPoolExecutor(core_limit()) as pool:
            shares = np.array_split(nodes, 2 * core_limit())
            return list(pool.map(lambda own: graph.top_scores(own, settings, bits), shares))

    peers = {
        "Hopmill": ours,
        "PyG": lambda nodes: get_ppr(rowptr, col, settings.alpha, settings.epsilon, nodes),
    }
    rates = {name: [] for name in peers}
    for nodes in (targets[:8], targets, targets, targets):
        for name, push in peers.items():
            started = time.perf_counter()
            push(nodes)
            rates[name].append(len(nodes) / (time.perf_counter() - started))
    rate, peer = (np.median(found[1:]) for found in rates.values())  # The first compiles.
    print(f"PPR: Hopmill {rate:,.0f} nodes a second, PyG {peer:,.0f}")
    return {f"PPR {rate / peer:.1f} times as fast as PyG, target 4": rate >= 4 * peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    with scratch(needed_gb=8) as root:
        for path in sorted(folder.iterdir()) if folder else ():
            for method in ("metis", "multilevel"):
                found = partition(path, root, method).report["stages"]["partition"]
                print(
                    f"{path.name}, {method}: cut {found['cut']:.3f}, balance {found['balance']:.2f}"
                )
        partition("synthetic:demo", root, "multilevel")  # Compiles the kernels.
        options = ["--name", "graph", "--memory", BUDGET_BYTES]
        ours = partition(DATASET, root, "multilevel", *options)
        settings = ["--set", "partition.method=multilevel", "--set", f"partition.parts={PARTS}"]
        job = ["--dataset", DATASET, "--root", root, "--stage", "ppr", *settings, *options]
        bundle = Path(Command("pipeline", "run", *job).finish().report["bundles"]["subgraphs"])
        conclude(compare_ppr(bundle) | compare_partitions(bundle, ours))


if __name__ == "__main__":
    main()
