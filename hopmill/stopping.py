"""Ctrl-C and SIGTERM both end a command within seconds, with a message that says how to go on."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hopmill.progress import say


class _State:
    is_asked = False  # A signal has asked for a stop.
    is_deferred = False  # An `uninterrupted` block is running.


@contextmanager
def stoppable(grace_s: float, message: str) -> Iterator[None]:
    """Turn either signal into KeyboardInterrupt. After `grace_s`, exit whatever is running."""

    def on_signal(_number: int, _frame: object) -> None:
        if _State.is_asked:
            return
        _State.is_asked = True
        deadline.start()
        if not _State.is_deferred:
            raise KeyboardInterrupt

    deadline = threading.Timer(grace_s, _exit_now, [message])
    deadline.daemon = True
    is_main = threading.current_thread() is threading.main_thread()
    # A signal that the parent process ignores, as a shell does for `command &`, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, on_signal) for number in numbers if is_main}
    try:
        yield
    finally:
        deadline.cancel()
        _State.is_asked = False
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that arrives in this block raises KeyboardInterrupt only at its end."""
    _State.is_deferred, was_asked = True, _State.is_asked
    try:
        yield
    finally:
        _State.is_deferred = False
    if _State.is_asked and not was_asked:
        raise KeyboardInterrupt


def is_stopping() -> bool:
    return _State.is_asked


def _exit_now(message: str) -> None:
    import psutil

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):
        say(message)
    os._exit(1)
