"""Chooses how a column of numbers is encoded, from a sample of its values, and encodes it.

A model standardises its inputs, so most columns need nothing. But by then the values have been
rounded to float32 or float16, which erases small differences on a large offset, and averaged over
neighbours, which spreads a wild value. And a few large values decide a deviation alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import Column, Curve

Values = NDArray[np.float64]

# A column is ranked if its range, or its deviation, is so many times the width of its bulk. For
# normal values those ratios are about 6 and 0.8, and for exponential ones 20 and 1.7.
MOST_RANGE_RATIO, MOST_DEVIATION_RATIO = 60.0, 4.0
MOST_GAP_SHARE = 0.85  # Of the range, with no value in it. A column is ranked for that too.
# Float16 still tells values apart by a fifth of a deviation, at so many deviations from zero.
MOST_OFFSET_DEVIATIONS = 200.0
# Between these sizes, sums over many walks stay well inside float32's range.
LEAST_SIZE, MOST_SIZE = 1e-15, 1e15
# A value that is repeated counts only so often towards the bulk, which takes more values than that.
MOST_REPEATS, LEAST_BULK_VALUES = 12, 20
# The limits lie this many ranges beyond the sample's ends, and further if it has few values.
LIMIT_RANGES, ENOUGH_VALUES = 4.0, 100
MOST_SCORE, SCORE_STEPS = 4.0, 256
SCORE_TOLERANCE = 0.05
MOST_LOGARITHM = 30.0
ENCODING_BYTES_PER_VALUE = 32  # Of the piece that is being encoded: its copies and masks.
# Scores at even steps, and the share of normal values below each.
SCORES = np.linspace(-MOST_SCORE, MOST_SCORE, SCORE_STEPS + 1)
SHARES = np.array([NormalDist().cdf(score) for score in SCORES])


def choose_encoding(sample: Values, most_points: int) -> tuple[tuple[float, float], Curve | None]:
    """The column's limits, and its curve if it needs one. `sample` is sorted, finite, not empty."""
    low, median, high = (float(sample[place]) for place in (0, len(sample) // 2, -1))
    # A tiny constant is no unit for a later export's values, which would be magnified past float32.
    size = max(-low, high, 1.0 if low == high else 0.0)
    # In units of the largest value, no difference or square can overflow.
    units = sample / size
    width, deviation = float(units[-1] - units[0]), float(units.std())
    bulk = _bulk_width(units)
    has_tail = width > MOST_RANGE_RATIO * bulk or deviation > MOST_DEVIATION_RATIO * bulk
    if has_tail or _has_wide_gap(units):
        return _limits(low, high, width * size, ENOUGH_VALUES), _ranked(sample, most_points)

    varied = int(np.count_nonzero(sample != median))
    limits = _limits(low, high, width * size or max(size, 1.0), varied)
    has_offset = width > 0 and abs(median) / size > MOST_OFFSET_DEVIATIONS * deviation
    if not has_offset and LEAST_SIZE <= size <= MOST_SIZE:
        return limits, None
    given = [limits[0], median, limits[1]]
    encoded = [(value / size - median / size) / (deviation or 1.0) for value in given]
    return limits, Curve(kind="rescaled", given=given, encoded=encoded)


def _has_wide_gap(values: Values) -> bool:
    """As between ages and a 999 for an unknown one. A column of few values is excused."""
    gaps = np.diff(values)
    if np.count_nonzero(gaps) < LEAST_BULK_VALUES:
        return False
    return bool(gaps.max() > MOST_GAP_SHARE * (values[-1] - values[0]))


def _bulk_width(values: Values) -> float:
    """Twice the narrowest interval that holds a quarter of the values.

    Repeats count for little, so that it is the width of the values that differ, and not that of a
    placeholder such as 0 or -9999, however many cells hold it.
    """
    is_surplus = values[MOST_REPEATS:] == values[:-MOST_REPEATS]
    values = np.concatenate([values[:MOST_REPEATS], values[MOST_REPEATS:][~is_surplus]])
    count = min(max(len(values) // 4, LEAST_BULK_VALUES), len(values))
    return 2 * float((values[count - 1 :] - values[: len(values) - count + 1]).min())


def _limits(low: float, high: float, width: float, varied: int) -> tuple[float, float]:
    """So far out that only a wild value, in a row that was not fitted, is moved."""
    margin = width * LIMIT_RANGES * max(ENOUGH_VALUES / max(varied, 1), 1.0)
    largest = float(np.finfo(np.float64).max)
    return max(low - margin, -largest), min(high + margin, largest)


def _ranked(sample: Values, most_points: int) -> Curve:
    """Maps a value to the normal score of its rank, and the median to 0, so that zeros stay."""
    given = np.unique([sample[0], *sample[(SHARES * len(sample)).astype(int)], sample[-1]])
    ranks = (sample.searchsorted(given, "left") + sample.searchsorted(given, "right")) / 2
    encoded = np.interp(ranks / len(sample), SHARES, SCORES)
    middle = int(given.searchsorted(sample[len(sample) // 2]))
    encoded -= encoded[middle]

    # Keep few points: the ends and the median, and then always the one that is missed by most.
    is_kept = np.zeros(len(given), bool)
    is_kept[[0, middle, -1]] = True
    for _ in range(most_points - 3):
        errors = abs(np.interp(given, given[is_kept], encoded[is_kept]) - encoded)
        if errors.max() <= SCORE_TOLERANCE:
            break
        is_kept[errors.argmax()] = True
    points = given[is_kept].tolist(), encoded[is_kept].round(6).tolist()
    return Curve(kind="ranked", given=points[0], encoded=points[1])


def _function(curve: Curve) -> Callable[[Values], Values]:
    if curve.kind == "logarithmic":
        return partial(_logarithmic, curve.given[0], curve.given[1] - curve.given[0])
    given, encoded = np.array(curve.given), np.array(curve.encoded)
    return lambda values: np.interp(values, given, encoded)


def _logarithmic(centre: float, unit: float, values: Values) -> Values:
    return np.asarray(np.arcsinh((values - centre) / unit).clip(-MOST_LOGARITHM, MOST_LOGARITHM))


class Encoder:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._fills = np.array([np.nan if each.fill is None else each.fill for each in columns])
        limits = [column.limits or (-np.inf, np.inf) for column in columns]
        self._lows, self._highs = np.array(limits).T.copy()
        self._curves = [
            (at, _function(each.curve)) for at, each in enumerate(columns) if each.curve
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
        for place, curve in self._curves:
            values[:, place] = curve(values[:, place])
        np.copyto(values, given, where=is_infinite)
        return values, np.array([is_missing.sum(axis=0), is_beyond.sum(axis=0)])
