"""csr's last pass: a row block's entries are sorted, merged and stored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ChunkRecord, StoredArray
from pipeline.engine.builds import Receipt
from pipeline.engine.shared import Workspace
from pipeline.kernels import csr as kernels
from pipeline.kernels.weights import DIGIT_BITS, add_repeats, sort_by_digit
from pipeline.stages.grouping import Entries, Grouped


@dataclass(frozen=True)
class SortedBlocks:
    row_starts: NDArray[np.int64]
    indptr: StoredArray
    indices: StoredArray
    weighted: tuple[StoredArray, ...] = ()  # The entries' weights, and each row's sum of them.

    @property
    def arrays(self) -> list[StoredArray]:
        return [self.indptr, self.indices, *self.weighted]

    def sort(self, space: Workspace, grouped: Grouped, block: int) -> Receipt:
        first, stop = self.row_starts[block : block + 2]
        most = self.indices.layout.block_rows
        gathered, nodes = grouped.gather(block, space, most), int(self.row_starts[-1])
        entries, *weights = sort_entries(gathered, int(stop - first), nodes, space, most)
        offsets = np.zeros(stop - first + 1, np.int64)
        columns = space.empty("columns", entries.shape, self.indices.layout.dtype, most)
        kernels.compress_entries(entries, offsets, columns)
        results = [offsets, columns[: offsets[-1]]]

        if weights:
            add_repeats(entries, weights[0], sums := np.zeros(stop - first))
            if np.isinf(sums).any():
                raise InputError(
                    f"The weights of the edges between node {first + sums.argmax()} and one of its "
                    "neighbours add up to more than float32 holds. Scale the weights down."
                )
            results += [weights[0][: offsets[-1]], sums]
        chunks: dict[str, ChunkRecord] = {}
        for array, values in zip(self.arrays, results, strict=True):
            chunks |= array.write(block, values)
        return Receipt(chunks=chunks, found={"max_degree": int(np.diff(offsets).max())})


def sort_entries(given: Entries, rows: int, nodes: int, space: Workspace, most: int) -> Entries:
    """The given arrays are overwritten. With weights, so is as much again of `space`."""
    if len(given) == 1:
        given[0].sort()
        return given
    spare: Entries = [space.empty(f"spare {a.dtype}", a.shape, a.dtype, most) for a in given]
    column_bits = (nodes - 1).bit_length()
    for shift in range(0, (rows - 1).bit_length() + column_bits, DIGIT_BITS):
        sort_by_digit(given[0], given[1], column_bits, shift, spare[0], spare[1])
        given, spare = spare, given
    return given
