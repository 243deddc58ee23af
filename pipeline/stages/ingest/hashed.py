"""What a node gets from a seeded hash of its id, and so keeps in the next export."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.ids import Hashes, fill_uniform, hash_ids
from pipeline.sources.base import RawGraph, Table

FOR_SPLIT, FOR_FEATURES, FOR_SAMPLE = range(3)  # Each use draws numbers of its own.
PIECE_IDS = 1 << 14  # So few that their hashes stay out of the budget.


def number_hashes(start: int, stop: int) -> Iterator[Hashes]:
    """For nodes that have no ids: their numbers, written in digits, stand for them."""
    for first in range(start, stop, PIECE_IDS):
        digits = np.arange(first, min(first + PIECE_IDS, stop)).astype("S")
        offsets = np.concatenate([[0], np.strings.str_len(digits).cumsum()]).astype(np.int32)
        text, hashes = digits.view(np.uint8), np.empty((len(digits), 2), np.uint64)
        hash_ids(offsets, text[text > 0], False, hashes)
        yield hashes


def draws(
    graph: RawGraph, start: int, stop: int, seed: int, use: int, columns: int = 1
) -> NDArray[np.float32]:
    """Uniform numbers from 0 to 1 for these nodes, (nodes, columns)."""
    values, filled = np.empty((stop - start, columns), np.float32), 0
    for hashes in (graph.id_hashes or number_hashes)(start, stop):
        fill_uniform(hashes, seed, use, values[filled : filled + len(hashes)])
        filled += len(hashes)
    return values


def in_sample(graph: RawGraph, start: int, stop: int, share: float) -> NDArray[np.bool_]:
    """Which of these nodes are in a sample of about this share of all."""
    if 0 < share < 1:
        return draws(graph, start, stop, 0, FOR_SAMPLE)[:, 0] < share
    return np.full(stop - start, bool(share))


class RandomFeatures(Table):
    """Uniform, with a mean of 0 and a variance of 1."""

    name = "the random features"

    def __init__(self, graph: RawGraph, columns: int, seed: int) -> None:
        self._graph, self.columns, self._seed = graph, columns, seed

    def read_bytes(self, rows: int) -> int:
        return rows * (4 * self.columns + 100)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        stop = min(stop, self._graph.shape.nodes)
        values = draws(self._graph, start, stop, self._seed, FOR_FEATURES, self.columns)
        values -= np.float32(0.5)
        values *= np.float32(12**0.5)
        return values
