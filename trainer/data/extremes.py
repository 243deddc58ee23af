"""Finds the feature value to blame when a loss or an output is not a finite number."""

import numpy as np

from hopmill.bundle import Bundle
from hopmill.half import FLOAT32_MAX
from hopmill.wording import show
from trainer.data.ids import read_ids

EXTREME_SIZE = FLOAT32_MAX**0.5 / 1000  # A sum of such values' squares can overflow.


def extreme_value_advice(bundle: Bundle) -> str | None:
    """Names the bundle's largest feature value, if it is large enough to explain an overflow.

    Every row is searched, as the hops carry one node's value into its neighbours' outputs.
    """
    largest, start = (0.0, 0, 0), 0
    for sizes in map(np.abs, bundle.feature_batches(np.arange(bundle.num_rows))):
        place = np.unravel_index(sizes.argmax(), sizes.shape)
        largest = max(largest, (float(sizes[place]), start + int(place[0]), int(place[1])))
        start += len(sizes)
    size, row, column = largest
    if size < EXTREME_SIZE:
        return None
    return (
        f"The column {show(bundle.manifest.feature_names[column])} has a value of size "
        f"{size:.3g} at {describe_row(bundle, row)}. Correct it, and repeat `pipeline run`."
    )


def describe_row(bundle: Bundle, row: int) -> str:
    return f"node {show(str(read_ids(bundle)[row].as_py()))} (row {row:,})"
