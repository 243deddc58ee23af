"""Tries again after a transient error, for as long as the work keeps advancing."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import tenacity

from hopmill.progress import say

T = TypeVar("T")


def retrying(
    action: Callable[[], T],
    is_transient: Callable[[BaseException], bool],
    pauses_s: Sequence[float],
    work_done: Callable[[], int],
) -> T:
    """Call `action` until it returns. When the pauses are used up, its last error is raised.

    They start anew whenever `work_done` has grown, so a long job survives many separate failures.
    """
    pauses, most_done = iter(pauses_s), work_done()

    def next_pause(_: tenacity.RetryCallState) -> float:
        nonlocal pauses, most_done
        if (done := work_done()) > most_done:
            pauses, most_done = iter(pauses_s), done
        return next(pauses, math.inf)

    def announce(state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        say(f"{state.outcome.exception()}. Trying again in {state.upcoming_sleep:g} s.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=next_pause,
        stop=lambda state: state.upcoming_sleep == math.inf,
        before_sleep=announce,
        reraise=True,
    )(action)
