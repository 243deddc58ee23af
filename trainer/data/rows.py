"""Sets of a bundle's rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]  # Row numbers in a bundle. They are not the numbers of the rows' nodes.


def even_batches(rows: Rows, most: int, rng: np.random.Generator | None = None) -> Iterator[Rows]:
    """Batches of equal size, since a last one of a few rows would step on a noisy gradient."""
    order = rows if rng is None else rng.permutation(rows)
    # Ascending rows read each file forwards.
    return map(np.sort, np.array_split(order, max(-(-len(rows) // most), 1)))


def fixed_sample(rows: Rows, most: int | None) -> Rows:
    """At most so many of the rows: the same ones in every run, whatever its seed."""
    if most is None or len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
