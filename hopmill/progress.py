"""Progress on standard error: a bar on a terminal, an occasional plain line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from hopmill.sizes import format_duration

LOG_INTERVAL_S = 15.0
BAR_DELAY_S = 0.3  # Work that ends sooner would only flicker.

Track = Callable[[str, int, str], AbstractContextManager[Callable[[int], None]]]  # As `progress`.

# Shared by all work, so that a long series of short pieces is not silent.
_last_said = time.monotonic()
_footer: Callable[[], str] | None = None


def say(message: str) -> None:
    global _last_said
    _last_said = time.monotonic()
    print(message, file=sys.stderr, flush=True)


@contextmanager
def footer(describe: Callable[[], str]) -> Iterator[None]:
    """Within it, all progress also shows this word on the command as a whole."""
    global _footer
    before, _footer = _footer, describe
    try:
        yield
    finally:
        _footer = before


def describe_pace(done: int, total: int, noun: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    left = format_duration((total - done) / rate) if rate else "unknown time"
    return f"{done:,}/{total:,} {noun}, {rate:,.{int(rate < 100)}f}/s, {left} left"


@contextmanager
def progress(title: str, total: int, noun: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many more of `total` are done."""
    started, done, is_terminal = time.monotonic(), 0, sys.stderr.isatty()
    draw: Callable[[int, str], None] | None = None

    def pace() -> str:
        return describe_pace(done, total, noun, time.monotonic() - started)

    def advance(count: int) -> None:
        nonlocal done, draw
        done += count
        if not is_terminal:
            if done < total and time.monotonic() - _last_said >= LOG_INTERVAL_S:
                say(f"{title}: {pace()}" + (f"; {_footer()}" if _footer else ""))
        elif time.monotonic() - started >= BAR_DELAY_S:
            draw = draw or stack.enter_context(_bar(title, total))
            draw(done, pace())

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console, RenderableType
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.text import Text

    class Bar(Progress):
        def get_renderables(self) -> Iterator[RenderableType]:
            yield from super().get_renderables()
            if describe := _footer:
                yield Text(f"  {describe()}")

    console = Console(stderr=True)
    with Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=max(min(console.width - len(title) - 50, 40), 4)),
        TextColumn("{task.fields[pace]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total, pace="")
        yield lambda done, pace: bar.update(task, completed=done, pace=pace)
