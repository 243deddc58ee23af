"""Trained trees: their scores, and what each input adds to those.

LightGBM takes one row through one tree at a time, and waits on each branch. Here the rows that
reach a node are a set of bits, so a split is one AND for 64 rows, and only LightGBM's text is read.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hopmill.half import FLOAT32_MAX

if TYPE_CHECKING:
    from scipy import sparse

# For one thread, so that its work stays in the cache. A path is one row's, in one tree.
TESTS_AT_ONCE, TREES_AT_ONCE, LEAVES_AT_ONCE, PATHS_AT_ONCE = 128, 128, 1 << 16, 1 << 17
# Of LightGBM's decision_type.
DEFAULT_IS_LEFT, HAS_SEEN_NAN = 2, 8
NEAR_ZERO = np.float32(1e-35)  # LightGBM reads a value of at most this size as 0.

Matrix = NDArray[np.float32]
Bits = NDArray[np.uint8]  # Along the last axis, one for each row.
Tree = dict[str, str]  # Its lines in LightGBM's text, by their keys.


class Tests(NamedTuple):
    """A row goes left if its value in the column is at most the limit."""

    columns: NDArray[np.int64]
    limits: Matrix
    nan_is_left: NDArray[np.bool_]


class Forest:
    """The sum of some boosters. Tree t of each adds to the score t modulo their number.

    Its arrays are (trees, splits) or (trees, leaves), padded to the largest tree. A split comes
    before its children. Child c is split c, or leaf ~c if it is negative, so an axis that holds the
    splits and then the leaves backwards can be indexed by it.
    """

    def __init__(self, texts: Sequence[str], scores: int) -> None:
        self._scores, self._trees = scores, [tree for text in texts for tree in _trees_in(text)]
        self._leaves = max([2, *(int(tree["num_leaves"]) for tree in self._trees)])
        self._values = self._table("leaf_value", self._leaves, 0.0)
        self._first_leaves = np.arange(0, self._values.size, self._leaves)
        splits = self._leaves - 1
        self._columns = self._table("split_feature", splits, 0)
        # A padding split leads to a spare place, between the splits and the leaves.
        self._children = [self._table(f"{s}_child", splits, splits) for s in ("left", "right")]

        # Many splits ask the same, as their thresholds are the edges of a few bins.
        limits = self._table("threshold", splits, 0.0)
        kinds = self._table("decision_type", splits, 0)
        nan_is_left = np.where(kinds & HAS_SEEN_NAN, kinds & DEFAULT_IS_LEFT > 0, limits >= 0)
        limits = _rounded_down(limits)
        keys = (self._columns << 32 | limits.view(np.uint32)) << 1 | nan_is_left
        _, firsts, test_of = np.unique(keys, return_index=True, return_inverse=True)
        self._tests = Tests(
            self._columns.take(firsts), limits.take(firsts), nan_is_left.take(firsts)
        )
        self._test_of = test_of.reshape(keys.shape)

    def scores(self, inputs: Matrix) -> Tensor:
        passes = self._passes(inputs)

        def part(trees: slice) -> NDArray[np.float64]:
            leaves = self._reached(passes, trees, len(inputs))
            values = self._values.take(leaves + self._first_leaves[trees, None])
            return np.asarray(values.reshape(-1, self._scores, len(inputs)).sum(axis=0))

        total = sum(self._by_group(part), np.zeros((self._scores, len(inputs))))
        return torch.from_numpy(np.ascontiguousarray(total.T, np.float32))

    def contributions(self, inputs: Matrix, direction: Matrix) -> Tensor:
        """To the sum of direction * scores, by Saabas's method.

        Each split on a row's path gives its input the change in the mean score of the training
        rows. It takes a few times as long as predicting, and Shapley values hundreds of times.
        """
        from scipy import sparse

        total, trees = np.zeros(inputs.shape, np.float32), len(self._trees)
        if not trees:
            return torch.from_numpy(total)
        by_leaf, passes = self._by_leaf, self._passes(inputs)
        groups = self._by_group(lambda group: self._reached(passes, group, len(inputs)))
        leaves, firsts = np.concatenate([*groups]), self._first_leaves.astype(np.int32)

        def fill(rows: slice) -> None:
            places = np.add(leaves[:, rows].T, firsts, order="C")
            factors = np.tile(direction[rows], trees // self._scores)
            starts = np.arange(0, places.size + 1, trees, dtype=np.int32)
            shape = len(places), by_leaf.shape[0]
            reached = sparse.csr_array((factors.ravel(), places.ravel(), starts), shape)
            total[rows, : by_leaf.shape[1]] = (reached @ by_leaf).toarray()

        list(_in_threads(fill, _slices(len(inputs), max(PATHS_AT_ONCE // trees, 1))))
        return torch.from_numpy(total)

    def _passes(self, inputs: Matrix) -> Bits:
        """For each test, the rows that it sends left."""
        by_column, has_nan = np.ascontiguousarray(inputs.T), np.isnan(inputs).any()
        columns, limits, nan_is_left = self._tests
        passes = np.empty((len(columns), -(-len(inputs) // 8)), np.uint8)

        def fill(some: slice) -> None:
            values = by_column[columns[some]]
            is_left = values <= limits[some, None]
            if has_nan:
                is_left |= np.isnan(values) & nan_is_left[some, None]
            passes[some] = np.packbits(is_left, axis=1)

        list(_in_threads(fill, _slices(len(passes), TESTS_AT_ONCE)))
        return passes

    def _reached(self, passes: Bits, trees: slice, rows: int) -> NDArray[Any]:
        """(trees, rows): the leaf that each row ends in."""
        tests, left, right = (each[trees] for each in (self._test_of, *self._children))
        each = np.arange(len(tests))
        at = np.zeros((2 * self._leaves, len(tests), passes.shape[1]), np.uint8)
        at[0] = 0xFF  # In a tree with no split they reach no leaf, which counts as leaf 0.
        for split in range(self._leaves - 1):
            at[left[:, split], each] = go_left = at[split] & passes[tests[:, split]]
            at[right[:, split], each] = at[split] ^ go_left

        # A binary digit of a row's leaf is 1 if the row is in any leaf that has that digit.
        numbers = np.zeros((len(tests), rows), np.min_scalar_type(self._leaves - 1))
        for digit in reversed(range((self._leaves - 1).bit_length())):
            leaves = np.flatnonzero(np.arange(self._leaves) >> digit & 1)
            numbers += numbers
            numbers += np.unpackbits(np.bitwise_or.reduce(at[~leaves]), axis=1, count=rows)
        return numbers

    def _by_group(self, work: Callable[[slice], Any]) -> Iterator[Any]:
        """A group is some whole rounds."""
        rounds = max(min(TREES_AT_ONCE, LEAVES_AT_ONCE // self._leaves) // self._scores, 1)
        return _in_threads(work, _slices(len(self._trees), rounds * self._scores))

    @cached_property
    def _by_leaf(self) -> "sparse.csr_array":
        """What each input adds on the way to each leaf: (leaves, inputs up to the last in use)."""
        from scipy import sparse

        counts, spare = self._table("leaf_count", self._leaves, 0), self._leaves - 1
        # By node: the training rows that reach it, the sum of their scores, and its parent.
        before = (0, 0), (self._leaves, 0)
        rows, sums = (np.pad(x[:, ::-1], before) for x in (counts, counts * self._values))
        parents, each = np.full(rows.shape, spare), np.arange(len(rows))
        for split in reversed(range(spare)):
            for children in (side[:, split] for side in self._children):
                rows[:, split] += rows[each, children]
                sums[:, split] += sums[each, children]
                parents[each, children] = split
        means = sums / np.maximum(rows, 1)

        # From all the leaves up to their roots, a split at a time.
        steps, (trees, leaves) = [], np.indices(counts.shape).reshape(2, -1)
        nodes = ~leaves
        while len(nodes):
            has_parent = parents[trees, nodes] != spare
            trees, leaves, nodes = trees[has_parent], leaves[has_parent], nodes[has_parent]
            above = parents[trees, nodes]
            gains = (means[trees, nodes] - means[trees, above]).astype(np.float32)
            places = self._first_leaves[trees] + leaves, self._columns[trees, above]
            steps.append((gains, *(place.astype(np.int32) for place in places)))
            nodes = above
        gains, leaves, columns = map(np.concatenate, zip(*steps, strict=True))
        return sparse.csr_array((gains, (leaves, columns)), (counts.size, self._columns.max() + 1))

    def _table(self, key: str, width: int, padding: float) -> NDArray[Any]:
        """That line of each tree, in the padding's type."""
        table = np.full((len(self._trees), width), padding)
        for row, tree in zip(table, self._trees, strict=True):
            values = tree[key].split()
            row[: len(values)] = [*map(type(padding), values)]
        return table


def _trees_in(text: str) -> Iterator[Tree]:
    for block in text.partition("\nend of trees")[0].split("\nTree=")[1:]:
        yield dict(line.partition("=")[::2] for line in block.splitlines())


def _rounded_down(limits: NDArray[np.float64]) -> Matrix:
    """As float32, such that every float32 value goes the way that it does in LightGBM."""
    nearest = limits.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
    is_above = (nearest > limits) | (nearest == -NEAR_ZERO)
    return np.where(is_above, np.nextafter(nearest, -np.inf), nearest)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _in_threads(work: Callable[[slice], Any], pieces: list[slice]) -> Iterator[Any]:
    """The results, in order. NumPy lets other threads run while it works."""
    if (threads := min(torch.get_num_threads(), len(pieces))) < 2:
        yield from map(work, pieces)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, pieces)
