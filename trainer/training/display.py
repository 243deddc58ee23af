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
from trainer.training.forecast import Pace, Span
from trainer.training.learner import History, Stopping

LOG_INTERVAL_S = 5.0
SPARKS = "▁▂▃▄▅▆▇█"
WIDTH = 24  # Of the bar and of each curve.


class Display:
    def __init__(self, stopping: Stopping, epoch_work: int, valid_rows: int = 0) -> None:
        """In each epoch, `track` is told of so much work, and then of so many validation rows."""
        control = stopping.control
        self._stopping, self._title, self._forecast = stopping, control.title, control.forecast
        self.pace, self._said = Pace(epoch_work, valid_rows, control.finish_by), time.monotonic()
        self._work, self._total, self._done, self._started = "starting", 0, 0, time.monotonic()
        self._noun = ""
        self._scores: list[Text] = []
        self._is_live = sys.stderr.isatty()
        self._live: AbstractContextManager[object] = nullcontext()
        if self._is_live:
            console = Console(stderr=True)
            self._live = Live(
                console=console, get_renderable=self._render, transient=True, redirect_stdout=False
            )

    @contextmanager
    def training(self, history: History) -> Iterator[None]:
        """The history is what an earlier command has left, if any."""
        self._forecast.resume(sum(epoch["seconds"] for epoch in history.epochs))
        self._begin_epoch(history)
        with self._forecast.following(self.pace), self._live:
            yield

    @contextmanager
    def track(
        self, work: str, total: int, noun: str, is_validation: bool = False
    ) -> Iterator[Callable[[int], None]]:
        def advance(count: int) -> None:
            self._done += count
            self.pace.advance(self.pace.validation if is_validation else self.pace.training, count)
            if announcement := self._forecast.announcement():
                self._say(f"{self._title}: {announcement}")
            if log:
                log(count)

        self._work, self._total, self._noun = work, total, noun
        self._done, self._started = 0, time.monotonic()
        logged = nullcontext() if self._is_live else progress(f"{self._title}, {work}", total, noun)
        with logged as log:
            yield advance

    def show(self, history: History) -> None:
        """After each epoch."""
        self._begin_epoch(history)
        last, show = history.epochs[-1], metric_named(history.metric).show
        scores = {"train_loss": f"loss {last['train_loss']:.4f}"}
        if "valid" in last:  # A refit has none.
            scores["valid"] = f"valid {history.metric} {show(last['valid'])}"
        if self._is_live:
            lines = [
                f"{_curve([epoch[key] for epoch in history.epochs])} {score}"
                for key, score in scores.items()
            ]
            if "valid" in last:
                best = f"best {show(history.best['valid'])} in epoch {history.best_epoch + 1}"
                left = self.pace.epochs_left.least
                lines.append(f"{best}; stops after {left} more epochs unless it improves")
            self._scores = [*map(_indented, lines)]
        elif time.monotonic() - self._said >= LOG_INTERVAL_S:
            line = f"{self._title}, epoch {len(history.epochs)}: {', '.join(scores.values())}"
            self._say(self._forecast.after(line))

    def _say(self, line: str) -> None:
        self._said = time.monotonic()
        say(line)

    def _begin_epoch(self, history: History) -> None:
        least = self._stopping.epochs_left(history)
        most = self._stopping.most - len(history.epochs) if least else 0
        self.pace.begin_epoch(Span(least, most))

    def _render(self) -> Group:
        done, total, seconds = self._done, self._total, time.monotonic() - self._started
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(" "),
            ProgressBar(max(total, 1), done, width=WIDTH),
            Text(describe_pace(done, total, self._noun, seconds) if done else "", no_wrap=True),
        )
        title = Text(f"{self._title}, {self._work}", style="bold")
        return Group(title, line, *self._scores, _indented(self._forecast.describe()))


def _indented(line: str) -> Text:
    return Text(f"  {line}", no_wrap=True, overflow="ellipsis")


def _curve(values: Sequence[float]) -> str:
    means = np.array([span.mean() for span in np.array_split(values, min(len(values), WIDTH))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(SPARKS) - 1)
    return "".join(SPARKS[round(height)] for height in heights).ljust(WIDTH)
