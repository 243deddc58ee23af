"""Each node's split: from lists of nodes, from a column, or made from the ids."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_FOLD, Split
from hopmill.errors import InputError
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Receipt
from pipeline.sources.base import RawGraph, Table
from pipeline.stages.ingest.blocks import known_nodes
from pipeline.stages.ingest.hashed import FOR_SPLIT, draws
from pipeline.stages.ingest.settings import IngestSettings

BLOCK_ROWS = 1 << 18
Codes = NDArray[np.int8]


def split_bytes(graph: RawGraph, nodes: int) -> int:
    given = graph.split
    tables = given.values() if isinstance(given, Mapping) else filter(None, [given])
    rows = min(BLOCK_ROWS, nodes + 1)
    return 2 * nodes + max((table.read_bytes(rows) for table in tables), default=0) + 100 * rows


def write_split(graph: RawGraph, settings: IngestSettings, array: StoredArray) -> Receipt:
    codes, made = read_split(graph, settings)
    sizes = {split.name.lower(): int(np.count_nonzero(codes == split)) for split in list(Split)[1:]}
    return Receipt(chunks=array.write(0, codes), found=sizes | {"made": made})


def write_folds(graph: RawGraph, array: StoredArray) -> Receipt:
    assert graph.carried is not None
    folds = np.full(graph.shape.nodes, NO_FOLD, np.int8)
    for start in range(0, graph.shape.predicted_nodes, BLOCK_ROWS):
        values = graph.carried.table.read(start, start + BLOCK_ROWS)[:, 0]
        folds[start : start + len(values)] = np.nan_to_num(values, nan=NO_FOLD)
    return Receipt(chunks=array.write(0, folds))


def read_split(graph: RawGraph, settings: IngestSettings) -> tuple[Codes, str | None]:
    """Each node's split, and which splits had to be made up: all, valid or none."""
    of_all = np.zeros(graph.shape.nodes, np.int8)
    codes, made = of_all[: graph.shape.predicted_nodes], None
    if isinstance(graph.split, Mapping):
        _fill_from_lists(graph.split, codes)
    elif graph.split is None:
        codes[:], made = Split.TRAIN, "all"
        _draw(graph, codes, settings.seed, settings.valid_share, settings.test_share)
    else:
        _fill_from_column(graph.split, codes)
        lacks_valid = (codes == Split.TRAIN).any() and not (codes == Split.VALID).any()
        if graph.labels and lacks_valid and not graph.carried:
            share, made = settings.valid_share / (1 - settings.test_share), "valid"
            _draw(graph, codes, settings.seed, share, 0)
    return of_all, made


def _fill_from_lists(lists: Mapping[Split, Table], codes: Codes) -> None:
    for split, table in lists.items():
        start = 0
        while len(values := table.read(start, start + BLOCK_ROWS)):
            nodes = known_nodes(table, start, values, len(codes))[:, 0].astype(int)
            repeated = np.ones(len(nodes), bool)
            repeated[np.unique(nodes, return_index=True)[1]] = False
            if (repeated := repeated | (codes[nodes] != Split.NONE)).any():
                node = nodes[row := int(repeated.argmax())]
                other = lists[Split(codes[node] or split)]
                raise InputError(
                    f"{table.place(start + row)}: node {node} is already in {other.name}. "
                    "Splits must not overlap, and must list a node only once."
                )
            codes[nodes] = split
            start += len(nodes)
            if len(nodes) < BLOCK_ROWS:
                break


def _fill_from_column(table: Table, codes: Codes) -> None:
    if table.columns != 1:
        raise InputError(f"{table.name} must have one column, and has {table.columns}.")
    for start in range(0, len(codes), BLOCK_ROWS):
        values = np.nan_to_num(table.read(start, start + BLOCK_ROWS)[:, 0])
        if not (is_code := np.isin(values, list(Split))).all():
            row = int(is_code.argmin())
            raise InputError(
                f"{table.place(start + row)}: the split is {values[row]:g}, and must be 0 for "
                "none, 1 for train, 2 for valid or 3 for test."
            )
        codes[start : start + BLOCK_ROWS] = values


def _draw(graph: RawGraph, codes: Codes, seed: int, valid: float, test: float) -> None:
    """Move these shares of the training nodes to the other splits."""
    for start in range(0, len(codes), BLOCK_ROWS):
        block = codes[start : start + BLOCK_ROWS]
        drawn = draws(graph, start, start + len(block), seed, FOR_SPLIT)[:, 0]
        is_train = block == Split.TRAIN
        block[is_train & (drawn < test + valid)] = Split.VALID
        block[is_train & (drawn < test)] = Split.TEST
