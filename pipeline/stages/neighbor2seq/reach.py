"""Which rows each hop needs: hop l of L, only the nodes within L - l steps of a target."""

import math
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.cores import locked
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.csr import deepen, mark_neighbours
from pipeline.stages.graph import Graph
from pipeline.stages.targets import Targets

UNREACHED = np.iinfo(np.uint8).max
# In a smaller graph, a hop of every row is quicker than storing one step of the search.
LEAST_SEARCHED_BLOCKS = 2


class _Depths:
    """Each node's distance from a target, as far as the search has got."""

    def __init__(self, targets: Targets) -> None:
        self._values = np.where(targets.mask.get(), np.uint8(0), np.uint8(UNREACHED))
        self._steps, self._lock = 0, threading.Lock()

    def after(self, marks: Sequence[StoredArray]) -> NDArray[np.uint8]:
        with locked(self._lock):
            for step, array in enumerate(marks[self._steps :], self._steps + 1):
                deepen(array.read(0), step, self._values)
                self._steps = step
        return self._values


class Reach:
    """A breadth-first search from the targets. Each step stores a bit for each node it reaches."""

    def __init__(
        self, build: Build, graph: Graph, prefix: str, targets: Targets, hops: int
    ) -> None:
        self._graph, self._targets, self._hops = graph, targets, hops
        self._depths, self._groups = Shared(_Depths, targets), graph.csr.block_groups()
        layout = ArrayLayout.ragged("uint8", len(self._groups), size := ceil_div(graph.nodes, 8))
        # A build that has searched must go on so, as its checkpoints hold only the rows found.
        has_searched = f"{prefix}reach1" in build.record.arrays
        self._is_searched = has_searched or len(graph.csr.blocks) >= LEAST_SEARCHED_BLOCKS
        # Hop 1 reads every node's features, so the farthest step is not needed.
        steps = range(1, hops if self._is_searched and targets.total < graph.nodes else 0)
        self._found = [  # By each group of blocks.
            build.new_scratch(f"{prefix}reach{step}", layout, len(self._groups) * size)
            for step in steps
        ]
        whole = ArrayLayout.whole("uint8", size)
        self.marks = [build.new_scratch(f"{prefix}within{step}", whole) for step in steps]

    def phases(self, shared_bytes: int) -> Phases[None]:
        nodes = self._graph.nodes
        memory = Memory(3 * nodes + shared_bytes, nodes // 8 + self._graph.block_bytes)
        for step, (found, marks) in enumerate(zip(self._found, self.marks, strict=True), 1):
            work = units(found.name, range(len(self._groups)), partial(self._mark, step))
            title, earlier = f"finding the rows {step} from a target", self.marks[: step - 1]
            yield Phase(title, work, memory, reads=earlier, writes=[found])
            work = [unit(marks.name, partial(_join, found, marks))]
            yield Phase(title, work, memory, reads=[found], writes=[marks], frees=[found])

    def rows(self, hop: int, block: int) -> list[NDArray[np.int64]]:
        """The block's targets and, if another hop follows, the other rows that it will read."""
        depths = self._depths.get().after(self.marks)[self._graph.csr.rows(block)]
        if hop == self._hops:
            return [np.flatnonzero(depths == 0)]
        is_needed = (depths > 0) & (
            depths <= (self._hops - hop if self._is_searched else UNREACHED)
        )
        return [np.flatnonzero(depths == 0), np.flatnonzero(is_needed)]

    def targets_and_others(self, nodes: slice) -> list[NDArray[np.int64]]:
        """As `rows`, for hop 0, of which every row is read."""
        is_target = self._targets.mask.get()[nodes]
        return [np.flatnonzero(is_target), np.flatnonzero(~is_target)]

    def expected_rows(self, hop: int) -> list[float]:
        """How many of each in all, were the edges drawn at random."""
        # In a forecast the counts are guesses, and a difference of two may be negative.
        nodes, targets = self._graph.nodes, max(self._targets.total, 0)
        reached = float(targets)
        for _ in range(self._hops - hop):
            missed = math.exp(-reached / nodes * self._graph.csr.entries / nodes)
            reached = nodes - (nodes - targets) * missed
        others = (reached if self._is_searched else nodes) - targets
        return [targets, others][: 1 + (hop < self._hops)]

    def _mark(self, step: int, group: int) -> Receipt:
        csr, depths = self._graph.csr, self._depths.get().after(self.marks[: step - 1])
        marks, space = np.zeros(ceil_div(len(depths), 8), np.uint8), Workspace()
        for block in self._groups[group]:
            if len(frontier := np.flatnonzero(depths[csr.rows(block)] == step - 1)):
                mark_neighbours(*csr.read(block, space), frontier, marks)
        return Receipt(chunks=self._found[step - 1].write(group, marks))


def _join(found: StoredArray, marks: StoredArray) -> Receipt:
    return Receipt(chunks=marks.write(0, found.read_union()))
