"""A label for every node, changed by passes over the CSR, each of which is kept when it ends."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels import partition as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.graph import Graph

CORE_SECONDS_PER_ENTRY_SCANNED = 10e-9

Counts = dict[str, int]
# Gets the labels, their sizes and, after a scan, what that wrote. Changes the labels in place.
Update = Callable[..., Counts]
# Gets a block's indptr, indices and first node, and the labels and sizes. Returns rows and counts.
Scan = Callable[[Indices, Indices, int, Indices, Indices], tuple[Indices, Counts]]


def count_labels(labels: Indices, most: int) -> Indices:
    sizes = np.zeros(most, labels.dtype)
    kernels.count_sizes(labels, sizes)
    return sizes


class Labelling:
    """Starts with each node's own number as its label.

    Only the labels of the last finished pass stay on disk, and they are read only when a later
    pass has work to do. So resuming goes straight to the first unfinished one.
    """

    def __init__(self, build: Build, graph: Graph) -> None:
        self._build, self._graph, self._dtype = build, graph, graph.geometry.index_dtype
        self._passes, self._label_count = 0, graph.nodes
        self._scanned: list[StoredArray] = []  # What the last scan wrote, if there has been one.
        self.stored: list[StoredArray] = []  # The labels, once they have been changed.
        # Labels and sizes, and a merge's four arrays more; a block, with its table of counts.
        node_bytes = graph.nodes * graph.geometry.index_bytes
        self.memory = Memory(6 * node_bytes, graph.block_bytes + 64 * graph.csr.max_degree)

    @property
    def load(self) -> Callable[[], tuple[Indices, Indices]]:
        """Reads the labels as they are now, and counts the nodes that have each."""
        return partial(_load, self.stored, self._graph.nodes, self._dtype, self._label_count)

    def scan(
        self, title: str, scan: Scan, columns: int, most_rows: int, expected_rows: int
    ) -> Phases[int]:
        """A pass that changes no label. Returns the number of cut edges that it found."""
        self._passes += 1
        csr, loaded, space = self._graph.csr, Shared(self.load), Workspace()
        layout = ArrayLayout.ragged(self._dtype, len(csr.blocks), most_rows, columns)
        out = self._build.new_scratch(f"pass{self._passes}", layout, expected_rows)
        self._scanned = [out]

        def scan_block(block: int) -> Receipt:
            rows, counts = scan(*csr.read(block, space), csr.row_starts[block], *loaded.get())
            return Receipt(chunks=out.write(block, rows), found=counts)

        work = units(out.name, csr.blocks, scan_block)
        seconds = csr.entries * CORE_SECONDS_PER_ENTRY_SCANNED
        yield Phase(self._title(title), work, self.memory, writes=[out], core_seconds=seconds)
        return sum(self._build.found(each.units[0]).get("cut", 0) for each in work)

    def update(
        self,
        title: str,
        update: Update,
        guess: Mapping[str, int],
        memory: Memory | None = None,
        core_seconds: float = 0,
    ) -> Phases[Counts]:
        """Change the labels by what the last scan wrote. `update` may find a new label_count."""
        load, scanned = self.load, self._scanned
        layout = ArrayLayout.whole(self._dtype, self._graph.nodes)
        out = self._build.new_scratch(f"labels{self._passes}", layout)

        def update_labels() -> Receipt:
            labels, sizes = load()
            counts = update(labels, sizes, *scanned)
            return Receipt(chunks=out.write(0, labels), found=counts)

        yield Phase(
            self._title(title),
            [unit(out.name, update_labels)],
            memory or self.memory,
            reads=scanned,
            writes=[out],
            frees=[*self.stored, *scanned],
            guess=guess,
            core_seconds=core_seconds,
        )
        counts = self._build.found(out.name)
        self.stored, self._label_count = [out], counts.get("label_count", self._label_count)
        return counts

    def cut(self) -> Phases[int]:
        """The number of edges whose ends differ in label."""
        return self.scan("measuring the cut", partial(scan_cut, 1.0, 0, 0), 2, 0, 0)

    def _title(self, title: str) -> str:
        return f"pass {self._passes}, {title}"


def _load(
    stored: list[StoredArray], nodes: int, dtype: str, label_count: int
) -> tuple[Indices, Indices]:
    labels = stored[0].read(0) if stored else np.arange(nodes, dtype=dtype)
    return labels, count_labels(labels, label_count)


def scan_cut(
    share: float,
    seed: int,
    most_pairs: int,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Indices,
    _sizes: Indices,
) -> tuple[Indices, Counts]:
    pairs = np.empty((min(most_pairs, len(indices)), 2), labels.dtype)
    found = kernels.cut_edges(indptr, indices, first_node, labels, share, seed, pairs)
    return pairs[:found], {"cut": found}
