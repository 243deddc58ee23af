"""The usual script, as a peer: load OGB's binary files, symmetrise, multiply, save the targets.

python -m benchmarks.in_memory_script RAW OUT scipy|embedding_bag split|all
"""

import sys
from pathlib import Path

import numpy as np
from scipy import sparse

HOPS = 3


def main(raw: Path, out: Path, product: str, rows: str) -> None:
    with np.load(raw / "raw" / "data.npz") as data:
        (sources, targets), features = data["edge_index"], data["node_feat"]
    nodes = len(features)
    splits = [np.loadtxt(path, np.int64) for path in raw.glob("split/*/*.csv.gz")]
    wanted = np.sort(np.concatenate(splits)) if rows == "split" else slice(None)

    ends = sources.astype(np.int32), targets.astype(np.int32)
    matrix = sparse.csr_array((np.ones(len(sources), np.float32), ends), shape=(nodes, nodes))
    matrix = matrix + matrix.T + sparse.eye_array(nodes, dtype=np.float32)
    matrix.data[:] = 1

    multiply = matrix.__matmul__
    if product == "embedding_bag":
        import torch

        indices, offsets = torch.from_numpy(matrix.indices), torch.from_numpy(matrix.indptr[:-1])

        def multiply(x: np.ndarray) -> np.ndarray:
            bag = torch.nn.functional.embedding_bag
            return bag(indices, torch.from_numpy(x), offsets, mode="sum").numpy()

    out.mkdir()
    for hop in range(HOPS + 1):
        features = multiply(features) if hop else features
        np.save(out / f"hop_{hop}.npy", features[wanted])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
