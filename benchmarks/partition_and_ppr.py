"""`multilevel` beside KaMinPar's `fast` preset, and PPR beside PyG's `get_ppr`, on the same cores.

python -m benchmarks.partition_and_ppr [GRAPH]...

Each GRAPH is the folder of a real graph, whose times and cuts are then given too.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import Command, Finished, conclude, scratch
from hopmill.limits import core_limit

DATASET = "synthetic:products,features=1,targets=20000"
BUDGET_BYTES = 2 * 10**9
PARTS = 100
LARGEST_PART = 1.08  # Times the mean. KaMinPar is allowed what `multilevel` allows itself.


def run(dataset: object, root: Path, stage: str, method: str = "multilevel") -> Finished:
    settings = ["--set", f"partition.method={method}", "--set", f"partition.parts={PARTS}"]
    job = ["--dataset", dataset, "--root", root, "--memory", BUDGET_BYTES, "--stage", stage]
    return Command("pipeline", "run", *job, *settings).finish()


def partition(dataset: object, root: Path) -> tuple[Finished, Path]:
    """The command that only partitions, and a bundle with the graph and its parts."""
    run(dataset, root, "csr")
    partitioned = run(dataset, root, "partition")
    return partitioned, Path(run(dataset, root, "ppr").report["bundles"]["subgraphs"])


def kaminpar_parts(indptr: np.ndarray, indices: np.ndarray, file: Path) -> tuple[np.ndarray, float]:
    """Its parts, and the seconds of its one call, on a graph that it has already read."""
    import kaminpar

    # ParHIP's format: flags for no weights and 32-bit nodes, the counts, each row's byte, the rows.
    header = [0b1011, len(indptr) - 1, len(indices)]
    with file.open("wb") as stream:
        np.append(header, 8 * (len(header) + len(indptr)) + 4 * indptr).tofile(stream)
        indices.astype(np.uint32).tofile(stream)
    graph = kaminpar.load_graph(str(file), kaminpar.GraphFileFormat.PARHIP)
    file.unlink()
    peer, started = kaminpar.KaMinPar(core_limit(), kaminpar.fast_context()), time.monotonic()
    parts = peer.compute_partition(graph, PARTS, LARGEST_PART - 1)
    return np.asarray(parts, np.int32), time.monotonic() - started


def compare_partitions(name: str, ours: Finished, bundle: Path, root: Path) -> tuple[float, float]:
    """Our time and our cut, each over KaMinPar's."""
    indptr, indices = (np.load(bundle / f"{array}.npy") for array in ("indptr", "indices"))
    results = {
        "multilevel": (np.load(bundle / "part.npy"), ours.seconds),
        "KaMinPar": kaminpar_parts(indptr, indices, root / "graph.parhip"),
    }
    cuts = {}
    for method, (part, seconds) in results.items():
        cuts[method] = np.mean(part.repeat(np.diff(indptr)) != part[indices])
        balance = np.bincount(part).max() * PARTS / len(part)
        print(f"{name}, {method}: {seconds:.2f} s, cut {cuts[method]:.4f}, balance {balance:.2f}")
    return ours.seconds / results["KaMinPar"][1], cuts["multilevel"] / cuts["KaMinPar"]


def compare_ppr(bundle: Path) -> float:
    """Our speed over PyG's. Both push on the graph with its coarse nodes."""
    import numba
    from torch_geometric.utils import ppr as pyg

    from pipeline.stages.ppr import PprSettings, load_graph, top_lists

    graph, targets = load_graph(bundle), np.load(bundle / "node_index.npy")
    settings = PprSettings(top_k=32, alpha=0.15, epsilon=1e-4, rows="split")
    # PyG needs each node's edge to its coarse node written out.
    nodes = len(graph.part)
    rowptr = graph.indptr + np.arange(nodes + 1)
    rowptr = np.append(rowptr, rowptr[-1] + graph.coarse_indptr[1:])
    col = np.insert(graph.indices, graph.indptr[1:], nodes + graph.part)
    col = np.concatenate([col, graph.coarse_indices], dtype=np.int64)
    # The kernel that `get_ppr` compiles and calls, without its sorting of edges before and after.
    get_ppr = numba.jit(nopython=True, parallel=True)(pyg._get_ppr)
    numba.set_num_threads(core_limit())

    def ours(chosen: np.ndarray) -> list:
        with ThreadPoolExecutor(core_limit()) as pool:
            shares = np.array_split(chosen, 2 * core_limit())
            return list(pool.map(lambda share: top_lists(graph, share, settings), shares))

    peers = {
        "Hopmill": ours,
        "PyG": lambda chosen: get_ppr(rowptr, col, settings.alpha, settings.epsilon, chosen),
    }
    rates = {name: [] for name in peers}
    for chosen in (targets[:8], targets, targets, targets):
        for name, push in peers.items():
            started = time.perf_counter()
            push(chosen)
            rates[name].append(len(chosen) / (time.perf_counter() - started))
    rate, peer = (np.median(found[1:]) for found in rates.values())  # The first compiles.
    print(f"PPR: Hopmill {rate:,.0f} nodes a second, PyG {peer:,.0f}")
    return rate / peer


def isolated_ppr_seconds(nodes: int, root: Path) -> float:
    """Every node is a target, and four in five are isolated."""
    dataset = f"synthetic:demo,nodes={nodes},edges={nodes // 10},targets={nodes}"
    seconds = run(dataset, root, "ppr").report["stages"]["ppr"]["seconds"]
    print(f"ppr of {nodes:,} mostly isolated nodes: {seconds:.1f} s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="*", metavar="GRAPH")
    graphs = parser.parse_args().graphs
    with scratch(needed_gb=3) as root:
        run("synthetic:demo", root / "demo", "ppr")  # Compiles the kernels.
        # The peers come last, as they would count in a command's peak.
        ours, bundle = partition(DATASET, root / "products")
        small, large = (isolated_ppr_seconds(n, root / str(n)) for n in (100_000, 1_000_000))
        for graph in graphs:
            compare_partitions(graph.name, *partition(graph, root / "real"), root)
            found = run(graph, root / "real", "partition", "metis").report["stages"]["partition"]
            print(f"{graph.name}, metis: cut {found['cut']:.4f}, balance {found['balance']:.2f}")
        slowness, cut = compare_partitions("products", ours, bundle, root)
        balance, speed = ours.report["stages"]["partition"]["balance"], compare_ppr(bundle)
    conclude(
        {
            f"{slowness:.2f} times KaMinPar's time, target 2/3": slowness <= 2 / 3,
            f"{cut:.3f} times its cut, target 1.02": cut <= 1.02,
            f"the largest part {balance:.2f} times the mean, target 1.1": balance <= 1.1,
            f"{ours.peak_bytes / 1e6:.0f} MB under --memory 2GB": ours.peak_bytes <= BUDGET_BYTES,
            f"PPR {speed:.1f} times as fast as PyG, target 8": speed >= 8,
            f"{small / large:.2f} times as long for a tenth of the nodes, target 1": small <= large,
        }
    )


if __name__ == "__main__":
    main()
