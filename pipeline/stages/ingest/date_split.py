"""A split of timed rows by date: the latest rows test, and those before them validate."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from pipeline.stages.ingest.settings import IngestSettings

Times = NDArray[np.float64]


def complete_split(
    given: NDArray[np.int8] | None,
    times: Times,
    is_labelled: NDArray[np.bool_],
    settings: IngestSettings,
) -> tuple[NDArray[np.int8], Literal["all", "valid"] | None]:
    """Each row's split, and which splits had to be made up. Equal times stay together."""
    codes = np.where(is_labelled, np.int8(Split.TRAIN), np.int8(0)) if given is None else given
    if (codes == Split.VALID).any() or not (is_labelled & (codes == Split.TRAIN)).any():
        return codes, None

    def move_latest(split: Split, share: float, times_left: int) -> None:
        is_train = codes == Split.TRAIN
        first = _first_of_the_latest(times[is_train & is_labelled], share, times_left)
        codes[is_train & (times >= first)] = split

    if given is None:
        move_latest(Split.TEST, settings.test_share, times_left=2)
    move_latest(Split.VALID, settings.valid_share / (1 - settings.test_share), times_left=1)
    return codes, "all" if given is None else "valid"


def _first_of_the_latest(times: Times, share: float, times_left: int) -> float:
    """The time from which the rows are nearest to this share, with so many times before it."""
    distinct, counts = np.unique(times, return_counts=True)
    if not share or len(distinct) <= times_left:
        return np.inf
    later = counts[::-1].cumsum()[::-1][times_left:]
    return float(distinct[times_left + abs(later - share * len(times)).argmin()])
