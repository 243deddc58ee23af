"""Hops as float16, times a power of two for each row and each column.

The row's keeps its largest value in range, so that nothing can overflow. The column's keeps a small
feature from vanishing beside a large one. Both are 2^0 wherever that will do.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.shared import Shared

# A size from 2^-4 to below 2^15 is left as it is.
LEAST_EXPONENT, MOST_EXPONENT = -3, 15
PIECE_VALUES = 1 << 16
TYPICAL_ROWS = 1 << 14

Exponents = NDArray[np.int16]


def in_half_precision(
    arrays: dict[str, BundleArray], features: StoredArray
) -> dict[str, BundleArray]:
    """The files, with each hop among them as float16. Label hops have no columns' exponents."""
    halves, by_column = dict(arrays), Shared(_column_exponents, features)
    for name, array in arrays.items():
        if re.fullmatch(r"(label_)?hop_\d+\.npy", name):
            exponents = by_column if name.startswith("hop") else Shared(np.zeros, 1, np.int16)
            halves[name], halves[name.replace(".", "_exponent.")] = as_half(array, exponents)
    if hop := arrays.get("hop_0.npy"):
        halves["column_exponent.npy"] = BundleArray.whole("int16", hop.shape[1:], by_column.get)
    return halves


def _column_exponents(features: StoredArray) -> Exponents:
    """Of each column's median size in the first block, which an outlier does not move."""
    sizes: list[float] = []
    for lane in range(features.layout.lanes):
        for column in abs(features.read(0, lane)[:TYPICAL_ROWS].T):
            sizes.append(float(np.median(column[column > 0])) if column.any() else 0.0)
    return _exponents(np.array(sizes[: features.layout.columns]))


def as_half(hop: BundleArray, by_column: Shared[Exponents]) -> tuple[BundleArray, BundleArray]:
    """The values, and each row's exponent."""

    def pieces(block: int) -> Iterator[tuple[NDArray[np.float64], Exponents]]:
        for rows in hop.produce(block):
            for piece in np.array_split(rows, min(rows.size // PIECE_VALUES + 1, len(rows))):
                scaled = piece * 2.0 ** -by_column.get().astype(np.float64)
                yield scaled, _exponents(np.abs(scaled).max(axis=1))

    def values(block: int) -> Iterator[NDArray[Any]]:
        return (rows * 2.0 ** -by_row[:, None].astype(np.float64) for rows, by_row in pieces(block))

    def exponents(block: int) -> Iterator[NDArray[Any]]:
        return (by_row for _, by_row in pieces(block))

    return (
        replace(hop, dtype="float16", produce=values),
        replace(hop, dtype="int16", shape=hop.shape[:1], produce=exponents),
    )


def _exponents(largest: NDArray[Any]) -> Exponents:
    exponents = np.frexp(largest)[1]
    too_small = np.where(exponents < LEAST_EXPONENT, exponents, 0)
    return np.where(exponents > MOST_EXPONENT, exponents - MOST_EXPONENT, too_small).astype(
        np.int16
    )
