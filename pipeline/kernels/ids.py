"""A hash table from ids to node numbers, which holds 91 bits of each id's hash and not its text.

Among a billion ids, the chance that any two share a hash is about 10^-10.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import inlined, kernel
from pipeline.kernels.hashing import hash_of, stream_key, uniform_of
from pipeline.kernels.prefetch import prefetch

ABSENT = -1
ZERO, NINE, POINT, COMMA, MINUS = b"09.,-"
MAX_EXACT_DIGITS = 15  # A longer number that has been through a float may have been rounded.

NODE_MASK = np.uint64((1 << 37) - 1)
ODD = np.uint64(0x9E3779B97F4A7C15)
ROWS_AHEAD = 16

Hashes = NDArray[np.uint64]  # (ids, 2)
# (slots, 2). Each is zeros, or a hash whose last bits are replaced by its node's number plus one.
# So a search takes one read from memory, which is most of its time.
Slots = NDArray[np.uint64]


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


@inlined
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
        first, second = hash_of(np.uint64(1), stop - start), np.uint64(stop - start)
        for word_start in range(start, stop, 8):
            size = min(stop - word_start, 8)
            if word_start + 8 <= len(text):
                word = _eight_bytes(text, np.uint64(word_start)) >> np.uint64(64 - 8 * size)
            else:
                word = np.uint64(0)
                for at in range(word_start, word_start + size):
                    word = word << np.uint64(8) | np.uint64(text[at])
            # Ids whose first halves meet differ in some earlier state, which the second keeps.
            first, second = hash_of(first ^ word, 0), second * ODD + first
        hashes[row, 0], hashes[row, 1] = first, second


@inlined
def _home(first: np.uint64, slots: int) -> int:
    """Where the search for a hash starts."""
    return int(np.int64(first >> np.uint64(12)) * (2.0**-52 * (slots - 1)))


@inlined
def _search(first: np.uint64, second: np.uint64, slots: Slots) -> int:
    """The slot that has this hash, or else the empty one where it belongs."""
    slot = _home(first, len(slots))
    while slots[slot, 1] and (slots[slot, 0] != first or (slots[slot, 1] ^ second) > NODE_MASK):
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@kernel
def number_ids(hashes: Hashes, slots: Slots, count: int, nodes: NDArray[np.int64]) -> int:
    """Write each id's node, and return the new count.

    An unknown id becomes node `count`, unless that is ABSENT.
    """
    for row in range(len(hashes)):
        upcoming = _home(hashes[min(row + ROWS_AHEAD, len(hashes) - 1), 0], len(slots))
        prefetch(slots, 2 * upcoming)
        prefetch(slots, 2 * upcoming + 6)  # A search may run on into the next cache line.
        first, second = hashes[row, 0], hashes[row, 1]
        slot = _search(first, second, slots)
        if count != ABSENT and not slots[slot, 1]:
            count += 1
            slots[slot, 0], slots[slot, 1] = first, second & ~NODE_MASK | np.uint64(count)
        nodes[row] = np.int64(slots[slot, 1] & NODE_MASK) - 1
    return count


@kernel
def move_nodes(old: Slots, new: Slots) -> None:
    for row in range(len(old)):
        if old[row, 1]:
            slot = _search(old[row, 0], old[row, 1], new)
            new[slot, 0], new[slot, 1] = old[row, 0], old[row, 1]


@kernel
def fill_uniform(hashes: Hashes, seed: int, stream: int, out: NDArray[np.float32]) -> None:
    """Numbers in [0, 1], (ids, columns), that depend on nothing but the id, seed and stream."""
    key = stream_key(seed, stream)
    for row in range(len(out)):
        id_key = hash_of(key ^ hashes[row, 0], 0)
        for column in range(out.shape[1]):
            out[row, column] = uniform_of(id_key, column)
