"""Some of a graph's nodes, such as those that get a row in a bundle."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from pipeline.engine.arrays import ArrayLayout, StoredArray, put_columns
from pipeline.engine.bundle_files import Blocks, BundleArray
from pipeline.engine.shared import Shared
from pipeline.stages.ingested import Ingested

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Targets:
    total: int
    mask: Shared[Mask]  # Of all the graph's nodes.

    @classmethod
    def of(
        cls,
        ingested: Ingested,
        splits: Collection[Split] | None = None,
        with_other_types: bool = False,
    ) -> "Targets":
        """The nodes of the predicted type that are in these splits. With None, every node."""
        shape = ingested.shape
        total = sum(map(ingested.nodes_in, splits or ())) + with_other_types * shape.other_nodes
        if splits is None or total == shape.nodes:
            return cls(shape.nodes, Shared(lambda: np.broadcast_to(True, shape.nodes)))
        return cls(
            total, Shared(_is_in, ingested.split, splits, shape.predicted_nodes, with_other_types)
        )

    def cut_at(self, row_starts: Sequence[int]) -> Blocks:
        """How many there are in each block of nodes."""

        def count() -> list[int]:
            return [int(np.count_nonzero(self.mask.get()[a:b])) for a, b in pairwise(row_starts)]

        return Blocks(len(row_starts) - 1, self.total, Shared(count))

    def cut_as(self, layout: ArrayLayout) -> Blocks:
        return self.cut_at([*range(0, layout.rows, layout.block_rows), layout.rows])

    def rows_of(self, array: StoredArray) -> BundleArray:
        """The targets' rows of an array that has a row for each node."""
        layout = array.layout

        def produce(block: int) -> Iterator[NDArray[Any]]:
            mask = self.mask.get()[slice(*layout.bounds(block))]
            out = np.empty((np.count_nonzero(mask), layout.columns or 1), layout.dtype)
            filled: Counter[int] = Counter()
            for rows, column, values in array.tiles(block) if len(out) else ():
                kept = values.compress(mask[rows], axis=0)
                put_columns(kept, out[filled[column] :][: len(kept)], column)
                filled[column] += len(kept)
            yield out

        row_shape = () if layout.columns is None else (layout.columns,)
        return BundleArray.of(layout.dtype, row_shape, self.cut_as(layout), produce, [array])


def _is_in(split: StoredArray, wanted: Collection[Split], predicted: int, others: bool) -> Mask:
    """In place, since np.isin would take several bytes a node."""
    codes = split.read(0).view(np.uint8)
    np.right_shift(np.uint8(sum(1 << each for each in wanted)), codes, out=codes)
    codes &= 1
    codes[predicted:] = others
    return codes.view(bool)
