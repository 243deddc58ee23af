"""Matches the classes and features of two bundles by name. One export's 7 is another's "7"."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL

Names = Sequence[int | str]


def places_of(wanted: Names, among: Names) -> list[int]:
    """Where each wanted name is, or -1 if it is absent."""
    places = {str(name): place for place, name in enumerate(among)}
    return [places.get(str(name), -1) for name in wanted]


def missing_from(known: Names, wanted: Names) -> list[str]:
    return [str(n) for n, place in zip(wanted, places_of(wanted, known), strict=True) if place < 0]


def class_columns(labels: NDArray[Any], classes: Names, wanted: Names) -> NDArray[np.int8]:
    """Labels of these classes, as a 0/1 column for each wanted one. Unlabelled rows stay so."""
    places = np.array(places_of(wanted, classes))
    if labels.ndim == 1:
        first, has_class = labels, labels[:, None] == places
    else:
        first, has_class = labels[:, 0], (labels[:, places] == 1) & (places >= 0)
    return np.where(first[:, None] == NO_LABEL, np.int8(NO_LABEL), has_class)
