"""Lets a thread that waits for the disk lend its core to another.

A phase runs on more threads than it has workers, where memory allows, and only so many compute.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


@contextmanager
def computing(cores: threading.Semaphore) -> Iterator[None]:
    with cores:
        _thread.cores = cores
        try:
            yield
        finally:
            _thread.cores = None


@contextmanager
def locked(lock: threading.Lock) -> Iterator[None]:
    """Waits without a core, since the holder may have lent its own and needs one to go on."""
    if not lock.acquire(blocking=False):
        with waiting():
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def waiting() -> Iterator[None]:
    if cores := getattr(_thread, "cores", None):
        cores.release()
    try:
        yield
    finally:
        if cores:
            cores.acquire()
