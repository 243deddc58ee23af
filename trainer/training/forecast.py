"""How long a command has run, and how long it has to go, from the pace that it has shown.

Early stopping makes that a range: from no epoch validating better, to every epoch that is allowed.
Only the host's clock is read, so nothing here waits for a device.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from hopmill.progress import footer, say
from hopmill.sizes import format_duration

MEASURING_S = 1.0  # A pace of less time than this says too little.
QUIET_S = 5.0  # A command that has worked for less prints no forecast.
SCORING_COST = 1 / 3  # Of a row, where a training step's row costs 1. Only until it is measured.

Key = tuple[str, ...]  # A part's name, after those of the parts that it is within.


class Span(NamedTuple):
    least: float
    most: float


class Part(NamedTuple):
    """Of a command, such as a seed's training, or a member's within that."""

    name: str  # Parts of one name take about as long as each other.
    share: float = 1.0  # Its cost beside the others', for a guess until one of its name has ended.


@dataclass
class Pass:
    """An epoch's training or its validation. Its work is in rows, or in rounds of boosting."""

    work: int
    done: int = 0  # In this epoch.
    timed_work: int = 0  # Over all the epochs, as are the seconds.
    seconds: float = 0.0


class Pace:
    """Of one training."""

    def __init__(self, epoch_work: int, valid_rows: int = 0, finish_by: float = math.inf) -> None:
        self.training, self.validation = Pass(epoch_work), Pass(valid_rows)
        self.epochs_left, self._finish_by = Span(0, 0), finish_by
        self._advanced_at: float | None = None

    def begin_epoch(self, epochs_left: Span) -> None:
        """They include this one."""
        self.epochs_left, self.training.done, self.validation.done = epochs_left, 0, 0

    def ignore_step(self) -> None:
        """The next is not timed. Nor is the first, which pays for warming up."""
        self._advanced_at = None

    def advance(self, of: Pass, work: int) -> None:
        before, self._advanced_at = self._advanced_at, time.monotonic()
        of.done += work
        if before is not None:
            of.seconds, of.timed_work = (
                of.seconds + self._advanced_at - before,
                of.timed_work + work,
            )

    def seconds_for(self, work: float, valid_rows: float) -> float | None:
        training, validation = self.training, self.validation
        if not training.timed_work or training.seconds + validation.seconds < MEASURING_S:
            return None
        if not validation.timed_work:
            return (work + SCORING_COST * valid_rows) * training.seconds / training.timed_work
        scoring = valid_rows * validation.seconds / validation.timed_work
        return work * training.seconds / training.timed_work + scoring

    def epoch_seconds(self) -> float | None:
        return self.seconds_for(self.training.work, self.validation.work)

    def scored_row_seconds(self) -> float | None:
        return self.seconds_for(0, 1) if self.validation.work else None

    def left(self, now: float) -> Span | None:
        if not self.epochs_left.most:
            return Span(0, 0)
        if (epoch_seconds := self.epoch_seconds()) is None:
            return None
        spent = self.seconds_for(self.training.done, self.validation.done) or 0
        least, most = (epochs * epoch_seconds - spent for epochs in self.epochs_left)
        return _within(Span(least, most), self._finish_by - now)


@dataclass
class _UnderWay:
    key: Key
    share: float
    later: Sequence[Part]
    started: float


class Forecast:
    """A live display reads it from another thread, so its collections are replaced, not changed."""

    def __init__(
        self, started: float | None = None, finish_by: float = math.inf, scored_rows: int = 0
    ) -> None:
        """The trainings end by `finish_by`, and then so many rows are scored."""
        self._started = time.monotonic() if started is None else started
        self._finish_by, self._scored_rows = finish_by, scored_rows
        self._under_way: tuple[_UnderWay, ...] = ()  # From the outermost in.
        self._ended: dict[Key, tuple[float, float]] = {}  # The sums of their seconds and shares.
        self._row_seconds: dict[Key, float | None] = {}  # To score a row, by the latest of each.
        self._pace: Pace | None = None
        self._scoring_since: float | None = None
        self._quiet_until, self._has_announced = time.monotonic() + QUIET_S, False

    @contextmanager
    def shown(self) -> Iterator[None]:
        """For a whole command. All progress then shows it, and the end says how long it took."""
        with footer(self.describe):
            yield
        seconds = time.monotonic() - self._started
        say(f"Took {format_duration(seconds) if seconds < 60 else _as_clock(seconds)}.")

    @contextmanager
    def part(self, part: Part, later: Sequence[Part]) -> Iterator[None]:
        """`later` are those that follow it, within the same part."""
        outer, self._pace = self._under_way, None
        own = _UnderWay((*self._key, part.name), part.share, later, time.monotonic())
        self._under_way = (*outer, own)
        try:
            yield
        finally:
            self._under_way = outer
        self.remember(part, time.monotonic() - own.started)

    def remember(self, part: Part, seconds: float) -> None:
        """That it has ended, in this command or an earlier one."""
        so_far, shares = self._ended.get(key := (*self._key, part.name), (0.0, 0.0))
        self._ended = self._ended | {key: (so_far + seconds, shares + part.share)}

    def resume(self, seconds: float) -> None:
        """An earlier command gave so long to the parts under way, which their likes will need."""
        for part in self._under_way:
            part.started -= seconds

    @contextmanager
    def following(self, pace: Pace) -> Iterator[None]:
        """For as long as that training runs."""
        self._pace = pace
        try:
            yield
        finally:
            pace.begin_epoch(Span(0, 0))
            self._row_seconds = self._row_seconds | {self._key: pace.scored_row_seconds()}

    def after(self, line: str) -> str:
        """The line, with the forecast if the command has proved to be a long one."""
        return f"{line}; {self.describe()}" if time.monotonic() >= self._quiet_until else line

    def announcement(self) -> str | None:
        """Given once, as soon as the command is a long one and a pace is measured."""
        if self._has_announced or self._pace is None or time.monotonic() < self._quiet_until:
            return None
        if (seconds := self._pace.epoch_seconds()) is None:
            return None
        self._has_announced, (least, most) = True, self._pace.epochs_left
        epochs = f"{most:,}" if least == most else f"{least:,} to {most:,}"
        each = format_duration(seconds) if seconds >= 0.1 else f"{1000 * seconds:.0f} ms"
        why = "" if least == most else ", depending on early stopping"
        return self.after(f"about {each} an epoch, for {epochs} more{why}")

    @contextmanager
    def validating(self, rows: int) -> Iterator[None]:
        """For a validation that no `Pace` sees. It tells how long the final scoring will take."""
        started = time.monotonic()
        yield
        self._row_seconds = self._row_seconds | {self._key: (time.monotonic() - started) / rows}

    def begin_scoring(self) -> None:
        self._scoring_since = time.monotonic()

    def describe(self) -> str:
        so_far = f"{_as_clock(time.monotonic() - self._started)} so far"
        if (left := self.left()) is None or left.most < 1:
            return so_far
        least, most = (format_duration(max(round(each), 1)).replace(".0 s", " s") for each in left)
        span = most if least == most else f"{least} to {most}"
        is_scoring_unknown = self._scored_rows and self._scoring_seconds() is None
        return f"{so_far}, about {span} to go{' before scoring' if is_scoring_unknown else ''}"

    def left(self) -> Span | None:
        """In seconds. None until something has been measured."""
        now, scoring = time.monotonic(), self._scoring_seconds() or 0.0
        if self._scoring_since is not None:
            return _within(Span(*[self._scoring_since + scoring - now] * 2), math.inf)
        left = self._pace.left(now) if self._pace else None
        for part in reversed(self._under_way):
            left = self._left_from(part, left, now - part.started)
        if left is None:
            return None
        least, most = _within(left, self._finish_by - now)
        return Span(least + scoring, most + scoring)

    @property
    def _key(self) -> Key:
        return self._under_way[-1].key if self._under_way else ()

    def _left_from(self, part: _UnderWay, own: Span | None, spent: float) -> Span | None:
        """Of this part and those that follow it. `own` is what it has left, if that is measured."""
        ended = {key[-1]: sums for key, sums in self._ended.items() if key[:-1] == part.key[:-1]}
        seconds, shares = (sum(sums[at] for sums in ended.values()) for at in (0, 1))
        rates = {
            name: its_seconds / its_shares for name, (its_seconds, its_shares) in ended.items()
        }
        if own is None:
            if not ended:
                return None
            guess = max(part.share * rates.get(part.key[-1], seconds / shares) - spent, 0)
            own = Span(guess, guess)

        def with_later(left: float, usual_rate: float) -> float:
            return left + sum(share * rates.get(name, usual_rate) for name, share in part.later)

        # A part that is unlike any so far may go at their mean pace, or as slowly as the slowest.
        mean_rate = (seconds + spent + own.least) / (shares + part.share)
        slowest_rate = max([(spent + own.most) / part.share, *rates.values()])
        return Span(with_later(own.least, mean_rate), with_later(own.most, slowest_rate))

    def _scoring_seconds(self) -> float | None:
        """An ensemble is at least as slow as its slowest member."""
        pace = self._pace
        each = (*self._row_seconds.values(), pace.scored_row_seconds() if pace else None)
        measured = [seconds for seconds in each if seconds is not None]
        return self._scored_rows * max(measured) if measured else None


def _within(span: Span, limit: float) -> Span:
    return Span(*(max(min(seconds, limit), 0) for seconds in span))


def _as_clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
