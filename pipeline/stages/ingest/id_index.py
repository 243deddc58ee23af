"""From ids to node numbers. Memory holds 25 bytes a node, however long the ids are."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.kernels.ids import ABSENT, Hashes, hash_ids, move_nodes, number_ids
from pipeline.sources.tables.cells import text_buffers

MAX_LOAD = 0.65


def hashes_of(ids: pa.Array, as_whole: bool) -> Hashes:
    hashes = np.empty((len(ids), 2), np.uint64)
    hash_ids(*text_buffers(ids), as_whole, hashes)
    return hashes


def index_bytes(nodes: int) -> int:
    return 16 * (int(nodes / MAX_LOAD) + 2)


class IdIndex:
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
