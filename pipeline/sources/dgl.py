"""The layouts of DGL's downloads: GraphSAINT's, and its own for Reddit and PPI.

GraphSAINT has a Reddit and a PPI too, which are other graphs. Its adj_train.npz is not read: that
holds the edges between training nodes, which the split implies.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import ijson
import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.base import ArrayTable, GraphShape, NamedFiles, RawGraph, Source, Table
from pipeline.sources.folders import Folder
from pipeline.sources.npy import NpyTable, SparseEdges, npz_members

GRAPHSAINT_FILES = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
ROLES = {Split.TRAIN: "tr", Split.VALID: "va", Split.TEST: "te"}

REDDIT_FILES = ("reddit_data.npz", "reddit_graph.npz")
PPI_SPLITS = {"train": Split.TRAIN, "valid": Split.VALID, "test": Split.TEST}
PPI_FILES = [
    f"{split}_{kind}" for split in PPI_SPLITS for kind in ("feats.npy", "labels.npy", "graph.json")
]


def find_graphsaint(folder: Folder) -> Source | None:
    is_here = {"adj_full.npz", "role.json"} & set(folder.names)
    return NamedFiles.find(folder, GRAPHSAINT_FILES, _open_graphsaint) if is_here else None


def _open_graphsaint(files: Mapping[str, Bytes]) -> RawGraph:
    edges, features = SparseEdges(files["adj_full.npz"]), NpyTable(files["feats.npy"])
    nodes, class_map, roles = edges.nodes, files["class_map.json"], files["role.json"]
    features.check_rows(nodes, edges.name)
    _, first_label = next(_json_items(class_map, "", pairs=True), (None, 0))
    columns = len(first_label) if isinstance(first_label, list) else 1
    members = {
        split: ArrayTable(f"{roles.name}[{key!r}]", 1, partial(_json_numbers, roles, f"{key}.item"))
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
    for key, label in _json_items(class_map, "", pairs=True):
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


def find_reddit(folder: Folder) -> Source | None:
    is_here = set(REDDIT_FILES) & set(folder.names)
    return NamedFiles.find(folder, REDDIT_FILES, _open_reddit) if is_here else None


def find_ppi(folder: Folder) -> Source | None:
    is_here = {f"{split}_graph.json" for split in PPI_SPLITS} & set(folder.names)
    return NamedFiles.find(folder, PPI_FILES, _open_ppi) if is_here else None


def _open_reddit(files: Mapping[str, Bytes]) -> RawGraph:
    edges = SparseEdges(files["reddit_graph.npz"])
    members = npz_members(files["reddit_data.npz"], ("feature", "label", "node_types"))
    # node_types numbers the splits just as `Split` does.
    features, labels, split = tables = [NpyTable(member) for member in members.values()]
    for table in tables:
        table.check_rows(edges.nodes, edges.name)
    return RawGraph(
        GraphShape(edges.nodes, edges.rows, features.columns, edges.nodes, labels.columns),
        edges,
        [features],
        labels,
        split,
        counts_from=edges.name,
        checks={key: member.check for key, member in (members | edges.members).items()},
        held_bytes=edges.held_bytes,
    )


def _open_ppi(files: Mapping[str, Bytes]) -> RawGraph:
    """Each split is a graph of its own, numbered from 0. Here they follow one another."""
    features = [NpyTable(files[f"{split}_feats.npy"]) for split in PPI_SPLITS]
    labels = [NpyTable(files[f"{split}_labels.npy"]) for split in PPI_SPLITS]
    sizes = [table.rows for table in features]
    for index in range(len(PPI_SPLITS)):
        labels[index].check_rows(sizes[index], features[index].name)
        for tables in (features, labels):
            if tables[index].columns != tables[0].columns:
                raise InputError(f"{tables[index].name} and {tables[0].name} differ in columns.")
    graphs = [files[f"{split}_graph.json"] for split in PPI_SPLITS]
    links = ArrayTable(graphs[0].name, 2, partial(_all_links, graphs, sizes))
    edges, nodes = links.values.get(), sum(sizes)
    return RawGraph(
        GraphShape(nodes, len(edges), features[0].columns, nodes, labels[0].columns),
        links,
        [_Stacked(features, sizes)],
        _Stacked(labels, sizes),
        ArrayTable("the files' names", 1, lambda: np.repeat(list(PPI_SPLITS.values()), sizes)),
        counts_from="the files of features",
        checks={name: file.check for name, file in files.items()},
        held_bytes=3 * edges.nbytes,
    )


def _all_links(graphs: Sequence[Bytes], sizes: Sequence[int]) -> NDArray[np.float64]:
    return np.vstack([_links(each, sizes[at]) + sum(sizes[:at]) for at, each in enumerate(graphs)])


def _links(graph: Bytes, nodes: int) -> NDArray[np.float64]:
    # NetworkX has written "edges" in place of "links" since its version 3.6.
    for key in ("links", "edges"):
        if len(sources := _json_numbers(graph, f"{key}.item.source")):
            break
    targets = _json_numbers(graph, f"{key}.item.target")
    if not len(sources) or len(sources) != len(targets):
        raise InputError(f"{graph.name} must have links, each with a source and a target.")
    links = np.stack([sources, targets], axis=1)
    if len(wrong := np.flatnonzero(~((links >= 0) & (links < nodes)).all(axis=1))):
        raise InputError(f"{graph.name}, link {wrong[0]}: an end is outside 0..{nodes - 1}.")
    return links


class _Stacked(Table):
    """Tables of known lengths, one below the other."""

    def __init__(self, tables: Sequence[Table], lengths: Sequence[int]) -> None:
        self.name, self.columns = tables[0].name, tables[0].columns
        self._tables, self._starts = tables, list(accumulate(lengths, initial=0))

    def read_bytes(self, rows: int) -> int:
        return 2 * max(table.read_bytes(rows) for table in self._tables)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        tables = zip(self._tables, self._starts, strict=False)
        return np.vstack([each.read(max(start - at, 0), max(stop - at, 0)) for each, at in tables])

    def stream(self, row: int) -> str | None:
        return self._tables[0].stream(0)

    def place(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        return self._tables[index].place(row - self._starts[index])


def _json_items(file: Bytes, prefix: str, pairs: bool = False) -> Iterator[Any]:
    """The values at an ijson prefix or, with `pairs`, the keys and values of the object there.

    They come one at a time: as Python objects they would be many times the size of the file.
    """
    try:
        with file.open() as stream:
            yield from (ijson.kvitems if pairs else ijson.items)(stream, prefix, use_float=True)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{file.name} is cut off, or is not JSON: {cause}") from error


def _json_numbers(file: Bytes, prefix: str) -> NDArray[np.float64]:
    try:
        return np.fromiter(_json_items(file, prefix), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{file.name} must have only numbers at {prefix}: {error}.") from error
