"""The nodes of a user's own tables: the rows of the node table, or the ids in the edges."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.stage import Phase, Task
from pipeline.kernels.ids import Hashes
from pipeline.sources.tables.cells import id_cells
from pipeline.sources.tables.numbers import MISSING
from pipeline.sources.tables.roles import Columns
from pipeline.sources.tables.rows import Rows
from pipeline.stages.ingest.hashed import number_hashes
from pipeline.stages.ingest.id_index import IdIndex, hashes_of, index_bytes
from pipeline.stages.ingest.stored_text import StoredText

IDS = "ids"
NUMBERED_BLOCK_ROWS = 1 << 18
NO_IDS = ("", "\\N")  # The second is how databases export a null.


def endpoints(edges: Columns, rows: Rows) -> pa.Array:
    """Each row's source and then its target."""
    both = pa.concat_arrays([id_cells(rows, end) for end in edges.ends])
    return both.take(np.arange(len(both)).reshape(2, -1).T.ravel())


def _first_rounded(ids: pa.Array) -> str | None:
    """A long number as a spreadsheet saves it, such as 4.00012E+15."""
    likely = ids.filter(pc.match_substring(ids, "+"))
    found = likely.filter(pc.match_substring_regex(likely, r"^\d(\.\d{1,10})?[eE]\+[1-9]\d$"))
    return str(found[0].as_py()) if len(found) else None


def _rounded_error(place: str, id_: str) -> InputError:
    return InputError(f"{place}: the id {show(id_)} has been rounded. Export the ids as text.")


class Nodes(ABC):
    """The index is built when a unit first needs it, so a resumed run may never build it."""

    count: int
    ids: StoredText | None
    origin: str  # For messages.

    def __init__(self) -> None:
        self._index: IdIndex | None = None
        self._lock = threading.Lock()

    def find(self, ids: pa.Array) -> NDArray[np.int64]:
        return self.index().find(ids)

    def hashes(self, start: int, stop: int) -> Hashes:
        return self.index().hashes[start:stop]

    def name(self, node: int) -> str:
        return show(self.ids.cell(node)) if self.ids else str(node)

    def index(self) -> IdIndex:
        with self._lock:
            if self._index is None:
                self._index = self._load()
            return self._index

    @abstractmethod
    def _load(self) -> IdIndex: ...


class ListedNodes(Nodes):
    """Node i is row i of a table. Without a column of ids, its id is i."""

    def __init__(self, columns: Columns, ids: StoredText | None) -> None:
        super().__init__()
        self._table, self.count, self.ids = columns.table, columns.table.rows, ids
        numbered = f", whose rows are the nodes 0 to {self.count - 1}"
        self.origin = columns.path + ("" if ids else numbered)

    def check(self, unit: str) -> Receipt:
        self.index()
        if self.ids and self.ids.cell(self.count - 1).lower().rstrip("s:") in (
            "total",
            "grand total",
        ):
            raise InputError(
                f"{self._table.place(self.count - 1)}: the last row looks like a spreadsheet's "
                "totals. Remove it or, if it is a node, move it up."
            )
        return Receipt(unit=unit)

    def _load(self) -> IdIndex:
        index = IdIndex(self.count, as_whole=False)
        if self.ids is None:
            for start in range(0, self.count, NUMBERED_BLOCK_ROWS):
                index.add(number_hashes(start, min(start + NUMBERED_BLOCK_ROWS, self.count)))
            return index
        for first, ids in self.ids.read_rows(0, self.count):
            if (row := pc.index(ids, "").as_py()) >= 0:
                raise InputError(f"{self._table.place(first + row)}: the id is empty.")
            if (rounded := _first_rounded(ids)) is not None:
                raise _rounded_error(
                    self._table.place(first + pc.index(ids, rounded).as_py()), rounded
                )
            if not (is_new := index.add(hashes_of(ids, as_whole=False))).all():
                row = int(is_new.argmin())
                earlier = int(index.find(ids[row : row + 1])[0])
                raise InputError(
                    f"{self._table.place(first + row)}: the id {show(ids[row].as_py())} is a "
                    f"duplicate of that in {self._table.place(earlier)}. A node has one row."
                )
        return index


class EdgeNodes(Nodes):
    """The ids in the edges, numbered as they first appear. So the units run in order."""

    origin = "the edges"

    def __init__(self, edges: Columns, build: Build, block_rows: int, budget: Budget) -> None:
        super().__init__()
        self._edges, self._build, self._block_rows, self._budget = edges, build, block_rows, budget
        blocks = ceil_div(edges.table.rows, block_rows)
        self.ids = self._ids = StoredText.declare(build, IDS, blocks, 2 * block_rows)
        self._growing, self._next_block = IdIndex(0, as_whole=True), 0

    def phases(self, task_bytes: int) -> Generator[Phase, None, None]:
        tasks = [
            replace(Task.single(f"{IDS}-{block}", self._collect, block, task_bytes), stream=IDS)
            for block in self._ids.blocks
        ]
        yield Phase("finding the nodes", tasks, Memory(task_bytes=task_bytes))
        self._growing, self._next_block = IdIndex(0, as_whole=True), 0
        self.count = self._build.total("new_nodes")

    def _collect(self, unit: str, block: int, task_bytes: int) -> Receipt:
        if block < self._next_block:  # A unit may be run again.
            self._growing, self._next_block = IdIndex(0, as_whole=True), 0
        for earlier in range(self._next_block, block):  # Those that were finished elsewhere.
            self._add(self._ids.read(earlier), task_bytes)
        start, found = block * self._block_rows, []
        for rows in self._edges.table.read(start, start + self._block_rows, self._edges.ends):
            ids = endpoints(self._edges, rows)
            # What is left out here is no node, and so an unknown endpoint.
            present = ids.filter(pc.invert(pc.is_in(ids, pa.array(NO_IDS))))
            found.append(new := present.filter(self._add(present, task_bytes)))
            if (rounded := _first_rounded(new)) is not None:
                raise _rounded_error(rows.place(pc.index(ids, rounded).as_py() // 2), rounded)
        self._next_block, new = block + 1, pa.concat_arrays(found)
        chunks = self._ids.write(block, new, self._edges.show(self._edges.ends))
        null_like = new.filter(pc.is_in(pc.ascii_lower(new), pa.array(MISSING))).to_pylist()
        result = {"new_nodes": len(new), "null_like": null_like}
        return Receipt(unit=unit, chunks=chunks, result=result)

    def _add(self, ids: pa.Array, task_bytes: int) -> NDArray[np.bool_]:
        index = self._growing
        if (needed := index.count + len(ids)) > len(index.hashes):
            both_bytes = index_bytes(len(index.hashes)) + index_bytes(capacity := 3 * needed // 2)
            self._budget.workers_for(Memory(both_bytes, task_bytes))  # Raises if it cannot fit.
            index = self._growing = index.enlarged(capacity)
        return index.add(hashes_of(ids, as_whole=True))

    def _load(self) -> IdIndex:
        index = IdIndex(self.count, as_whole=True)
        for _, ids in self._ids.read_rows(0, self.count):
            index.add(hashes_of(ids, as_whole=True))
        return index
