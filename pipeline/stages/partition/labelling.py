"""A label for every node, changed by passes over the CSR, each of which is kept when it ends."""

from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np

from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.stage import Phase, Task
from pipeline.engine.workspace import Workspace
from pipeline.kernels import partition as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.undirected import GraphSize

Result = dict[str, int]
Step = Generator[Phase, None, Result]
# Gets the labels, their sizes and, after a pass, what it wrote. Changes the labels in place.
Update = Callable[..., Result]
# Gets a block's indptr, indices and first node, and the labels and sizes. Returns rows and counts.
Scan = Callable[[Indices, Indices, int, Indices, Indices], tuple[Indices, Result]]


def pass_memory(size: GraphSize) -> Memory:
    """Labels and sizes; then a block with its table of counts, or a merge's four arrays more."""
    node_bytes = size.nodes * size.geometry.index_bytes
    block_bytes = size.block_bytes + 64 * size.max_degree
    return Memory(shared_bytes=6 * node_bytes, task_bytes=block_bytes)


def count_labels(labels: Indices, most: int) -> Indices:
    sizes = np.zeros(most, labels.dtype)
    kernels.count_sizes(labels, sizes)
    return sizes


class Labelling:
    """Starts with each node's own number as its label.

    Only the labels of the last finished step stay on disk, and they are read only when a later
    step has work to do. So resuming goes straight to the first unfinished pass.
    """

    def __init__(self, build: Build, csr: StoredCsr, size: GraphSize) -> None:
        self._build, self._csr, self._size = build, csr, size
        self._dtype = size.geometry.index_dtype
        self._steps = 0
        self._stored: str | None = None
        self._label_count = size.nodes
        self._loaded: tuple[Indices, Indices] | None = None

    def scan(self, title: str, scan: Scan, columns: int, most_rows: int) -> Step:
        """A pass that changes no label. Returns the sums of its blocks' counts."""
        self._steps += 1
        name, blocks = self._scan_name, self._csr.blocks
        self._build.declare(
            {name: ArrayLayout.ragged(self._dtype, len(blocks), most_rows, columns)}
        )
        space = Workspace()
        tasks = [Task.single(f"{name}-{b}", self._scan_block, scan, name, b, space) for b in blocks]
        yield self._phase(title, tasks, pass_memory(self._size))
        results = [self._build.receipts[f"{name}-{block}"].result for block in blocks]
        return {key: sum(result[key] for result in results) for key in results[0]}

    def update(self, title: str, update: Update, memory: Memory | None = None) -> Step:
        """Change the labels by what the last pass wrote. Its result may give a new label_count."""
        name = f"labels{self._steps}"
        scanned = [self._build.array(self._scan_name)] if self._steps else []
        self._build.declare({name: ArrayLayout.whole(self._dtype, self._size.nodes)})
        task = Task.single(name, self._update, update, scanned)
        yield self._phase(title, [task], memory or pass_memory(self._size), scanned)
        self._build.free(filter(None, [self._stored, *(array.path.name for array in scanned)]))
        result = self._build.receipts[name].result
        self._stored, self._label_count = name, result.get("label_count", self._label_count)
        return result

    def cut(self) -> Generator[Phase, None, int]:
        """The number of edges whose ends differ in label."""
        counts = yield from self.scan("measuring the cut", partial(scan_cut, 1.0, 0, 0), 2, 0)
        return counts["cut"]

    def read(self) -> Indices:
        if self._stored is None:
            return np.arange(self._size.nodes, dtype=self._dtype)
        return self._build.array(self._stored).read(0)

    def free(self) -> None:
        self._loaded = None
        self._build.free(filter(None, [self._stored]))

    @property
    def _scan_name(self) -> str:
        return f"pass{self._steps}"

    def _phase(
        self, title: str, tasks: list[Task], memory: Memory, reads: Sequence[StoredArray] = ()
    ) -> Phase:
        return Phase(f"pass {self._steps}, {title}", tasks, memory, reads, [self._load])

    def _load(self) -> None:
        # Read back for each phase: that is cheap beside a pass, and is all that resuming needs.
        self._loaded = None
        labels = self.read()
        self._loaded = labels, count_labels(labels, self._label_count)

    def _scan_block(
        self, unit: str, scan: Scan, name: str, block: int, space: Workspace
    ) -> Receipt:
        assert self._loaded is not None
        rows, result = scan(
            *self._csr.read(block, space), self._csr.row_starts[block], *self._loaded
        )
        return Receipt(unit=unit, chunks=self._build.array(name).write(block, rows), result=result)

    def _update(self, unit: str, update: Update, scanned: list[StoredArray]) -> Receipt:
        assert self._loaded is not None
        labels, sizes = self._loaded
        result = update(labels, sizes, *scanned)
        return Receipt(unit=unit, chunks=self._build.array(unit).write(0, labels), result=result)


def scan_cut(
    share: float,
    seed: int,
    most_pairs: int,
    indptr: Indices,
    indices: Indices,
    first_node: int,
    labels: Indices,
    _sizes: Indices,
) -> tuple[Indices, Result]:
    pairs = np.empty((min(most_pairs, len(indices)), 2), labels.dtype)
    found = kernels.cut_edges(indptr, indices, first_node, labels, share, seed, pairs)
    return pairs[:found], {"cut": found}
