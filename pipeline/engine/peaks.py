"""The peak memory of this process and its children over a stretch of work."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from hopmill.repeating import repeating

SAMPLE_INTERVAL_S = 0.1
SAMPLES_PER_LISTING = 5  # Finding the children takes a pass over every process.


@contextmanager
def watching_memory(report: Callable[[int], None]) -> Iterator[None]:
    """The system keeps one exact peak for the whole process. Below that, it is sampled."""
    process, peak_before = psutil.Process(), _process_peak_bytes()
    samples, children = [process.memory_info().rss], list[psutil.Process]()

    def sample() -> None:
        with suppress(psutil.Error):
            if len(samples) % SAMPLES_PER_LISTING == 0:
                children[:] = process.children()
            running = filter(psutil.Process.is_running, children)
            samples.append(sum(each.memory_info().rss for each in (process, *running)))

    try:
        with repeating(SAMPLE_INTERVAL_S, sample):
            yield
    finally:
        peak = _process_peak_bytes()
        report(max(*samples, peak if peak > peak_before else 0))


def _process_peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
