"""From ids to node numbers. Memory holds 21 to 27 bytes a node, however long the ids are."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.engine.arrays import ceil_power_of_two
from pipeline.kernels.ids import ABSENT, Hashes, add_nodes, find_nodes, hash_ids
from pipeline.sources.tables.cells import text_buffers
from pipeline.stages.geometry import index_dtype_for

MAX_LOAD = 0.75


def hashes_of(ids: pa.Array, as_whole: bool) -> Hashes:
    hashes = np.empty((len(ids), 2), np.uint64)
    if len(ids):
        offsets, text = text_buffers(ids)
        # One type for the kernel, whether or not Arrow's buffers can be written to.
        offsets.flags.writeable = text.flags.writeable = False
        hash_ids(offsets, text, as_whole, hashes)
    return hashes


def index_bytes(nodes: int) -> int:
    return 16 * nodes + np.dtype(index_dtype_for(nodes)).itemsize * _slots_for(nodes)


def _slots_for(nodes: int) -> int:
    return ceil_power_of_two(int(nodes / MAX_LOAD) + 2)


class IdIndex:
    def __init__(self, capacity: int, as_whole: bool) -> None:
        """With `as_whole`, 2746.0 and 2746 are one id, as they must be among endpoints."""
        self.count, self.as_whole = 0, as_whole
        self.hashes = np.empty((max(capacity, 1), 2), np.uint64)
        self._slots = np.full(_slots_for(len(self.hashes)), ABSENT, index_dtype_for(capacity))

    def add(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Give the next numbers to the ids that are new, and say which those are."""
        assert self.count + len(hashes) <= len(self.hashes)
        is_new = np.empty(len(hashes), bool)
        self.count = add_nodes(hashes, self.count, self.hashes, self._slots, is_new)
        return is_new

    def enlarged(self, capacity: int) -> "IdIndex":
        larger = IdIndex(capacity, self.as_whole)
        larger.add(self.hashes[: self.count])
        return larger

    def find(self, ids: pa.Array) -> NDArray[np.int64]:
        """Each id's node, or ABSENT. An id as it is written comes before any other reading."""
        nodes = self._find(ids, self.as_whole)
        if len(absent := np.flatnonzero(nodes == ABSENT)):
            others = ids.take(absent)
            # Either the ids or the node table may have been through floats.
            with_point = pc.replace_substring_regex(others, r"^(0|-?[1-9][0-9]{0,14})$", r"\1.0")
            nodes[absent] = np.maximum(self._find(others, True), self._find(with_point, False))
        return nodes

    def _find(self, ids: pa.Array, as_whole: bool) -> NDArray[np.int64]:
        nodes = np.empty(len(ids), np.int64)
        find_nodes(hashes_of(ids, as_whole), self.hashes, self._slots, nodes)
        return nodes
