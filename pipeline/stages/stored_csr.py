"""How later stages read what csr has built."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.builds import Build
from pipeline.engine.workspace import Workspace
from pipeline.kernels.csr import Indices

MAX_BLOCK_GROUPS = 16


@dataclass(frozen=True)
class StoredCsr:
    """A finished build. Block b holds rows `row_starts[b]` to `row_starts[b + 1]`."""

    indptr: StoredArray  # Each block's own, from 0.
    indices: StoredArray
    row_starts: list[int]
    entry_starts: list[int]

    @classmethod
    def of(cls, build: Build) -> "StoredCsr":
        facts = build.outcome.facts
        arrays = build.array("indptr"), build.array("indices")
        return cls(*arrays, facts["row_starts"], facts["entry_starts"])

    @property
    def blocks(self) -> range:
        return range(len(self.row_starts) - 1)

    def rows(self, block: int) -> slice:
        return slice(self.row_starts[block], self.row_starts[block + 1])

    def read(self, block: int, space: Workspace | None = None) -> tuple[NDArray[np.int64], Indices]:
        return self.indptr.read(block), self.indices.read(block, space=space)

    def block_groups(self) -> list[range]:
        """The blocks in a few runs, for passes whose units write much, whatever they read."""
        size = ceil_div(len(self.blocks), MAX_BLOCK_GROUPS)
        return [self.blocks[first:][:size] for first in self.blocks[::size]]

    def degrees(self, block: int) -> NDArray[np.int64]:
        return np.diff(self.indptr.read(block))
