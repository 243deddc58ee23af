"""csr's middle pass: each block of edges as entries, grouped by the row block that they go to.

Any weights go along, as a second array in the same order.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ChunkRecord, StoredArray, ceil_div
from pipeline.engine.builds import Receipt
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels import csr as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.stored_csr import Direction

MAX_BINS = 1 << 16  # Counts of this many bins of rows stay in cache.
Entries = Sequence[NDArray[Any]]  # The entries themselves, and their weights if they have any.


@dataclass(frozen=True)
class Bins:
    """Consecutive rows, 2^bits to a bin. Blocks are cut only between bins."""

    out: bool  # An edge is an entry in its source's row.
    into: bool  # An edge is an entry in its target's row.
    bits: int
    count: int

    @classmethod
    def of(cls, nodes: int, direction: Direction) -> "Bins":
        bits = (ceil_div(nodes, MAX_BINS) - 1).bit_length()
        return cls(direction != "in", direction != "out", bits, ceil_div(nodes, 1 << bits))

    @property
    def entries_per_edge(self) -> int:
        return self.out + self.into

    def entries(self, edges: Indices) -> NDArray[np.int64]:
        counts = np.zeros(self.count, np.int64)
        kernels.count_entries(edges, self.out, self.into, self.bits, counts)
        return counts


@dataclass(frozen=True)
class Grouper:
    bins: Bins
    first_bins: NDArray[np.int64]  # Of each row block, and the end.
    edges: StoredArray
    weights: StoredArray | None
    space: Workspace = field(default_factory=Workspace)

    @property
    def dtypes(self) -> list[str]:
        """Of the arrays in its `Entries`."""
        return ["int64", "float32"] if self.weights else ["int64"]

    def empty(self, size: int, room: Workspace, most: int = 0) -> Entries:
        return [room.empty(f"entries of {dtype}", (size,), dtype, most) for dtype in self.dtypes]

    def group(
        self, edge_block: int, wanted: Sequence[int], room: Workspace
    ) -> tuple[Entries, list[int]]:
        """The entries of the wanted row blocks, and where each row block's start."""
        bins, first_bins = self.bins, self.first_bins
        pairs, blocks = self.edges.read(edge_block, space=self.space), len(first_bins) - 1
        is_wanted = np.isin(np.arange(blocks), wanted)
        sizes = np.add.reduceat(bins.entries(pairs), first_bins[:-1]) * is_wanted
        offsets = np.concatenate([[0], sizes.cumsum()])
        # The others all go to one spare place, which is quicker than to ask of each.
        entries, weights = self.empty(offsets[-1] + 1, room), None
        if self.weights:
            weights = self.weights.read(edge_block, space=self.space), entries[1]
        cursors = np.where(is_wanted, offsets[:-1], offsets[-1])
        block_of_bin = np.repeat(np.arange(blocks, dtype=np.int32), np.diff(first_bins))
        starts = first_bins << bins.bits
        kernels.scatter_entries(
            pairs,
            bins.out,
            bins.into,
            bins.bits,
            block_of_bin,
            starts,
            is_wanted,
            cursors,
            entries[0],
            weights,
        )
        return [each[:-1] for each in entries], offsets.tolist()


class Grouped(ABC):
    def __init__(self, grouper: Grouper) -> None:
        self._grouper = grouper

    def gather(self, block: int, room: Workspace, most: int) -> Entries:
        """What all the blocks of edges have for this row block."""
        every = map(self._offsets, range(self._grouper.edges.layout.blocks))
        ends = list(accumulate((each[block + 1] - each[block] for each in every), initial=0))
        entries = self._grouper.empty(ends[-1], room, most)
        for edge_block, (start, stop) in enumerate(pairwise(ends)):
            self._read(edge_block, block, [each[start:stop] for each in entries])
        return entries

    @abstractmethod
    def _read(self, edge_block: int, block: int, out: Entries) -> None: ...

    @abstractmethod
    def _offsets(self, edge_block: int) -> list[int]: ...


class StoredEntries(Grouped):
    """A chunk for each block of edges, with a segment for each row block."""

    def __init__(self, grouper: Grouper, buckets: Sequence[StoredArray]) -> None:
        super().__init__(grouper)
        self._buckets = buckets

    def fill(self, edge_block: int) -> Receipt:
        grouper = self._grouper
        every = range(len(grouper.first_bins) - 1)
        entries, offsets = grouper.group(edge_block, every, grouper.space)
        chunks: dict[str, ChunkRecord] = {}
        for array, values in zip(self._buckets, entries, strict=True):
            chunks |= array.write(edge_block, values, offsets=offsets)
        return Receipt(chunks=chunks)

    def _read(self, edge_block: int, block: int, out: Entries) -> None:
        for array, values in zip(self._buckets, out, strict=True):
            array.read(edge_block, segment=block, out=values)

    def _offsets(self, edge_block: int) -> list[int]:
        return self._buckets[0].offsets(edge_block)


class HeldEntries(Grouped):
    """Those of some row blocks, in memory."""

    def __init__(self, grouper: Grouper, blocks: Sequence[int]) -> None:
        super().__init__(grouper)
        self._blocks, self._held = blocks, Shared(dict[int, tuple[Entries, list[int]]])

    def fill(self, edge_block: int) -> list[Receipt]:
        self._held.get()[edge_block] = self._grouper.group(edge_block, self._blocks, Workspace())
        return []

    def _read(self, edge_block: int, block: int, out: Entries) -> None:
        entries, offsets = self._held.get()[edge_block]
        for held, values in zip(entries, out, strict=True):
            values[:] = held[offsets[block] : offsets[block + 1]]

    def _offsets(self, edge_block: int) -> list[int]:
        return self._held.get()[edge_block][1]
