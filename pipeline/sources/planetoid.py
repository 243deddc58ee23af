"""Planetoid's pickles, in which Cora, CiteSeer and PubMed are published. They are small."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.catalog import PLANETOID_ENDINGS as ENDINGS
from pipeline.sources.archives import Bytes
from pipeline.sources.base import ArrayTable, GraphShape, NamedFiles, RawGraph, Source
from pipeline.sources.folders import Folder
from pipeline.sources.numeric_csv import CsvTable
from pipeline.sources.pickles import SafeUnpickler, SparseMatrix, numbers, unpickling

VALID_NODES = 500
MAX_VALUES = 50_000_000  # PubMed's features, the largest, have 10 million.


def find_planetoid(folder: Folder) -> Source | None:
    files = (name.split(".", 2) for name in folder.names if name.startswith("ind."))
    graphs = sorted({words[1] for words in files if words[-1] in ENDINGS})
    if len(graphs) > 1:
        raise InputError(
            f"{folder.name} holds several datasets: {', '.join(graphs)}. Give each a folder."
        )
    names = [f"ind.{graph}.{ending}" for graph in graphs for ending in ENDINGS]
    return NamedFiles.find(folder, names, _open) if names else None


def _open(named: Mapping[str, Bytes]) -> RawGraph:
    files = {name.split(".", 2)[2]: file for name, file in named.items()}
    allx, ally, tx, ty, y = (_load(files[ending], _matrix) for ending in ENDINGS[:5])
    nodes, edges = _load(files["graph"], _edges)
    index = CsvTable(files["test.index"], columns=1)
    test = index.read(0, len(tx) + 1)[:, 0]
    if not (
        len(y) <= len(allx) == len(ally) <= nodes
        and len(test) == len(tx) == len(ty)
        and allx.shape[1] == tx.shape[1]
        and nodes * allx.shape[1] <= MAX_VALUES
        and np.isin(test, np.arange(len(allx), nodes)).all()
    ):
        raise InputError(f"The files beside {index.name} do not describe one graph.")

    # CiteSeer has nodes that are in neither matrix. They get zeros, and no label.
    features, labels = np.zeros((nodes, allx.shape[1]), np.float32), np.full(nodes, NO_LABEL)
    for rows, x, one_hot in ((np.arange(len(allx)), allx, ally), (test.astype(int), tx, ty)):
        features[rows] = x
        labels[rows] = np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), NO_LABEL)
    train, valid = np.split(np.arange(len(allx))[: len(y) + VALID_NODES], [len(y)])
    return RawGraph(
        GraphShape(nodes, len(edges), features.shape[1], len(train) + len(valid) + len(test)),
        ArrayTable.of(files["graph"].name, edges),
        [ArrayTable.of(files["allx"].name, features)],
        ArrayTable.of(files["ally"].name, labels),
        {
            Split.TRAIN: ArrayTable.of(files["y"].name, train),
            Split.VALID: ArrayTable.of(files["ally"].name, valid),
            Split.TEST: index,
        },
        counts_from=files["graph"].name,
        held_bytes=2 * features.nbytes + 8 * edges.nbytes,
    )


def _load(file: Bytes, convert: Callable[[Any], Any]) -> Any:
    with unpickling([file], f"{file.name} cannot be read as Planetoid's data"):
        return convert(SafeUnpickler(file).load())


def _matrix(loaded: Any) -> NDArray[Any]:
    if not isinstance(loaded, SparseMatrix):
        if (dense := numbers(loaded)).ndim != 2:
            raise ValueError("it is not a matrix")
        return dense
    rows, columns = map(int, loaded.shape)
    if rows * columns > MAX_VALUES or loaded.indptr[-1] - loaded.indptr[0] != len(loaded.data):
        raise ValueError(f"its matrix is inconsistent, or over the limit of {MAX_VALUES:,} values")
    dense = np.zeros((rows, columns), np.float32)
    np.add.at(dense, (np.arange(rows).repeat(np.diff(loaded.indptr)), loaded.indices), loaded.data)
    return dense


def _edges(neighbours: Any) -> tuple[int, NDArray[Any]]:
    if sum(map(len, neighbours.values())) > MAX_VALUES:
        raise ValueError(f"it is over the limit of {MAX_VALUES:,} edges")
    sources = numbers(list(neighbours)).repeat([len(others) for others in neighbours.values()])
    targets = np.concatenate([numbers(others) for others in neighbours.values()])
    return len(neighbours), np.stack([sources, targets], axis=1)
