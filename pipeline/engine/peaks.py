"""The peak memory of this process and its children over a stretch of work."""

import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

SAMPLE_INTERVAL_S = 0.1
SAMPLES_PER_LISTING = 5  # Finding the children takes a pass over every process.


@contextmanager
def watching_memory(report: Callable[[int], None]) -> Iterator[None]:
    """The system keeps one exact peak for the whole process. Below that, it is sampled."""
    process, done, peak_before = psutil.Process(), threading.Event(), _process_peak_bytes()
    samples = [process.memory_info().rss]

    def watch() -> None:
        children: list[psutil.Process] = []
        while not done.wait(SAMPLE_INTERVAL_S):
            with suppress(psutil.Error):
                if len(samples) % SAMPLES_PER_LISTING == 0:
                    children = process.children()
                children = [child for child in children if child.is_running()]
                samples.append(sum(each.memory_info().rss for each in (process, *children)))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        peak = _process_peak_bytes()
        report(max(*samples, peak if peak > peak_before else 0))


def _process_peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
