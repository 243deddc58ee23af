"""A graph in the published layouts, written by SciPy, NumPy, pickle and Zarr."""

import json
import pickle
from collections import defaultdict

import numpy as np
import zarr
from scipy import sparse

from tests.support.graphs import SPLITS


def _matrix(graph):
    return sparse.coo_matrix((np.ones(len(graph.edges)), graph.edges.T), (graph.nodes,) * 2)


def write_graphsaint(graph, folder, layout="csr"):
    folder.mkdir(parents=True, exist_ok=True)
    sparse.save_npz(folder / "adj_full.npz", _matrix(graph).asformat(layout))
    np.save(folder / "feats.npy", graph.features.astype(float))
    labels = graph.labels.astype(int).squeeze().tolist()
    backwards = {str(node): labels[node] for node in reversed(range(graph.nodes))}
    (folder / "class_map.json").write_text(json.dumps(backwards))
    roles = {name[:2]: nodes.tolist() for name, nodes in graph.splits.items()}
    (folder / "role.json").write_text(json.dumps(roles))
    return folder


def write_reddit(graph, folder):
    folder.mkdir(parents=True, exist_ok=True)
    sparse.save_npz(folder / "reddit_graph.npz", _matrix(graph))
    arrays = {"feature": graph.features, "label": graph.labels[:, 0].astype(int)}
    np.savez(folder / "reddit_data.npz", node_types=graph.split_codes, **arrays)
    return folder


def write_ppi(graphs, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split, graph in zip(SPLITS, graphs, strict=True):
        np.save(folder / f"{split}_feats.npy", graph.features)
        np.save(folder / f"{split}_labels.npy", graph.labels)
        links = [{"source": source, "target": target} for source, target in graph.edges.tolist()]
        nodes = [{"id": node} for node in range(graph.nodes)]
        (folder / f"{split}_graph.json").write_text(json.dumps({"nodes": nodes, "links": links}))
    return folder


def write_planetoid(graph, folder, name="toy"):
    """The test nodes must come last, and the training nodes first."""
    folder.mkdir(parents=True, exist_ok=True)
    test = graph.splits["test"]
    one_hot = (graph.labels == np.arange(3)).astype(np.int32)
    neighbours = defaultdict(list, {node: [] for node in range(graph.nodes)})
    for source, target in graph.edges.tolist():
        neighbours[source].append(target)
    for part, content in {
        "allx": sparse.csr_matrix(graph.features[: test.min()]),
        "ally": one_hot[: test.min()],
        "tx": sparse.csr_matrix(graph.features[test]),
        "ty": one_hot[test],
        "y": one_hot[graph.splits["train"]],
        "graph": neighbours,
    }.items():
        (folder / f"ind.{name}.{part}").write_bytes(pickle.dumps(content, protocol=2))
    np.savetxt(folder / f"ind.{name}.test.index", test, fmt="%d")
    return folder


def write_zarr(graph, folder, zarr_format=3, **feature_options):
    group = zarr.open_group(folder, mode="w", zarr_format=zarr_format)
    group.create_array("edge_index", data=graph.edges.T, chunks=(2, 64))
    group.create_array("node_feat", data=graph.features, **{"chunks": (16, 40)} | feature_options)
    group.create_array("node_label", data=graph.labels[:, 0])
    group.create_array("split", data=graph.split_codes)
    return folder
