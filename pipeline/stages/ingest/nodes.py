"""The nodes of a user's own tables: the rows of the node table, or the ids in the edges."""

from collections.abc import Iterator
from copy import copy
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
from pipeline.engine.phases import Phase, Phases, units
from pipeline.engine.shared import Shared
from pipeline.kernels.ids import ABSENT, Hashes, hash_ids, move_nodes, number_ids
from pipeline.sources.tables.cells import (
    are_missing,
    id_cells,
    is_integer_id,
    matches,
    may_hold,
    text_buffers,
)
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns
from pipeline.stages.ingest.hashed import PIECE_IDS
from pipeline.stages.ingest.stored_text import IDS, StoredText

MAX_LOAD = 0.65
NO_IDS = ("", "\\N")  # The second is how databases export a null.
TARGET_PREFIX = "target:"  # Keeps a bipartite graph's two kinds of nodes apart.


def hashes_of(ids: pa.Array, as_whole: bool) -> Hashes:
    hashes = np.empty((len(ids), 2), np.uint64)
    hash_ids(*text_buffers(ids), as_whole, hashes)
    return hashes


def index_bytes(nodes: int) -> int:
    return 16 * (int(nodes / MAX_LOAD) + 2)


class IdIndex:
    """From ids to node numbers. Memory holds 25 bytes a node, however long the ids are."""

    def __init__(self, capacity: int, as_whole: bool) -> None:
        """With `as_whole`, 2746.0 and 2746 are one id."""
        self.count, self.capacity, self._as_whole = 0, capacity, as_whole
        self._slots = np.zeros((index_bytes(capacity) // 16, 2), np.uint64)

    def add(self, ids: pa.Array) -> NDArray[np.bool_]:
        """Give the next numbers to the ids that are new, and say which those are."""
        assert self.count + len(ids) <= self.capacity
        nodes, before = np.empty(len(ids), np.int64), self.count
        self.count = number_ids(hashes_of(ids, self._as_whole), self._slots, before, nodes)
        # An id is new where the largest number so far rises.
        return np.diff(np.maximum.accumulate(np.append(before - 1, nodes))) > 0

    def enlarge(self, capacity: int) -> None:
        old, self._slots = self._slots, IdIndex(capacity, self._as_whole)._slots
        move_nodes(old, self._slots)
        self.capacity = capacity

    def find(self, ids: pa.Array) -> NDArray[np.int64]:
        """Each id's node, or ABSENT. An id as it is written comes before any other reading."""
        nodes = self._find(ids, self._as_whole)
        if len(absent := np.flatnonzero(nodes == ABSENT)):
            others = ids.take(absent)
            # Either the ids or the node table may have been through floats.
            with_point = pc.replace_substring_regex(others, r"^(0|-?[1-9][0-9]{0,14})$", r"\1.0")
            nodes[absent] = np.maximum(self._find(others, True), self._find(with_point, False))
        return nodes

    def _find(self, ids: pa.Array, as_whole: bool) -> NDArray[np.int64]:
        nodes = np.empty(len(ids), np.int64)
        number_ids(hashes_of(ids, as_whole), self._slots, ABSENT, nodes)
        return nodes


def endpoints(edges: Columns, rows: Piece) -> list[pa.Array]:
    sources, targets = (id_cells(rows, cells) for cells in rows.columns(edges.ends))
    if edges.spec.bipartite:
        if edges.spec.whole_ids:
            targets = pc.replace_substring_regex(targets, r"\.0+$", "")
        prefixed = pc.binary_join_element_wise(TARGET_PREFIX, targets, "")
        targets = pc.if_else(pc.is_in(targets, pa.array(NO_IDS)), targets, prefixed)
    return [sources, targets]


class Nodes:
    """The index is built when a unit first needs it, so a resumed run may never build it."""

    def __init__(
        self, count: int, ids: StoredText | None, listing: Columns | None, as_whole: bool = False
    ) -> None:
        """Without `ids`, node i has the id i. Without a `listing`, the edges give the nodes."""
        self.count, self.ids, self.listing, self._as_whole = count, ids, listing, as_whole
        self.is_numbered = listing is not None and listing.id is None
        # A copy builds it, as a reference back to this object would keep the index in memory.
        self.index = Shared(copy(self)._build_index)

    @property
    def origin(self) -> str:
        """For messages."""
        if self.listing is None:
            return "the edges"
        if not self.is_numbered:
            return self.listing.path
        first, last = self.id_of(0), self.id_of(self.count - 1)
        return f"{self.listing.path}, whose rows are the nodes {first} to {last}"

    def find(self, ids: pa.Array) -> NDArray[np.int64]:
        return self.index.get().find(ids)

    def hashes(self, start: int, stop: int) -> Iterator[Hashes]:
        for _, ids in self.pieces(start, stop):
            for first in range(0, len(ids), PIECE_IDS):
                yield hashes_of(ids[first : first + PIECE_IDS], self._as_whole)

    def id_of(self, node: int) -> str:
        return self.ids.cell(node) if self.ids else str(node)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, pa.Array]]:
        """These nodes' ids, each piece with its first node."""
        stop = self.count if stop is None else stop
        if self.ids:
            return self.ids.read_rows(start, stop)
        starts = range(start, stop, PIECE_IDS)
        return ((at, numbered_ids(at, min(at + PIECE_IDS, stop))) for at in starts)

    def _build_index(self) -> IdIndex:
        index = IdIndex(self.count, self._as_whole)
        for first, ids in self.pieces():
            if not (is_new := index.add(ids)).all():
                raise self._duplicate(index, first + int(is_new.argmin()))
        return index

    def _duplicate(self, index: IdIndex, node: int) -> InputError:
        assert self.listing is not None
        id_, place = self.id_of(node), self.listing.table.place
        return InputError(
            f"{place(node)}: the id {show(id_)} is a duplicate of that in "
            f"{place(int(index.find(pa.array([id_]))[0]))}. A node has one row."
        )


def numbered_ids(start: int, stop: int) -> pa.Array:
    return pa.array(np.arange(start, stop)).cast(pa.string())


class EdgeIds:
    """The ids in the edges, numbered as they first appear. So the units run in order."""

    def __init__(
        self, edges: Columns, build: Build, block_rows: int, budget: Budget, work_bytes: int
    ) -> None:
        self._edges, self._build, self._block_rows = edges, build, block_rows
        self._budget, self._work_bytes = budget, work_bytes
        blocks, self._as_whole = ceil_div(edges.table.rows, block_rows), bool(edges.spec.whole_ids)
        self._ids = StoredText.new(build, IDS, blocks, 2 * block_rows)
        self._growing, self._next_block = IdIndex(0, self._as_whole), 0

    def phases(self) -> Phases[Nodes]:
        work = [replace(each, stream=IDS) for each in units(IDS, self._ids.blocks, self._collect)]
        yield Phase("finding the nodes", work, Memory(0, self._work_bytes), writes=self._ids.arrays)
        return Nodes(self._build.total("new_nodes"), self._ids, None, self._as_whole)

    def _collect(self, block: int) -> Receipt:
        if block < self._next_block:  # A unit may be run again.
            self._growing, self._next_block = IdIndex(0, self._as_whole), 0
        for earlier in range(self._next_block, block):  # Those that were finished elsewhere.
            self._add(self._ids.read(earlier))
        start, found, with_point = block * self._block_rows, [], 0
        text_ids = bool(self._edges.spec.separator or self._edges.spec.bipartite)
        ends = self._edges.ends
        for rows in self._edges.table.read(start, start + self._block_rows, ends):
            text_ids = text_ids or not all(is_integer_id(c.type) for c in rows.columns(ends))
            both = pa.concat_arrays(endpoints(self._edges, rows))
            ids = both.take(np.arange(len(both)).reshape(2, -1).T.ravel())  # Source, target, ...
            # What is left out here is no node, and so an unknown endpoint.
            present = ids.filter(pc.invert(pc.is_in(ids, pa.array(NO_IDS))))
            if self._as_whole and may_hold(present, b"NnA?"):  # Among numbers, NULL is no id.
                present = present.filter(~are_missing(present))
            found.append(present.filter(self._add(present)))
            if self._as_whole and may_hold(present, b"."):
                with_point += int(matches(present, r"-?\d+\.0+$").sum())
        self._next_block, new = block + 1, pa.concat_arrays(found)
        chunks = self._ids.write(block, new, self._edges.show(self._edges.ends))
        counts = {"new_nodes": len(new), "with_point": with_point, "text_ids": text_ids}
        return Receipt(chunks=chunks, found=counts)

    def _add(self, ids: pa.Array) -> NDArray[np.bool_]:
        index = self._growing
        if (needed := index.count + len(ids)) > index.capacity:
            both_bytes = index_bytes(index.capacity) + index_bytes(capacity := 3 * needed // 2)
            self._budget.workers_for(Memory(both_bytes, self._work_bytes))  # Raises if too large.
            index.enlarge(capacity)
        return index.add(ids)
