"""GraphSAINT's layout, in which Flickr, Yelp, Reddit and PPI are published.

adj_train.npz is not read: it holds the edges between training nodes, which the split implies.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.base import GraphShape, RawGraph, Source
from pipeline.sources.combined import ArrayTable
from pipeline.sources.folders import Folder
from pipeline.sources.json_stream import json_items, json_numbers
from pipeline.sources.named_files import NamedFiles
from pipeline.sources.npy import NpyTable
from pipeline.sources.sparse_npz import SparseEdges

FILES = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
ROLES = {Split.TRAIN: "tr", Split.VALID: "va", Split.TEST: "te"}


def find_graphsaint(folder: Folder) -> Source | None:
    is_here = {"adj_full.npz", "role.json"} & set(folder.names)
    return NamedFiles.find(folder, FILES, _open) if is_here else None


def _open(files: Mapping[str, Bytes]) -> RawGraph:
    edges, features = SparseEdges(files["adj_full.npz"]), NpyTable(files["feats.npy"])
    nodes, class_map, roles = edges.nodes, files["class_map.json"], files["role.json"]
    features.check_rows(nodes, edges.name)
    _, first_label = next(json_items(class_map, "", pairs=True), (None, 0))
    columns = len(first_label) if isinstance(first_label, list) else 1
    members = {
        split: ArrayTable(f"{roles.name}[{key!r}]", 1, partial(json_numbers, roles, f"{key}.item"))
        for split, key in ROLES.items()
    }
    if not (targets := sum(len(table.values.get()) for table in members.values())):
        raise InputError(f"{roles.name} lists no node under tr, va or te.")
    return RawGraph(
        GraphShape(nodes, edges.rows, features.columns, targets, columns),
        edges,
        [features],
        ArrayTable(class_map.name, columns, partial(_labels, class_map, nodes, columns)),
        members,
        counts_from=edges.name,
        checks={key: file.check for key, file in {**files, **edges.members}.items()},
        held_bytes=edges.held_bytes + nodes * (columns + 8) + 8 * targets,
    )


def _labels(class_map: Bytes, nodes: int, columns: int) -> NDArray[Any]:
    labels = np.full((nodes, columns), NO_LABEL, np.int8 if columns > 1 else np.float64)
    for key, label in json_items(class_map, "", pairs=True):
        if not (key.isdecimal() and int(key) < nodes):
            raise InputError(f"{class_map.name}: {key!r} is not a node from 0 to {nodes - 1}.")
        values = label if isinstance(label, list) else [label]
        try:
            labels[int(key)] = values
            is_exact = label is None or labels[int(key)].tolist() == values
        except (TypeError, ValueError, OverflowError):
            is_exact = False
        if not is_exact:
            wanted = f"a list of {columns} zeros and ones" if columns > 1 else "a number"
            raise InputError(f"{class_map.name}: the label of node {key} must be {wanted}.")
    return labels
