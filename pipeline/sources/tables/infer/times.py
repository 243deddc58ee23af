"""How the `time` columns are written, and whether they can be compared with one another."""

import re

import numpy as np
import pyarrow as pa

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.clock import Clock
from pipeline.sources.tables.cells import is_number, is_text, matches
from pipeline.sources.tables.dates import as_text, look_like_dates
from pipeline.sources.tables.description import Description
from pipeline.sources.tables.infer.kinds import holds_numbers, infer_day_first
from pipeline.sources.tables.schema import Columns, Schema
from pipeline.sources.tables.times import DATE_ADVICE, UNIX_UNITS, ZONE_ADVICE, have_zones, in_utc

# As in 20200328 and 20200328143000. With the hour alone, it could as well be Unix seconds.
PACKED_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-6]\d){1,2})?(\.0)?$"
TIME_NAME = re.compile(r"(?i)(^|[\W_])(time|timestamp|datetime|date|ts)$|._at$")


def infer_clock(description: Description, schema: Schema) -> Clock | None:
    """None if no table has times."""
    timed = [columns for columns in schema.tables if columns.find("time")]
    zone, filled = description.time_zone, []
    for columns in timed:
        (index,) = columns.find("time")
        if any(index in columns.find(role) for role in ("id", "source", "target", "label")):
            raise columns.error(f"{columns.show([index])} is the time, and has another use too.")
        if columns.sample.rows:
            _infer_format(columns, index)
            filled.append(columns)
    if not timed:
        return None

    dated = [columns for columns in filled if columns.spec.time_format != "numbers"]
    if dated and (plain := [columns for columns in filled if columns not in dated]):
        raise description.error(
            f"{plain[0].name}.time",
            f"holds numbers, and {dated[0].name}.time dates. Write both as dates or, if the "
            "numbers count from 1970, say "
            f"{plain[0].name.saying('time_format: unix_seconds')} or `unix_milliseconds`.",
        )
    if zone is not None:
        try:
            in_utc(np.zeros(1), zone)
        except pa.ArrowInvalid as error:
            raise description.error(
                "time_zone", f"is {show(zone)}, and must be such as UTC, +02:00 or Europe/Paris."
            ) from error
    found = {is_zoned: columns for columns in dated for is_zoned in _zonedness(columns)}
    if len(found) == 2 and zone is None:
        zoned, unzoned = (found[each].show(found[each].find("time")) for each in (True, False))
        raise InputError(f"Times in {zoned} have a zone, and some in {unzoned} none. {ZONE_ADVICE}")
    return Clock(bool(dated), bool(dated) and (zone is not None or True in found), zone)


def _zonedness(columns: Columns) -> set[bool]:
    if columns.spec.time_format in UNIX_UNITS:
        return {True}
    (cells,) = columns.sample.values(columns.find("time")).values()
    # Of a Parquet column of numbers, such as 20200328, no cells are read.
    return {False} if is_number(cells.type) else set(have_zones(cells).tolist())


def _infer_format(columns: Columns, index: int) -> None:
    cells = columns.sample.values([index])[index]
    if columns.spec.time_format is None:
        if look_like_dates(cells) or _are_packed_dates(columns, index):
            columns.update_spec(time_format="dates")
        elif not len(cells) or holds_numbers(cells, is_typed=False):
            columns.update_spec(time_format="numbers")
        else:
            example = show(columns.sample.texts(index, 1)[0])
            raise columns.error(
                f"{columns.name}.time has {example}, which is neither a date nor a number. "
                f"{DATE_ADVICE}."
            )
    if columns.spec.time_format == "dates":
        infer_day_first(columns, {index: cells})


def _are_packed_dates(columns: Columns, index: int) -> bool:
    cells = columns.sample.cells(index)
    is_plain = is_text(cells.type) or is_number(cells.type)
    return is_plain and bool(matches(as_text(cells), PACKED_DATE).all())


def likely_times(columns: Columns) -> list[int]:
    """The columns of a table with no `time` that look as if they could be that."""
    if columns.spec.time is not None:
        return []
    names, unused = columns.table.names, columns.unused
    unused = [index for index in unused if index not in columns.find("ignore")]
    dated = [at for at, cells in columns.sample.values(unused).items() if look_like_dates(cells)]
    return dated or [
        at for at in (*unused, *columns.find("features")) if TIME_NAME.search(names[at])
    ]
