"""The nodes of a user's own tables: the rows of the node table, or the ids in the edges."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.shared import Shared
from pipeline.kernels.ids import ABSENT, Hashes, hash_ids, move_nodes, number_ids
from pipeline.sources.tables.cells import (
    id_cells,
    text_buffers,
)
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns
from pipeline.stages.ingest.hashed import PIECE_IDS
from pipeline.stages.ingest.parts import rows_among
from pipeline.stages.ingest.stored_text import StoredText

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


def endpoints(edges: Columns, rows: Piece, ends: Sequence[pa.Array] = ()) -> list[pa.Array]:
    """`ends` are the cells of both, if they have been read already."""
    sources, targets = (id_cells(rows, cells) for cells in ends or rows.columns(edges.ends))
    if edges.spec.bipartite:
        if edges.spec.whole_ids:
            targets = pc.replace_substring_regex(targets, r"\.0+$", "")
        prefixed = pc.binary_join_element_wise(TARGET_PREFIX, targets, "")
        targets = pc.if_else(pc.is_in(targets, pa.array(NO_IDS)), targets, prefixed)
    return [sources, targets]


@dataclass(eq=False)
class Nodes:
    """Of one type. The index is built when a unit first needs it, so a resumed run may never."""

    count: int
    ids: StoredText | None  # Without them, node i has the id i.
    listing: Columns | None  # Without one, the edges give the nodes.
    name: str  # Of the type, or empty.
    first: int  # Its first node's number in the graph. Here they all count from 0.
    as_whole: bool = False
    has_merged_ids: bool = False  # Some were written as 7.0.

    def __post_init__(self) -> None:
        self.is_numbered = self.listing is not None and self.listing.id is None
        # A copy builds it, as a reference back to this object would keep the index in memory.
        self.index = Shared(copy(self)._build_index)

    @property
    def origin(self) -> str:
        """For messages."""
        if self.listing is None:
            return f"the edges of the type {show(self.name)}" if self.name else "the edges"
        if not self.is_numbered:
            return self.listing.path
        first, last = self.id_of(0), self.id_of(self.count - 1)
        return f"{self.listing.path}, whose rows are the nodes {first} to {last}"

    def find(self, ids: pa.Array) -> NDArray[np.int64]:
        return self.index.get().find(ids)

    def hashes(self, start: int, stop: int) -> Iterator[Hashes]:
        for _, ids in self.pieces(start, stop):
            for first in range(0, len(ids), PIECE_IDS):
                yield hashes_of(ids[first : first + PIECE_IDS], self.as_whole)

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
        index = IdIndex(self.count, self.as_whole)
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


def id_hashes(types: Sequence[Nodes], start: int, stop: int) -> Iterator[Hashes]:
    """Of these of the graph's nodes. Account 7 and device 7 get different ones."""
    for nodes in types:
        salt = np.uint64(xxhash.xxh3_64_intdigest(nodes.name.encode()) if nodes.first else 0)
        rows = rows_among(range(nodes.first, nodes.first + nodes.count), start, stop)
        for hashes in nodes.hashes(*rows):
            hashes ^= salt
            yield hashes


def numbered_ids(start: int, stop: int) -> pa.Array:
    return pa.array(np.arange(start, stop)).cast(pa.string())
