"""How later stages read what csr has built, and the setting that decides it."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.settings import Settings
from pipeline.config import Config
from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.shared import Workspace
from pipeline.engine.stage import Result
from pipeline.kernels.csr import Indices
from pipeline.stages.ingest.settings import IngestSettings

MAX_BLOCK_GROUPS = 16
Direction = Literal["undirected", "in", "out"]


class CsrSettings(Settings):
    direction: Direction = Field(
        description="Which nodes count as a node's neighbours: those at the other end of any of "
        "its edges (`undirected`), of its incoming edges (`in`), or of its outgoing edges (`out`)."
    )


def configured_direction(config: Config) -> Direction:
    """When each stored edge stands for both directions, all three directions are one."""
    is_undirected = config.section("ingest", IngestSettings).undirected_edges
    return "undirected" if is_undirected else config.section("csr", CsrSettings).direction


class StoredCsr(Result, frozen=True):
    """Block b holds rows `row_starts[b]` to `row_starts[b + 1]`, and has an indptr of its own."""

    direction: Direction
    entries: int
    self_loops: int  # Edges that were left out, as were the next.
    repeated_edges: int
    max_degree: int
    row_starts: list[int]
    entry_starts: list[int]

    @property
    def indptr(self) -> StoredArray:
        return self.build.array("indptr")

    @property
    def indices(self) -> StoredArray:
        return self.build.array("indices")

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.build.record.arrays

    @property
    def weights(self) -> StoredArray:
        """One for each of `indices`, if it is weighted."""
        return self.build.array("weights")

    @property
    def blocks(self) -> range:
        return range(len(self.row_starts) - 1)

    @cached_property
    def largest_block(self) -> tuple[int, int]:
        """The most rows, and the most entries."""
        return int(np.diff(self.row_starts).max()), int(np.diff(self.entry_starts).max())

    def rows(self, block: int) -> slice:
        return slice(self.row_starts[block], self.row_starts[block + 1])

    def read(self, block: int, space: Workspace | None = None) -> tuple[NDArray[np.int64], Indices]:
        return self.indptr.read(block), self.indices.read(block, space=space)

    def block_groups(self) -> list[range]:
        """The blocks in a few groups, for a pass whose units write much, whatever they read."""
        size = ceil_div(len(self.blocks), MAX_BLOCK_GROUPS)
        return [self.blocks[first:][:size] for first in self.blocks[::size]]

    def degrees(self, block: int) -> NDArray[np.int64]:
        return np.diff(self.indptr.read(block))

    def row_sums(self, block: int) -> NDArray[np.float64]:
        """The weighted degrees."""
        if self.is_weighted:
            return self.build.array("row_sums").read(block)
        return self.degrees(block).astype(np.float64)


class UnweightedResult(Result, frozen=True):
    """Of a stage that takes each of the CSR's entries for 1."""

    ignored_weights: bool = False  # The graph had some.

    def with_weights_note(self, summary: str) -> str:
        return f"{summary} The edges' weights are ignored." if self.ignored_weights else summary
