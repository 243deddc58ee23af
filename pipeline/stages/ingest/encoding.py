"""Applies what was fitted to the columns, and says what that did."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import Column
from hopmill.wording import show, some

CURVE_WORDS = {
    "ranked": "replaced by the normal scores of their ranks, for a heavy tail or outliers",
    "rescaled": "centred and rescaled, for their offset or size",
}


class Encoder:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._fills = np.array([np.nan if each.fill is None else each.fill for each in columns])
        limits = [column.limits or (-np.inf, np.inf) for column in columns]
        self._lows, self._highs = np.array(limits).T.copy()
        self._curves = [
            (place, np.array(column.curve.given), np.array(column.curve.encoded))
            for place, column in enumerate(columns)
            if column.curve
        ]

    def encode(self, given: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The features, and each column's counts of filled and of clipped values, (2, columns).

        An infinity, or a missing value with no fill, stays as it is, for the caller to refuse.
        """
        values = given.astype(np.float64)
        is_missing = np.isnan(values)
        np.copyto(values, self._fills, where=is_missing)
        is_infinite = np.isinf(values)
        is_beyond = (values < self._lows) | (values > self._highs)
        values.clip(self._lows, self._highs, out=values)
        for place, points, encoded in self._curves:
            values[:, place] = np.interp(values[:, place], points, encoded)
        np.copyto(values, given, where=is_infinite)
        return values, np.array([is_missing.sum(axis=0), is_beyond.sum(axis=0)])


def describe_encoding(columns: Sequence[Column], clipped: Sequence[str], count: int) -> list[str]:
    """`count` values were clipped, in the columns `clipped`."""
    clauses = []
    for kind, words in CURVE_WORDS.items():
        if names := [show(each.name) for each in columns if each.curve and each.curve.kind == kind]:
            clauses.append(f"{some(names)}: {words}")
    if count:
        clauses.append(
            f"{some(list(map(show, clipped)))}: {count:,} value{'s' * (count > 1)} far outside "
            "the range of the training nodes, clipped"
        )
    return clauses
