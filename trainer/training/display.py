"""How a training is going: live on a terminal, and an occasional plain line in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hopmill.progress import describe_pace, progress, say
from trainer.metrics import metric_named
from trainer.training.learner import History

LOG_INTERVAL_S = 5.0
SPARKS = "▁▂▃▄▅▆▇█"
WIDTH = 24  # Of the bar and of each curve.


class Display:
    def __init__(self, title: str, metric: str) -> None:
        self._title, self._metric, self._said = title, metric, time.monotonic()
        self._work, self._total, self._done, self._started = "starting", 0, 0, time.monotonic()
        self._scores: list[Text] = []
        self._is_live = sys.stderr.isatty()
        self.live: AbstractContextManager[object] = nullcontext()  # Enter it while training.
        if self._is_live:
            console = Console(stderr=True)
            self.live = Live(
                console=console, get_renderable=self._render, transient=True, redirect_stdout=False
            )

    @contextmanager
    def track(self, work: str, total: int, noun: str) -> Iterator[Callable[[int], None]]:
        def advance(count: int) -> None:
            self._done += count

        if self._is_live:
            self._work, self._total, self._done, self._started = work, total, 0, time.monotonic()
            yield advance
        else:
            with progress(f"{self._title}, {work}", total, noun) as logged:
                yield logged

    def show(self, history: History, epochs_left: int) -> None:
        last, count = history.epochs[-1], len(history.epochs)
        if "valid" not in last:  # A refit has only its progress to show.
            return
        show = metric_named(self._metric).show
        loss, score = (
            f"loss {last['train_loss']:.4f}",
            f"valid {self._metric} {show(last['valid'])}",
        )
        if self._is_live:
            best = f"best {show(history.best['valid'])} in epoch {history.best_epoch + 1}"
            lines = (
                f"{_curve([epoch['train_loss'] for epoch in history.epochs])} {loss}",
                f"{_curve([epoch['valid'] for epoch in history.epochs])} {score}",
                f"{best}; stops in {epochs_left} unless it improves",
            )
            self._scores = [Text(f"  {line}", no_wrap=True, overflow="ellipsis") for line in lines]
        elif time.monotonic() - self._said >= LOG_INTERVAL_S:
            self._said = time.monotonic()
            say(f"{self._title}, epoch {count}: {loss}, {score}")

    def _render(self) -> Group:
        done, total, seconds = self._done, self._total, time.monotonic() - self._started
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(" "),
            ProgressBar(max(total, 1), done, width=WIDTH),
            Text(describe_pace(done, total, "nodes", seconds) if done else "", no_wrap=True),
        )
        return Group(Text(f"{self._title}, {self._work}", style="bold"), line, *self._scores)


def _curve(values: Sequence[float]) -> str:
    means = np.array([span.mean() for span in np.array_split(values, min(len(values), WIDTH))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(SPARKS) - 1)
    return "".join(SPARKS[round(height)] for height in heights).ljust(WIDTH)
