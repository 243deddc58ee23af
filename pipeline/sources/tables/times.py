"""The cells of a `time` column, as the numbers of the graph's clock."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.base import RowError
from pipeline.sources.clock import DAY, LARGEST_TIME, SECOND, Clock
from pipeline.sources.tables.cells import Place, is_number, is_text, matches
from pipeline.sources.tables.dates import PACKED_TIME, Floats, as_seconds, as_text
from pipeline.sources.tables.numbers import NUMBER, NumberReader
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns

WITH_ZONE = r".*(T\d\d|\d:\d\d)[\d:.]* ?([AaPp][Mm])? ?(Z|UTC|GMT|[+-]\d\d)"
UNIX_UNITS = {"unix_seconds": SECOND, "unix_milliseconds": SECOND / 1000}
ZONE_ADVICE = (
    "Say which zone the times without one are in, as `time_zone: UTC` or `time_zone: Europe/Paris` "
    "at the top of dataset.yaml."
)
DATE_ADVICE = "Write it as 2020-03-28 or 2020-03-28 14:30:00, with all of its year"
LARGEST_DATE = 2.5e17  # In microseconds. It is in the year 9892.


def have_zones(cells: pa.Array) -> NDArray[np.bool_]:
    if is_text(cells.type):
        return matches(cells, WITH_ZONE)
    return np.full(len(cells), pa.types.is_timestamp(cells.type) and cells.type.tz is not None)


def in_utc(times: Floats, zone: str) -> Floats:
    """An hour that the clocks repeat is taken for its first pass."""
    local = pa.array(times.astype(np.int64), pa.timestamp("us"))
    stamps = pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
    return np.asarray(stamps.cast(pa.int64()), np.float64)


def _local(times: Floats, clock: Clock) -> Floats:
    """As a clock on the wall shows them."""
    stamps = pa.array(times.astype(np.int64), pa.timestamp("us", clock.zone))
    return np.asarray(pc.local_timestamp(stamps).cast(pa.int64()), np.float64)


def are_within_days(times: Floats, clock: Clock) -> NDArray[np.bool_]:
    """Whether each is after a midnight."""
    return np.asarray(_local(times, clock) % DAY != 0)


def are_bare_days(cells: pa.Array) -> NDArray[np.bool_]:
    """Of dates: whether each is written with no time of day."""
    if is_text(cells.type) or is_number(cells.type):
        return ~matches(as_text(cells), rf".*(:|\dT\d)|{PACKED_TIME}")
    return np.full(len(cells), pa.types.is_date(cells.type))


def just_after(time: float, clock: Clock) -> float:
    """The next day, second or whole number, whichever is as coarse as this time."""
    if not clock.is_dated:
        return max(time + time.is_integer(), math.nextafter(time, math.inf))
    if are_within_days(np.array([time]), clock)[0]:
        return (time // SECOND + 1) * SECOND
    tomorrow = _local(np.array([time]), clock) + DAY
    return float((in_utc(tomorrow, clock.zone) if clock.zone else tomorrow)[0])


def _dates(
    cells: pa.Array, clock: Clock, day_first: bool | None, place: Place, day_end: bool | None = None
) -> Floats:
    """Whole microseconds, so that one moment is one number however it is written."""
    times = (as_seconds(cells, day_first, place) * SECOND).round()
    if day_end:
        times += (DAY - 1) * are_bare_days(cells)
    is_given, has_zone = ~np.isnan(times), have_zones(cells)
    if clock.zone is not None:
        times[is_given & ~has_zone] = in_utc(times[is_given & ~has_zone], clock.zone)
    elif (is_odd := is_given & (has_zone != clock.is_zoned)).any():
        row = int(is_odd.argmax())
        has = "a zone, and other times have none" if has_zone[row] else "no zone, as others have"
        raise InputError(f"{place(row)}: the time {show(str(cells[row]))} has {has}. {ZONE_ADVICE}")
    return times


@dataclass(frozen=True)
class TimeReader:
    columns: Columns
    clock: Clock

    @property
    def index(self) -> int:
        return self.columns.find("time")[0]

    def read(self, rows: Piece, cells: pa.Array, is_needed: NDArray[np.bool_] | bool) -> Floats:
        """NaN where a row has no time and needs none."""
        spec, name = self.columns.spec, self.columns.name

        def place(row: int) -> str:
            return f"{rows.place(row)}, column {show(self.columns.table.names[self.index])}"

        try:
            if spec.time_format == "dates":
                times = _dates(cells, self.clock, spec.day_first, place, spec.day_end)
            else:
                times = self._numbers(rows, cells)
        except RowError as error:
            advice = "Mend it, or check `time_format`"
            if spec.time_format == "dates":
                advice = f"{DATE_ADVICE}, or check `day_first`"
            raise InputError(f"{error.problem}. {advice} of {name} in dataset.yaml.") from error
        largest = LARGEST_DATE if self.clock.is_dated else LARGEST_TIME
        if (is_wrong := ~(abs(times) < largest) & is_needed).any():
            row = int(is_wrong.argmax())
            if np.isnan(times[row]):
                raise InputError(
                    f"{place(row)}: the time is empty, and {name}.time names that column. Give "
                    "the row its time, or leave the row out."
                )
            raise InputError(
                f"{place(row)}: the time {cells[row]} is out of range. Mend it, or check "
                f"`time_format` of {name} in dataset.yaml."
            )
        return times

    def _numbers(self, rows: Piece, cells: pa.Array) -> Floats:
        out = np.empty((len(rows), 1))
        NumberReader(self.columns.numbers("time")).convert(rows, [cells], out)
        unit = UNIX_UNITS.get(str(self.columns.spec.time_format))
        return out[:, 0] if unit is None else (out[:, 0] * unit).round()


def parse_time(text: str, clock: Clock, setting: str) -> float:
    """Of a setting. It must be of the kind that the tables' times are."""
    if not clock.is_dated:
        if re.fullmatch(NUMBER, text, re.IGNORECASE) and abs(float(text)) < LARGEST_TIME:
            return float(text)
        raise InputError(f"{setting} is {show(text)}, and must be a number, as the times are.")
    try:
        time = float(_dates(pa.array([text]), clock, None, lambda _: setting)[0])
    except RowError:
        time = np.nan
    if np.isnan(time):
        raise InputError(f"{setting} is {show(text)}, and the times are dates. {DATE_ADVICE}.")
    return time
