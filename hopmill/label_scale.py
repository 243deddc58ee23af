"""Brings labels that are numbers near zero, where float32 and float16 can tell them apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A label that is more spreads from the centre counts as this many, or its sums could overflow.
MOST_SPREADS = 1e6


def centre_and_spread(labels: NDArray[np.float64], quantile: float = 0.5) -> tuple[float, float]:
    """The median, and a quantile of the other values' distances from it.

    No wild label moves either, and the spread is positive even if most labels are the same.
    """
    centre = float(np.quantile(labels, 0.5, method="lower")) if len(labels) else 0.0
    distances = abs(labels[labels != centre] - centre)
    spread = float(np.quantile(distances, quantile, method="lower")) if len(distances) else 1.0
    return centre, spread


def in_spreads(labels: NDArray[np.float64], centre: float, spread: float) -> NDArray[Any]:
    """What label hop 0 holds for these labels."""
    with np.errstate(over="ignore"):
        return np.clip((labels - centre) / spread, -MOST_SPREADS, MOST_SPREADS)
