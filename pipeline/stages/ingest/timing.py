"""What the settings make of the tables' times: which edges count, and whether rows are timed."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import Preparation
from hopmill.errors import InputError
from hopmill.history import AS_OF, SCORE_NOW, TIMED_ROWS
from hopmill.wording import counted, show
from pipeline.sources.clock import Clock
from pipeline.sources.tables.cells import Place, is_number
from pipeline.sources.tables.infer.times import likely_times
from pipeline.sources.tables.schema import Columns, EdgeTable, Schema
from pipeline.sources.tables.times import TimeReader, are_bare_days, are_within_days, parse_time
from pipeline.stages.ingest.settings import AFTER_THE_LAST_EDGE, IngestSettings

# Unix times and a spreadsheet's days are above this. Below it, times may be far apart by design.
LEAST_COUNTED_TIME = 1e4
UNIT_RATIO = 100
NO_TIMED_EDGES = "and no table of edges has `time`. Name the column of their times in dataset.yaml."


@dataclass(frozen=True)
class Timing:
    clock: Clock | None
    as_of: float | None  # An edge at this time or later is left out.
    has_timed_rows: bool
    by_days: Columns | None  # A table of edges that does not say when in their days they were.

    @classmethod
    def of(cls, schema: Schema, settings: IngestSettings, like: Preparation | None) -> "Timing":
        """Raises if the tables do not suit the settings."""
        has_times = any(each.columns.find("time") for each in schema.relations)
        if settings.timed_rows and not has_times:
            raise InputError(f"The rows are to be nodes at given times, {NO_TIMED_EDGES}")
        _check_rows(schema, settings, like)
        by_days = next((r.columns for r in schema.relations if _has_only_days(r.columns)), None)
        timing = cls(schema.clock, None, settings.timed_rows, by_days)
        if settings.as_of == AFTER_THE_LAST_EDGE:
            return timing
        if schema.clock is None:
            raise InputError(f"{AS_OF} is {show(settings.as_of)}, {NO_TIMED_EDGES}")
        as_of = parse_time(settings.as_of, schema.clock, AS_OF)
        timing.check_days(np.array([as_of]), lambda _: AS_OF)
        return replace(timing, as_of=as_of)

    def check_days(self, times: NDArray[np.float64], place: Place) -> None:
        """Refuses a time within a day, if it would see the edges of the rest of that day."""
        if not (self.by_days and self.clock):
            return
        if (is_within := are_within_days(times, self.clock)).any():
            row, edges = int(is_within.argmax()), self.by_days
            raise InputError(
                f"{place(row)}: the time {self.clock.show(times[row])} is within a day, and "
                f"{edges.show(edges.find('time'))} has only days, so that day's edges may have "
                f"come before it or after. Say {edges.name.saying('day_end: true')} in "
                "dataset.yaml if they may have come after, or `day_end: false` if all were known "
                "at midnight."
            )

    def check_units(self, edges: tuple[float, float], rows: tuple[float, float]) -> None:
        """Refuses times that differ as seconds and milliseconds do. Each is a first and a last."""
        for early, late in ((edges, rows), (rows, edges)):
            if self.clock and LEAST_COUNTED_TIME < early[1] < late[0] / UNIT_RATIO:
                shown = (" to ".join(map(self.clock.show, each)) for each in (edges, rows))
                raise InputError(
                    "The edges' times are from {}, and the rows' from {}, so the two seem to be in "
                    "different units. Check `time_format` of each table in dataset.yaml, or write "
                    "both as dates.".format(*shown)
                )

    def reader(self, columns: Columns) -> TimeReader | None:
        return TimeReader(columns, self.clock) if self.clock and columns.find("time") else None

    def stores(self, edges: EdgeTable) -> bool:
        return self.has_timed_rows and bool(edges.columns.find("time"))

    def cuts(self, edges: Columns) -> bool:
        return self.as_of is not None and bool(edges.find("time"))

    def are_later(self, times: NDArray[np.float64]) -> NDArray[np.bool_]:
        return times >= (np.inf if self.as_of is None else self.as_of)

    def describe(self, schema: Schema, later_edges: int) -> str:
        """What the times do or, for a table that names none, what they would do."""
        tables = [each.columns for each in schema.relations if not each.reads_keys]
        tables += [columns for columns in schema.types[0].tables if columns.kind == "labels"]
        said = [c.show(c.find("time")) for c in schema.tables if c.find("time")]
        if self.clock and self.as_of is not None:
            as_of = self.clock.show(self.as_of)
            said.append(f"{counted(later_edges, 'edge')} at or after {as_of} left out")
        elif self.clock and not self.has_timed_rows:
            said.append(
                f"the labels have none, so every edge counts. If they tell what came after some "
                f"time, give that as {AS_OF}"
            )
        if self.has_timed_rows:
            said.append("a row sees only the edges before its time")
        if self.clock and (timeless := _timeless(schema)):
            said.append(f"taken as timeless, and so as known from the start: {timeless}")
        for columns in tables:
            for index in likely_times(columns)[:1]:
                key = columns.name.saying(f"time: {columns.reference(index)}")
                effect = (
                    "each label would see only the edges before its time"
                    if columns.kind == "labels"
                    else f"labels with a `time`, or {AS_OF}, would keep later edges from leaking in"
                )
                said.append(
                    f"{columns.show([index])} looks like a time, and is not used as one. With "
                    f"{key} in dataset.yaml, {effect}"
                )
        return "; ".join(said)


def _has_only_days(columns: Columns) -> bool:
    if columns.spec.time_format != "dates" or columns.spec.day_end is not None:
        return False
    (index,) = columns.find("time")
    cells = columns.sample.values([index])[index]
    if is_number(cells.type):  # Of such a column, `values` has no cells.
        cells = columns.sample.cells(index)
    return bool(are_bare_days(cells).all())


def _timeless(schema: Schema) -> str:
    paths = [columns.path for columns in schema.node_tables if columns.has_features]
    paths += [each.columns.path for each in schema.relations if not each.columns.find("time")]
    return ", ".join(dict.fromkeys(paths))


def _check_rows(schema: Schema, settings: IngestSettings, like: Preparation | None) -> None:
    timed = schema.types[0].giving("time")
    if timed and not (settings.timed_rows and (like is None or like.settings.get(TIMED_ROWS))):
        cause = "the run of --like had no timed rows" if like else f"{TIMED_ROWS} is false"
        raise InputError(f"The labels have `time`, and {cause}. Leave one of the two out.")
    if settings.score_now and not (like and settings.timed_rows):
        raise InputError(f"{SCORE_NOW} needs --like, with a run whose labels had `time`.")
    if not settings.timed_rows:
        return
    if settings.adds_plain_counts:
        raise InputError(
            "ingest.edge_counts would count the edges after a row's time. Leave it out: timed "
            "rows have each relation's counts as of their time."
        )
    for role in ("label", "split"):
        for columns in (c for c in schema.types[0].tables if c is not timed and c.find(role)):
            key = f"`{columns.kind}: none`"
            if columns.kind in ("nodes", "features"):
                key = columns.name.saying(f"{role}: none")
            raise InputError(
                f"{columns.show(columns.find(role))} gives each node one {role}, and the rows are "
                f"nodes at given times. Put it in a table of labels that has `time`, or say {key} "
                "in dataset.yaml."
            )
