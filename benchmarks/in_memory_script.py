"""The usual script, as a peer: load OGB's binary files, symmetrise, multiply, save the targets.

python -m benchmarks.in_memory_script RAW OUT [--all-rows] [--hops N] [--label-hops N]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

FOLDS = 5


def main(raw: Path, out: Path, all_rows: bool, hops: int, label_hops: int) -> None:
    with np.load(raw / "raw" / "data.npz") as data:
        (sources, targets), features = data["edge_index"], data["node_feat"]
    nodes = len(features)
    splits = {path.name: np.loadtxt(path, np.int64) for path in raw.glob("split/*/*.csv.gz")}
    wanted = slice(None) if all_rows else np.sort(np.concatenate([*splits.values()]))

    ends = sources.astype(np.int32), targets.astype(np.int32)
    matrix = sparse.csr_array((np.ones(len(sources), np.float32), ends), shape=(nodes, nodes))
    matrix = matrix + matrix.T + sparse.eye_array(nodes, dtype=np.float32)
    indices, offsets = torch.from_numpy(matrix.indices), torch.from_numpy(matrix.indptr[:-1])

    def multiply(x: np.ndarray) -> np.ndarray:
        bag = torch.nn.functional.embedding_bag
        return bag(indices, torch.from_numpy(x), offsets, mode="sum").numpy()

    out.mkdir()
    for hop in range(hops + 1):
        features = multiply(features) if hop else features
        np.save(out / f"hop_{hop}.npy", features[wanted])
    if not label_hops:
        return

    # Each fold of the training nodes gets the labels of the others, and all other nodes get all.
    with np.load(raw / "raw" / "node-label.npz") as data:
        train, labels = splits["train.csv.gz"], np.nan_to_num(data["node_label"][:, 0]).astype(int)
    folds = np.full(nodes, FOLDS)
    folds[train] = np.random.default_rng(0).integers(FOLDS, size=len(train))
    saved = np.empty((label_hops, len(folds[wanted]), labels.max() + 2), np.float32)
    for fold in range(FOLDS + 1):
        known, columns = train[folds[train] != fold], np.zeros((nodes, saved.shape[2]), np.float32)
        columns[known, labels[known]] = columns[known, -1] = 1
        for hop in range(label_hops):
            columns = multiply(columns)
            saved[hop, folds[wanted] == fold] = columns[wanted][folds[wanted] == fold]
    np.save(out / "label_hops.npy", saved)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("raw", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--all-rows", action="store_true")
    parser.add_argument("--hops", type=int, default=3)
    parser.add_argument("--label-hops", type=int, default=0)
    main(**vars(parser.parse_args()))
