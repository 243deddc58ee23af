"""A label for every node, changed by passes over the CSR, each of which is kept when it ends.

A pass has two halves. Row blocks propose changes, in parallel, against labels that stay frozen.
Then one thread applies them in the order of the nodes. So the workers never change the result.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import stream_key
from pipeline.kernels.labels import Labels, count_sizes
from pipeline.stages.graph import Graph

CORE_SECONDS_PER_ENTRY_SCANNED = 6e-9
CORE_SECONDS_PER_NODE_UPDATED = 20e-9

Found = dict[str, Any]
# Gets a block's indptr, indices and first node, the labels, and the pass's key for random choices.
# Returns rows to store, and counts.
Scan = Callable[[Indices, Indices, int, Labels, np.uint64], tuple[Indices, Found]]
# Gets the labels and what the scan stored, or at first nothing. Returns new labels, and findings.
Update = Callable[..., tuple[Labels, Found]]


def count_labels(labels: Labels, most: int) -> Indices:
    sizes = np.zeros(most, np.int64 if labels.itemsize != 4 else labels.dtype)
    count_sizes(labels, sizes)
    return sizes


def part_dtype(parts: int) -> str:
    """The narrower the labels, the more of them are in cache."""
    return np.min_scalar_type(parts - 1).name


class Labelling:
    """The first step must be an update, which makes the labels.

    Only the labels of the last finished pass stay on disk, and they are read only when a later
    pass has work to do. So resuming goes straight to the first unfinished one.
    """

    def __init__(self, build: Build, graph: Graph, seed: int) -> None:
        self._build, self._graph, self._seed, self._passes = build, graph, seed, 0
        self._labels: list[StoredArray] = []
        self._scanned: list[StoredArray] = []  # What a scan has stored since they were made.
        # Labels and sizes, and a merge's four arrays more; a block, with the labels of a row.
        node_bytes = graph.nodes * graph.geometry.index_bytes
        self.memory = Memory(6 * node_bytes, graph.block_bytes + 2 * graph.csr.max_degree)

    @property
    def load(self) -> Callable[[], Labels]:
        """Reads the labels as they are now."""
        return partial(self._labels[0].read, 0)

    @property
    def scratch(self) -> list[StoredArray]:
        """All that has not been freed."""
        return [*self._labels, *self._scanned]

    def scan(
        self,
        title: str,
        scan: Scan,
        shape: tuple[int, int],
        expected_rows: int,
        guess: Mapping[str, int],
    ) -> Phases[Counter[str]]:
        """`shape` is the most that a block stores. Returns the sums of the blocks' counts."""
        self._passes += 1
        csr, labels, space = self._graph.csr, Shared(self.load), Workspace()
        seed, number = self._seed, self._passes
        layout = ArrayLayout.ragged(self._graph.geometry.index_dtype, len(csr.blocks), *shape)
        out = self._build.new_scratch(f"scan{number}", layout, expected_rows)
        self._scanned = [out]

        def scan_block(block: int) -> Receipt:
            key = np.uint64(stream_key(seed, number))
            rows, counts = scan(*csr.read(block, space), csr.row_starts[block], labels.get(), key)
            return Receipt(chunks=out.write(block, rows), found=counts)

        work = units(out.name, csr.blocks, scan_block)
        yield Phase(
            self._title(title),
            work,
            self.memory,
            writes=[out],
            guess=guess,
            core_seconds=csr.entries * CORE_SECONDS_PER_ENTRY_SCANNED,
        )
        found = [self._build.found(each.units[0]) for each in work]
        return Counter({name: sum(counts[name] for counts in found) for name in guess})

    def update(
        self,
        title: str,
        update: Update,
        dtype: str,
        guess: Mapping[str, Any],
        memory: Memory | None = None,
        core_seconds: float = 0,
    ) -> Phases[Found]:
        """Replace the labels, with some of this dtype."""
        nodes, before, scanned = self._graph.nodes, self._labels, self._scanned
        out = self._build.new_scratch(f"update{self._passes}", ArrayLayout.whole(dtype, nodes))

        def update_labels() -> Receipt:
            labels, found = update(*(array.read(0) for array in before), *scanned)
            return Receipt(chunks=out.write(0, labels), found=found)

        yield Phase(
            self._title(title),
            [unit(out.name, update_labels)],
            memory or self.memory,
            reads=scanned,
            writes=[out],
            frees=self.scratch,
            guess=guess,
            core_seconds=core_seconds + nodes * CORE_SECONDS_PER_NODE_UPDATED,
        )
        self._labels, self._scanned = [out], []
        return self._build.found(out.name)

    def _title(self, title: str) -> str:
        return f"pass {self._passes}, {title}" if self._passes else title
