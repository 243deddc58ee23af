"""One hop, A @ X, in memory, beside SciPy and torch's `embedding_bag`, and with weights.

python -m benchmarks.one_hop
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import torch
from scipy import sparse

from benchmarks.harness import PRODUCTS, Command, conclude, scratch
from hopmill.limits import core_limit
from pipeline.engine.builds import Build
from pipeline.engine.shared import Workspace
from pipeline.kernels.hops import Cells, aligned_zeros, propagate
from pipeline.kernels.weights import UNWEIGHTED
from pipeline.sources.synthetic import SyntheticSource
from pipeline.stages.neighbor2seq.slab import Operator, new_sweep
from pipeline.stages.stored_csr import StoredCsr

ROUNDS = 7
SCIPY_ROUNDS = 2
MOST_RATIO = 1.15
MOST_WEIGHTED_RATIO = 1.3


def main() -> None:
    with scratch(needed_gb=5) as root:
        options = ["--dataset", PRODUCTS, "--name", "graph", "--root", root]
        Command("pipeline", "run", "--stage", "csr", *options).finish()
        csr = StoredCsr.of(Build.open(root / "graph" / "store" / "csr"))
        blocks = [csr.read(block) for block in csr.blocks]
    graph = SyntheticSource(PRODUCTS).graph
    nodes, columns = graph.shape.nodes, graph.shape.features
    # All three read the same aligned features, and each allocates its own output.
    features = aligned_zeros(nodes * columns).reshape(nodes, columns)
    features[:] = graph.features[0].read(0, nodes)
    indices = np.concatenate([block_indices for _, block_indices in blocks])
    degrees = np.concatenate([np.diff(block_indptr) for block_indptr, _ in blocks])
    indptr = np.concatenate([[0], degrees.cumsum()]).astype(np.int32)
    matrix = sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr))
    tensors = [torch.from_numpy(array) for array in (indices, features, indptr[:-1])]
    torch.set_num_threads(core_limit())

    amounts = np.random.default_rng(0).random(len(indices), np.float32)
    weighted = sparse.csr_array((amounts, indices, indptr))
    row_sums, mean, space = weighted.sum(axis=1, dtype=float), Operator("mean", False), Workspace()

    def one_block(is_weighted: bool, block: int) -> np.ndarray:
        rows = np.arange(csr.row_starts[block], csr.row_starts[block + 1])
        out = np.empty((len(rows), columns), np.float32)
        cells, scale = Cells(out.reshape(-1), 1, columns, 0, columns), np.ones(len(rows))
        sweep, weights = new_sweep(nodes, columns, is_weighted, space), UNWEIGHTED
        if is_weighted:  # Under `mean`, the dearest, for which every weight is first scaled.
            start, stop = csr.entry_starts[block : block + 2]
            values, sums = space.empty("chunk", (stop - start,), np.float32, 0), row_sums[rows]
            values[:], scale = amounts[start:stop], mean.row_scale(sums)
            weights = mean.balance(blocks[block][0], sums, values, scale)
        places = rows - rows[0]
        propagate(*blocks[block], rows, False, weights, scale, features, cells, places, sweep)
        return out

    def hopmill(is_weighted: bool = False) -> list[np.ndarray]:
        with ThreadPoolExecutor(core_limit()) as pool:
            return list(pool.map(partial(one_block, is_weighted), csr.blocks))

    peers = {
        "Hopmill": hopmill,
        "weighted": partial(hopmill, is_weighted=True),
        "embedding_bag": lambda: torch.nn.functional.embedding_bag(*tensors, mode="sum"),
        "SciPy": lambda: matrix @ features,
    }
    ours, expected = np.vstack(hopmill()), peers["SciPy"]()
    for found in (ours, peers["embedding_bag"]().numpy()):
        assert (np.abs(found - expected).max(axis=1) <= 1e-5 * degrees).all()
    del ours, expected, found
    means = np.concatenate([block[:, 0] for block in peers["weighted"]()])
    assert (np.abs(means * row_sums - weighted @ features[:, 0]) <= 1e-5 * degrees).all()

    seconds = {name: [] for name in peers}
    for round_number in range(ROUNDS):  # In turns, so that a slow spell falls on all alike.
        for name, multiply in peers.items():
            if name != "SciPy" or round_number < SCIPY_ROUNDS:
                started = time.perf_counter()
                result = multiply()
                seconds[name].append(time.perf_counter() - started)
                del result

    print(f"{PRODUCTS}: {nodes:,} nodes, {len(indices):,} entries")
    ratios = {
        name: median(times) / median(seconds["embedding_bag"]) for name, times in seconds.items()
    }
    for name, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name:<14} {median(times):6.2f} s ({spread}), ratio {ratios[name]:.2f}")
    cost = ratios["weighted"] / ratios["Hopmill"]
    print(f"A weighted hop takes {cost:.2f} times an unweighted one.")
    conclude(
        {
            f"at most {MOST_RATIO} times embedding_bag": ratios["Hopmill"] <= MOST_RATIO,
            f"weighted, at most {MOST_WEIGHTED_RATIO} times that": cost <= MOST_WEIGHTED_RATIO,
        }
    )


if __name__ == "__main__":
    main()
