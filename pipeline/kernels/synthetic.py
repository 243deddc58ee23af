"""A synthetic graph as a pure function of the seed, so that any block can be made alone.

A node has a hidden rank. Low ranks are hubs, and rank modulo the number of communities is its
community. Its id is a keyed shuffle of its rank, so neither shows in the order of the nodes.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel
from pipeline.kernels.hashing import hash_of, stream_key, uniform_of

WITHIN_COMMUNITY = 0.8  # The share of edges drawn inside the source's community.
LABEL_NOISE = 0.1  # The share of labels redrawn at random.
SIGNAL = 1.5  # The length of a class's mean, in deviations of the features' noise.

# One independent stream of hashes for each use.
_IDS, _EDGES, _LABELS, _MEANS, _NOISE, _SPLIT = range(6)
_MEAN_SLOTS, _EVEN_WORDS = 256, 0x0000FFFF0000FFFF


@kernel
def _bits(size: int) -> int:
    bits = 2
    while 1 << bits < size:
        bits += 1
    return bits


@kernel
def _shuffle(value: int, size: int, bits: int, key: np.uint64, inverse: bool) -> int:
    """A permutation of 0..size-1: a Feistel network, repeated until it lands inside."""
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    while True:
        high, low = value >> low_bits, value & low_mask
        for step in range(4):
            turn = 3 - step if inverse else step
            if turn % 2:
                high ^= int(np.int64(hash_of(key, 4 * low + turn))) & high_mask
            else:
                low ^= int(np.int64(hash_of(key, 4 * high + turn))) & low_mask
        value = high << low_bits | low
        if value < size:
            return value


@kernel
def _draw_rank(uniform: float, size: int, floor: float) -> int:
    """Density falls as rank^(-2/3), so degrees have a tail of exponent 2.5. `floor` caps hubs."""
    x, cube = floor + (1 - floor) * uniform, floor * floor * floor
    return min(int(size * (x * x * x - cube) / (1 - cube)), size - 1)


@kernel
def fill_edges(
    start: int, nodes: int, communities: int, floor: float, seed: int, out: NDArray[np.int64]
) -> None:
    """Edges number `start` onwards, into out: (edges, 2)."""
    key, ids_key, bits = stream_key(seed, _EDGES), stream_key(seed, _IDS), _bits(nodes)
    for row in range(len(out)):
        counter = 3 * (start + row)
        source = _draw_rank(uniform_of(key, counter), nodes, floor)
        if uniform_of(key, counter + 1) < WITHIN_COMMUNITY:
            community = source % communities
            members = (nodes - community + communities - 1) // communities
            target = community + communities * _draw_rank(
                uniform_of(key, counter + 2), members, floor
            )
        else:
            target = _draw_rank(uniform_of(key, counter + 2), nodes, floor)
        out[row, 0] = _shuffle(source, nodes, bits, ids_key, False)
        out[row, 1] = _shuffle(target, nodes, bits, ids_key, False)


@kernel
def fill_classes(
    start: int, nodes: int, communities: int, classes: int, seed: int, out: NDArray[np.int64]
) -> None:
    """The classes of nodes `start` onwards: their community's, but for the noise."""
    key, ids_key, bits = stream_key(seed, _LABELS), stream_key(seed, _IDS), _bits(nodes)
    for row in range(len(out)):
        node = start + row
        if uniform_of(key, 2 * node) < LABEL_NOISE:
            out[row] = int(uniform_of(key, 2 * node + 1) * classes)
        else:
            out[row] = _shuffle(node, nodes, bits, ids_key, True) % communities % classes


@kernel
def fill_features(
    start: int,
    node_classes: NDArray[np.int64],
    seed: int,
    first_column: int,
    width: int,
    out: NDArray[np.float32],
) -> None:
    """A faint mean for the node's class, under noise of unit variance. out: (nodes, columns)."""
    means_key, noise_key, columns = stream_key(seed, _MEANS), stream_key(seed, _NOISE), out.shape[1]
    step = SIGNAL / np.sqrt(width)
    # The means of the classes that were last met, each in the slot of its remainder.
    slots = min(len(out), _MEAN_SLOTS)
    known, means = np.full(slots, -1), np.empty((slots, columns))
    totals = np.empty(columns, np.int32)
    for row in range(len(out)):
        slot = node_classes[row] % slots
        if known[slot] != node_classes[row]:
            known[slot] = node_classes[row]
            for column in range(columns):
                counter = node_classes[row] * width + first_column + column
                means[slot, column] = (np.int64(hash_of(means_key, counter)) >> 63 | 1) * step
        for column in range(columns):
            # The sum of four uniform 16-bit numbers is close enough to normal.
            bits = np.int64(hash_of(noise_key, (start + row) * width + first_column + column))
            pairs = (bits & _EVEN_WORDS) + (bits >> 16 & _EVEN_WORDS)
            totals[column] = (pairs + (pairs >> 32)) & 0xFFFFF
        for column in range(columns):
            noise = np.int32(totals[column] - 131070) * (np.sqrt(3.0) / 65536)
            out[row, column] = means[slot, column] + noise


@kernel
def fill_split_order(
    start: int, nodes: int, seed: int, inverse: bool, out: NDArray[np.int64]
) -> None:
    """The nodes at places `start` onwards of the order that splits are cut from, or the inverse."""
    key, bits = stream_key(seed, _SPLIT), _bits(nodes)
    for row in range(len(out)):
        out[row] = _shuffle(start + row, nodes, bits, key, inverse)
