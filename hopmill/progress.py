"""Progress on standard error: a bar on a terminal, an occasional plain line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hopmill.sizes import format_duration

LOG_INTERVAL_S = 15.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, noun: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many more of `total` are done."""
    started = last_logged = time.monotonic()
    done = 0

    def pace() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        left = format_duration((total - done) / rate) if rate else "unknown time"
        return f"{done:,}/{total:,} {noun}, {rate:,.1f} a second, {left} left"

    def log(count: int) -> None:
        nonlocal done, last_logged
        done += count
        if time.monotonic() - last_logged >= LOG_INTERVAL_S:
            last_logged = time.monotonic()
            say(f"{title}: {pace()}")

    if not sys.stderr.isatty():
        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[pace]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total, pace="")

        def draw(count: int) -> None:
            nonlocal done
            done += count
            bar.update(task, completed=done, pace=pace())

        yield draw
