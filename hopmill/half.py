"""Hops stored as float16, times a power of two for each row and each column.

A row's exponent keeps its largest value in range, so that nothing overflows. A column's keeps a
small feature from vanishing beside a large one. Both are 0 wherever that will do.
"""

from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

# A size from 2^-4 to below 2^15 is left as it is.
LEAST_EXPONENT, MOST_EXPONENT = -3, 15
FLOAT32_MAX = float(np.finfo(np.float32).max)

Exponents = NDArray[np.int16]
ArrayT = TypeVar("ArrayT")


def exponents(sizes: NDArray[Any]) -> Exponents:
    """The powers of two that bring values of these sizes into float16's range."""
    found = np.frexp(sizes)[1]
    too_small = np.where(found < LEAST_EXPONENT, found, 0)
    return np.where(found > MOST_EXPONENT, found - MOST_EXPONENT, too_small).astype(np.int16)


def encode(rows: NDArray[Any], by_column: Exponents) -> tuple[NDArray[np.float16], Exponents]:
    """The stored values of (rows, columns), and each row's exponent."""
    scaled = rows * 2.0 ** -by_column.astype(np.float64)
    by_row = exponents(np.abs(scaled).max(axis=1))
    return (scaled * 2.0 ** -by_row[:, None].astype(np.float64)).astype(np.float16), by_row


def decode(halves: ArrayT, by_row: ArrayT, by_column: ArrayT | None, xp: ModuleType = np) -> ArrayT:
    """The float32 values. `xp` is the arrays' library: NumPy, or torch for any device."""
    # In float64, because either power of two alone may be past float32's range.
    values = halves * xp.exp2(xp.asarray(by_row, dtype=xp.float64))[..., None]
    if by_column is not None:
        values *= xp.exp2(xp.asarray(by_column, dtype=xp.float64))
    # Rounding up can take a value that was at float32's very limit past it.
    xp.clip(values, -FLOAT32_MAX, FLOAT32_MAX, out=values)
    decoded: ArrayT = xp.asarray(values, dtype=xp.float32)
    return decoded
