"""Reddit and PPI as DGL publishes them. Both graphs differ from GraphSAINT's of the same names."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.base import GraphShape, RawGraph, Source
from pipeline.sources.combined import ArrayTable, Stacked
from pipeline.sources.folders import Folder
from pipeline.sources.json_stream import json_numbers
from pipeline.sources.named_files import NamedFiles
from pipeline.sources.npy import NpyTable, npz_members
from pipeline.sources.sparse_npz import SparseEdges

REDDIT_FILES = ("reddit_data.npz", "reddit_graph.npz")
PPI_SPLITS = {"train": Split.TRAIN, "valid": Split.VALID, "test": Split.TEST}
PPI_FILES = [
    f"{split}_{kind}" for split in PPI_SPLITS for kind in ("feats.npy", "labels.npy", "graph.json")
]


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
        [Stacked(features, sizes)],
        Stacked(labels, sizes),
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
        sources, targets = (
            json_numbers(graph, f"{key}.item.{end}") for end in ("source", "target")
        )
        if len(sources):
            break
    if not len(sources) or len(sources) != len(targets):
        raise InputError(f"{graph.name} must have links, each with a source and a target.")
    links = np.stack([sources, targets], axis=1)
    if len(wrong := np.flatnonzero(~((links >= 0) & (links < nodes)).all(axis=1))):
        raise InputError(f"{graph.name}, link {wrong[0]}: an end is outside 0..{nodes - 1}.")
    return links
