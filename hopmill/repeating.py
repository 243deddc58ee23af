"""Calls a function at intervals, on a thread, while other work goes on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(interval_s: float, action: Callable[[], object]) -> Iterator[None]:
    """When the block has ended, `action` is not running and will not run again."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(interval_s):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
