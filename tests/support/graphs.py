"""Small graphs in memory, written as raw files by NumPy and read back by pandas."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REAL_GRAPHS = Path(__file__).parents[3] / "shared" / "data" / "ogb-layout"
SPLITS = ("train", "valid", "test")


@dataclass
class Graph:
    edges: np.ndarray  # (edges, 2)
    features: np.ndarray
    labels: np.ndarray  # (nodes, columns)
    splits: dict

    @property
    def nodes(self):
        return len(self.features)

    @property
    def split_codes(self):
        codes = np.zeros(self.nodes, int)
        for code, name in enumerate(SPLITS, start=1):
            codes[self.splits[name]] = code
        return codes

    def write_csv(self, folder):
        for name, values in {
            "edge": self.edges,
            "node-feat": self.features,
            "node-label": self.labels,
            "num-node-list": [self.nodes],
            "num-edge-list": [len(self.edges)],
        }.items():
            _save_text(folder / "raw" / f"{name}.csv.gz", values)
        return self._write_splits(folder)

    def write_binary(self, folder, order="C", compressed=True):
        (folder / "raw").mkdir(parents=True, exist_ok=True)
        save = np.savez_compressed if compressed else np.savez
        save(
            folder / "raw" / "data.npz",
            edge_index=np.asarray(self.edges.T, order=order),
            node_feat=np.asarray(self.features, order=order),
            num_nodes_list=[self.nodes],
            num_edges_list=[len(self.edges)],
        )
        save(folder / "raw" / "node-label.npz", node_label=np.asarray(self.labels, order=order))
        return self._write_splits(folder)

    def _write_splits(self, folder):
        for name, nodes in self.splits.items():
            _save_text(folder / "split" / "random" / f"{name}.csv.gz", nodes)
        return folder


def _save_text(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, values, fmt="%.17g", delimiter=",")


def edit_text(path, change):
    path.write_bytes(gzip.compress(change(gzip.decompress(path.read_bytes()))))


def set_line(path, line_number, text):
    def change(content):
        lines = content.split(b"\n")
        lines[line_number - 1] = text.encode()
        return b"\n".join(lines)

    edit_text(path, change)


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    path.write_bytes(content)


def random_graph(seed, nodes=120, edges=400, features=40, classes=3, targets=30):
    rng = np.random.default_rng(seed)
    return Graph(
        rng.integers(nodes, size=(edges, 2)),
        rng.standard_normal((nodes, features), np.float32),
        rng.permutation(np.arange(nodes) % classes)[:, None].astype(float),
        dict(zip(SPLITS, np.array_split(rng.permutation(nodes)[:targets], 3), strict=True)),
    )


def tiny_graph(edges, features):
    """Every node is a target."""
    nodes = len(features)
    graph = random_graph(0, nodes, 0, targets=nodes)
    graph.edges = np.array(edges, int).reshape(-1, 2)
    graph.features = np.asarray(features).reshape(nodes, -1)
    return graph


def real_folder(name):
    if not (REAL_GRAPHS / name).is_dir():
        pytest.skip(f"the real graphs are not in {REAL_GRAPHS}")
    return REAL_GRAPHS / name


def read_csv_graph(folder):
    def read(pattern):
        return pd.read_csv(next(folder.glob(pattern)), header=None).to_numpy()

    return Graph(
        read("raw/edge.csv.gz"),
        read("raw/node-feat.csv.gz").astype(np.float32),
        read("raw/node-label.csv.gz"),
        {name: read(f"split/*/{name}.csv.gz")[:, 0] for name in SPLITS},
    )


def paths_graph(classes, paths=50, length=60, seed=0):
    """Each path's class is marked in the features of its first node, and nowhere else."""
    graph = random_graph(seed, nodes=paths * length, targets=paths * length)
    nodes = np.arange(graph.nodes).reshape(paths, length)
    graph.edges = np.stack([nodes[:, :-1].ravel(), nodes[:, 1:].ravel()], axis=1)
    graph.labels = (np.arange(paths) % classes).repeat(length)[:, None]
    graph.features = np.zeros((graph.nodes, classes))
    graph.features[nodes[:, 0], graph.labels[nodes[:, 0], 0]] = 1
    return graph
