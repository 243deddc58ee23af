"""A hash table from ids to node numbers, which holds each id's 128-bit hash and not its text.

Among a billion ids, the chance that any two share a hash is about 10^-21.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.csr import Indices
from pipeline.kernels.hashing import hash_of, stream_key, uniform_of

ABSENT = -1
ZERO, NINE, POINT, COMMA, MINUS = b"09.,-"
MAX_EXACT_DIGITS = 15  # A longer number that has been through a float may have been rounded.

Hashes = NDArray[np.uint64]  # (ids, 2)


@kernel
def _whole_part_end(text: NDArray[np.uint8], start: int, stop: int) -> int:
    """Where 2746 ends in 2746.0. For any other kind of text, `stop`."""
    end = stop - 1
    while end > start and text[end] == ZERO:
        end -= 1
    if end <= start or end == stop - 1 or (text[end] != POINT and text[end] != COMMA):
        return stop
    first = start + (text[start] == MINUS)
    if not 0 < end - first <= MAX_EXACT_DIGITS or (text[first] == ZERO and end - first > 1):
        return stop
    for at in range(first, end):
        if not ZERO <= text[at] <= NINE:
            return stop
    # 1,000 is more likely a thousand than one.
    return stop if text[end] == COMMA and stop - end == 4 else end


@kernel
def _eight_bytes(text: NDArray[np.uint8], start: np.uint64) -> np.uint64:
    """As one big-endian number. With a fixed count, the compiler makes this a single load."""
    word = np.uint64(0)
    for at in range(8):
        word = word << np.uint64(8) | np.uint64(text[start + np.uint64(at)])
    return word


@kernel
def hash_ids(
    offsets: NDArray[np.int32], text: NDArray[np.uint8], as_whole: bool, hashes: Hashes
) -> None:
    """Id i is text[offsets[i]:offsets[i + 1]]. With `as_whole`, 2746.0 hashes as 2746 does."""
    for row in range(len(hashes)):
        start, stop = int(offsets[row]), int(offsets[row + 1])
        if as_whole:
            stop = _whole_part_end(text, start, stop)
        first, second = hash_of(np.uint64(1), stop - start), hash_of(np.uint64(2), stop - start)
        for word_start in range(start, stop, 8):
            size = min(stop - word_start, 8)
            if word_start + 8 <= len(text):
                word = _eight_bytes(text, np.uint64(word_start)) >> np.uint64(64 - 8 * size)
            else:
                word = np.uint64(0)
                for at in range(word_start, word_start + size):
                    word = word << np.uint64(8) | np.uint64(text[at])
            first, second = hash_of(first ^ word, 0), hash_of(second + word, 1)
        hashes[row, 0], hashes[row, 1] = first, second


@kernel
def find_nodes(wanted: Hashes, known: Hashes, slots: Indices, nodes: NDArray[np.int64]) -> None:
    """`slots` has a power of two of them, each a row of `known` or ABSENT."""
    mask = np.uint64(len(slots) - 1)
    # Nearly every read misses the cache. So each round probes once for every id that is still
    # unsettled, in loops with no branch to mispredict, and many misses are in flight together.
    rows, count, probe = np.arange(len(wanted)), len(wanted), np.uint64(0)
    is_other = np.empty(len(wanted), np.bool_)
    while count:
        for row in rows[:count]:
            nodes[row] = slots[(wanted[row, 0] + probe) & mask]
        for at, row in enumerate(rows[:count]):
            node = max(nodes[row], 0)
            differences = (known[node, 0] ^ wanted[row, 0]) | (known[node, 1] ^ wanted[row, 1])
            is_other[at] = (differences != 0) & (nodes[row] != ABSENT)
        unsettled = 0
        for at in range(count):
            rows[unsettled] = rows[at]
            unsettled += is_other[at]
        count, probe = unsettled, probe + np.uint64(1)


@kernel
def add_nodes(
    offered: Hashes, count: int, known: Hashes, slots: Indices, is_new: NDArray[np.bool_]
) -> int:
    """Append those not among the first `count` of `known`, and return the new count."""
    mask = np.uint64(len(slots) - 1)
    for row in range(len(offered)):
        first, second = offered[row, 0], offered[row, 1]
        slot = first & mask
        while slots[slot] != ABSENT and (
            known[slots[slot], 0] != first or known[slots[slot], 1] != second
        ):
            slot = (slot + np.uint64(1)) & mask
        is_new[row] = slots[slot] == ABSENT
        if is_new[row]:
            known[count, 0], known[count, 1], slots[slot] = first, second, count
            count += 1
    return count


@kernel
def fill_uniform(hashes: Hashes, seed: int, stream: int, out: NDArray[np.float32]) -> None:
    """Numbers in [0, 1], (ids, columns), that depend on nothing but the id, seed and stream."""
    key = stream_key(seed, stream)
    for row in range(len(out)):
        id_key = hash_of(key ^ hashes[row, 0], 0)
        for column in range(out.shape[1]):
            out[row, column] = uniform_of(id_key, column)
