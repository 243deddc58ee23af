"""csr's last pass: a row block's entries are sorted, merged and stored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ChunkRecord, StoredArray
from pipeline.engine.builds import Receipt
from pipeline.engine.shared import Workspace
from pipeline.kernels import csr as kernels
from pipeline.kernels.weights import add_repeats
from pipeline.stages.grouping import Grouped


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
        entries, *weights = grouped.gather(block, space, most)
        order = entries.argsort() if weights else None
        entries.sort()  # It is as quick as to take them in that order, and needs no copy.
        offsets = np.zeros(stop - first + 1, np.int64)
        columns = space.empty("columns", entries.shape, self.indices.layout.dtype, most)
        kernels.compress_entries(entries, offsets, columns)
        results = [offsets, columns[: offsets[-1]]]

        if order is not None:
            merged = space.empty("merged", (offsets[-1],), np.float32, most)
            add_repeats(entries, order, weights[0], merged, sums := np.zeros(stop - first))
            if np.isinf(sums).any():
                raise InputError(
                    f"The weights of the edges between node {first + sums.argmax()} and one of its "
                    "neighbours add up to more than float32 holds. Scale the weights down."
                )
            results += [merged, sums]
        chunks: dict[str, ChunkRecord] = {}
        for array, values in zip(self.arrays, results, strict=True):
            chunks |= array.write(block, values)
        return Receipt(chunks=chunks, found={"max_degree": int(np.diff(offsets).max())})
