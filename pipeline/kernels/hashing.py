"""Random numbers as pure functions of a key and a counter, so that no order of work matters."""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel


@kernel
def hash_of(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of SplitMix64."""
    value = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def stream_key(seed: int, stream: int) -> np.uint64:
    return hash_of(hash_of(np.uint64(0), seed), stream)


@kernel
def uniform_of(key: np.uint64, counter: int) -> float:
    return float(hash_of(key, counter) >> np.uint64(11)) * 2.0**-53


@kernel
def fill_folds(count: int, folds: NDArray[np.int8]) -> None:
    """Give each place one of `count` folds, at random, and the same one on every machine."""
    key = stream_key(0, 0)
    for place in range(len(folds)):
        folds[place] = int(uniform_of(key, place) * count)
