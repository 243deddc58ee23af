"""What a node gets from a seeded hash of its id, and so keeps in the next export."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import random_feature_names
from pipeline.kernels.ids import Hashes, fill_uniform, hash_ids
from pipeline.sources.base import Table

_SPLIT, _FEATURES, _SAMPLE = range(3)
SAMPLE_PIECE_ROWS = 1 << 14  # So few that their hashes stay out of the budget.

IdHashes = Callable[[int, int], Hashes]  # Of nodes start to stop.


def number_hashes(start: int, stop: int) -> Hashes:
    """For nodes that have no ids: their numbers, written in digits, stand for them."""
    digits = np.arange(start, stop).astype("S")
    offsets = np.concatenate([[0], np.strings.str_len(digits).cumsum()]).astype(np.int32)
    text, hashes = digits.view(np.uint8), np.empty((len(digits), 2), np.uint64)
    hash_ids(offsets, text[text > 0], False, hashes)
    return hashes


def split_draws(hashes: Hashes, seed: int) -> NDArray[np.float32]:
    return _draws(hashes, seed, _SPLIT)


def sampled_nodes(id_hashes: IdHashes, start: int, stop: int, share: float) -> NDArray[np.bool_]:
    """Which of these nodes are in a sample of about that share of all."""
    pieces = pairwise([*range(start, stop, SAMPLE_PIECE_ROWS), stop])
    return np.concatenate([_draws(id_hashes(*piece), 0, _SAMPLE) < share for piece in pieces])


def _draws(hashes: Hashes, seed: int, stream: int) -> NDArray[np.float32]:
    draws = np.empty((len(hashes), 1), np.float32)
    fill_uniform(hashes, seed, stream, draws)
    return draws[:, 0]


class RandomFeatures(Table):
    """Uniform, with a mean of 0 and a variance of 1."""

    name = "the random features"

    def __init__(self, id_hashes: IdHashes, nodes: int, columns: int, seed: int) -> None:
        self._id_hashes, self._nodes, self.columns, self._seed = id_hashes, nodes, columns, seed
        self.names = random_feature_names(seed, columns)

    def read_bytes(self, rows: int) -> int:
        return rows * (4 * self.columns + 100)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        hashes = self._id_hashes(start, min(stop, self._nodes))
        values = np.empty((len(hashes), self.columns), np.float32)
        fill_uniform(hashes, self._seed, _FEATURES, values)
        values -= np.float32(0.5)
        values *= np.float32(12**0.5)
        return values
