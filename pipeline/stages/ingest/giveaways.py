"""Finds the columns that all but give the label away, as one that was filled in afterwards does.

Some training nodes are put in the order of a column's values. If each then has nearly the label of
the next, the column tells the label. That holds for classes and numbers, and needs no model.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split, has_label
from hopmill.columns import DIRECTIONS, Column, statistic_names
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Receipt
from pipeline.stages.ingested import Ingested

MOST_BLOCKS, MOST_VALUES = 4, 1 << 21
LEAST_ROWS, MOST_ROWS = 100, 8192
LEAST_CHANGES = 20  # Of the label from one node to the next, in a random order.
MOST_CHANGE_SHARE = 0.03  # Of those, in the order of a column that gives it away.


def find_giveaways(stored: Ingested) -> Receipt:
    features, labels = _training_sample(stored, stored.build.array("features"))
    shares = {}
    if len(labels) >= LEAST_ROWS and (by_chance := _change(labels)) >= LEAST_CHANGES:
        for name, values in _columns(stored, features):
            shares[name] = _change(labels[np.argsort(values, kind="stable")]) / by_chance
    found = {name: share for name, share in shares.items() if share <= MOST_CHANGE_SHARE}
    return Receipt(found={"giveaways": found})


def _change(labels: NDArray[Any]) -> float:
    """From each label to the next, in all. Numbers are ranks from 0 to 1."""
    if labels.dtype.kind == "f":
        return float(np.square(np.diff(labels)).sum())
    changes = (labels[1:] != labels[:-1]).reshape(len(labels) - 1, -1).any(axis=1).sum()
    return float(max(changes - 1, 0))  # Even a copy of the label changes once.


def _turns(classes: NDArray[Any]) -> NDArray[np.int64]:
    """How many of its class come before each. In that order, a rare class is all sampled."""
    classes = classes.astype(np.min_scalar_type(classes.max(initial=0)))  # Sorted by radix.
    order, turns = np.argsort(classes, kind="stable"), np.empty(len(classes), np.int64)
    sizes = np.bincount(classes)
    turns[order] = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return turns


def _columns(stored: Ingested, features: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each feature alone, but those of a column of categories together."""
    columns = [Column(**fields) for fields in stored.columns or []]
    by_name = {column.name: features[:, place] for place, column in enumerate(columns)}
    for words in (c.vocabulary for c in columns if c.vocabulary):
        if words.kind == "categorical":
            yield words.column, np.argmax([by_name.pop(name) for name in words.names], axis=0)
    yield from by_name.items()
    # A mark on an edge tells of the nodes at both its ends.
    for relation in stored.relations:
        for value in relation.values:
            ends = (statistic_names(relation.name, each, value) for each in DIRECTIONS)
            _, _, least, largest = (
                [by_name[name] for name in pair] for pair in zip(*ends, strict=True)
            )
            yield f"{relation.name}.{value}.min", np.minimum(*least)
            yield f"{relation.name}.{value}.max", np.maximum(*largest)


def _training_sample(stored: Ingested, array: StoredArray) -> tuple[NDArray[Any], NDArray[Any]]:
    """The features and labels of some labelled training nodes, in a random order."""
    generator, layout = np.random.default_rng(0), stored.labels.layout
    is_train = stored.split.read(0) == Split.TRAIN
    used = [b for b in range(array.layout.blocks) if is_train[slice(*array.layout.bounds(b))].any()]
    blocks = used[:: len(used) // MOST_BLOCKS + 1]
    most_rows = min(MOST_ROWS, max(MOST_VALUES // stored.shape.features, 2 * LEAST_ROWS))
    features, labels = [], []
    for block in blocks:
        start, stop = array.layout.bounds(block)
        holding = range(start // layout.block_rows, (stop - 1) // layout.block_rows + 1)
        its = np.concatenate([stored.labels.read(each) for each in holding])
        its = its[start % layout.block_rows :][: stop - start]
        rows = np.flatnonzero(is_train[start:stop] & has_label(its))
        rows = generator.permutation(rows)
        if its.ndim == 1 and not stored.is_regression:
            turns = _turns(its[rows])
            rows, turns = rows[turns < most_rows], turns[turns < most_rows]
            rows = rows[np.argsort(turns, kind="stable")]
        rows = rows[: most_rows // len(blocks)]
        features.append(array.read_joined(block)[rows])
        labels.append(its[rows])
    if not blocks:
        return np.empty(0), np.empty(0)
    joined = np.concatenate(labels)
    if stored.is_regression:
        joined = np.searchsorted(np.sort(joined), joined) / max(len(joined), 1)
    order = generator.permutation(len(joined))
    return np.concatenate(features)[order], joined[order]
