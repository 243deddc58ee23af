"""Trained trees: their scores, and what each input adds to those."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import lightgbm
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

LEAVES_AT_ONCE = 1 << 22  # Rows times trees.

Matrix = NDArray[np.float32]
Step = tuple[int, int, float]  # A leaf, an input on the way to it, and what that adds.


class Forest:
    """The sum of some boosters. Tree t of each adds to the score t modulo their number."""

    def __init__(self, texts: Sequence[str], scores: int) -> None:
        self._scores = scores
        self._boosters = [lightgbm.Booster(model_str=text) for text in texts]

    def scores(self, inputs: Matrix) -> Tensor:
        total = np.zeros((len(inputs), self._scores))
        for booster in self._boosters:
            total += _predict(booster, inputs, raw_score=True)
        return torch.from_numpy(total).float()

    def contributions(self, inputs: Matrix, direction: Matrix) -> Tensor:
        """To the sum of direction * scores, by Saabas's method.

        Each split on a row's path gives its input the change in the mean score of the training
        rows. It takes about as long as predicting, where Shapley values take a hundred times that.
        """
        total = np.zeros(inputs.shape, np.float32)
        for booster, (first_leaves, by_leaf) in zip(self._boosters, self._paths, strict=True):
            trees = len(first_leaves)
            for start in range(0, len(inputs), size := max(LEAVES_AT_ONCE // trees, 1)):
                rows = slice(start, start + size)
                leaves = _predict(booster, inputs[rows], pred_leaf=True) + first_leaves
                factors = direction[rows, np.arange(trees) % self._scores]
                starts = np.arange(0, leaves.size + 1, trees)
                shape = len(leaves), by_leaf.shape[0]
                reached = sparse.csr_array((factors.ravel(), leaves.ravel(), starts), shape)
                total[rows] += (reached @ by_leaf).toarray()
        return torch.from_numpy(total)

    @cached_property
    def _paths(self) -> list[tuple[NDArray[np.int64], sparse.csr_array]]:
        """For each booster, the number of each tree's first leaf; and (leaves, inputs)."""
        paths = []
        for booster in self._boosters:
            trees = booster.dump_model()["tree_info"]
            firsts = np.cumsum([0, *(tree["num_leaves"] for tree in trees)])
            steps = [
                (first + leaf, column, gain)
                for first, tree in zip(firsts.tolist(), trees, strict=False)
                for leaf, column, gain in _steps(tree["tree_structure"])
            ]
            leaves, columns, gains = np.array(steps).reshape(-1, 3).T
            places, shape = (
                (leaves.astype(int), columns.astype(int)),
                (firsts[-1], booster.num_feature()),
            )
            paths.append((firsts[:-1], sparse.csr_array((gains.astype(np.float32), places), shape)))
        return paths


def _predict(booster: lightgbm.Booster, inputs: Matrix, **options: Any) -> NDArray[Any]:
    found = booster.predict(inputs, num_threads=torch.get_num_threads(), verbosity=-1, **options)
    return np.asarray(found).reshape(len(inputs), -1)


def _steps(root: dict[str, Any]) -> Iterator[Step]:
    # Each leaf, with the splits above it. A loop, as a tree may be deeper than Python's stack.
    paths, waiting = [], [(root, tuple[dict[str, Any], ...]())] if "split_index" in root else []
    totals: dict[int, float] = {}
    while waiting:
        node, above = waiting.pop()
        if "split_index" in node:
            waiting += [(node[side], (*above, node)) for side in ("left_child", "right_child")]
            continue
        paths.append((node, above))
        for split in above:
            part = node["leaf_value"] * node["leaf_count"] / split["internal_count"]
            totals[split["split_index"]] = totals.get(split["split_index"], 0.0) + part
    for leaf, above in paths:
        means = [*(totals[split["split_index"]] for split in above), leaf["leaf_value"]]
        for split, before, after in zip(above, means, means[1:], strict=False):
            yield leaf["leaf_index"], split["split_feature"], after - before
