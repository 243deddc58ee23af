"""Cells as dates, and those as days since the start of 1970. A time with no zone is in UTC."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.wording import show
from pipeline.sources.base import RowError
from pipeline.sources.tables.cells import ADVICE, Place, are_missing, is_number, is_text, matches

CLOCK = (
    r"(?:[ T,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone>\d\d):?(?P<part>\d\d)?)?)?"
)
YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{CLOCK}$"
# Only slashes go with a short year, as 1.2.30 is more likely a version.
YEAR_LAST = rf"(?:\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d){CLOCK}$"
FIELDS = rf"^(?P<first>\d+)[-/.](?P<middle>\d+)[-/.](?P<last>\d+){CLOCK}$"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
# As in 4 Mar 2020, 04-MAR-20 and March 4th, 2020. Each has its order of the day and the month.
MONTH, DAY = rf"({'|'.join(MONTHS)})(?:{MONTH_ENDINGS})?\.?", r"(\d\d?)(?:st|nd|rd|th)?"
NAMED = {rf"{DAY}[ /-]{MONTH}": r"\2/\1", rf"{MONTH} {DAY}": r"\1/\2"}
NO_DATE = "0000-00-00"  # As MySQL writes a missing one.
YEAR_AND_MONTH = r"\d{4}-(0[1-9]|1[0-2])$"
# Digits alone, as in 20200328, 202003281430 and 20200328143000.
PACKED_DAY, PACKED_TIME = r"\d{8}(\.0)?$", r"\d{12}(\d\d)?(\.0)?$"
SHORT_FORMS = rf"\d{{4}}-\d\d$|{PACKED_DAY}|{PACKED_TIME}"
# A year of two digits between these two could be a birth or a loan's end, and is refused.
LAST_SHORT_YEAR, FIRST_SHORT_YEAR = 35, 69
SECONDS_A_DAY = 86_400
UNITS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

Floats = NDArray[np.float64]


def is_date_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def as_text(cells: pa.Array) -> pa.Array:
    """Of text or numbers. Arrow alone would write the float 20200328143000 with an exponent."""
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):  # Some are not whole.
            cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
    return pc.utf8_trim_whitespace(cells.cast(pa.string()))


def look_like_dates(cells: pa.Array) -> bool:
    """Of cells that are not empty. One stray word does not make a column one of text."""
    if not is_text(cells.type):
        return is_date_type(cells.type)
    if len(cells) and matches(cells, YEAR_AND_MONTH).all():
        return True
    is_date = ~matches(cells, SHORT_FORMS) & matches(_in_full(cells), f"{YEAR_FIRST}|{YEAR_LAST}")
    return bool(2 * is_date.sum() > len(cells))


def possible_orders(cells: pa.Array) -> set[bool] | None:
    """The values of `day_first` that these cells allow, or None if no cell has its year last."""
    if not is_text(cells.type) or not len(cells := cells.filter(matches(cells, YEAR_LAST))):
        return None
    fields = _fields(cells)
    if (fields["first"] > 12).any() or matches(cells, r"\d+\.").all():
        return {True}
    return {False} if (fields["middle"] > 12).any() else {True, False}


def as_days(cells: pa.Array, day_first: bool | None, place: Place) -> Floats:
    """NaN where a cell is empty."""
    return as_seconds(cells, day_first, place) / SECONDS_A_DAY


def as_seconds(cells: pa.Array, day_first: bool | None, place: Place) -> Floats:
    if cells.null_count == len(cells):
        return np.full(len(cells), np.nan)
    if is_date_type(cells.type):
        return _stamps_as_seconds(cells)
    if not is_text(cells.type) and not is_number(cells.type):
        raise RowError(f"{place(0)}: it holds {cells.type}, and no date", ADVICE)
    text = as_text(cells)
    text = pc.if_else(are_missing(text) | matches(text, NO_DATE), None, text)
    for zone in (None, "UTC"):
        try:
            return _stamps_as_seconds(text.cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            pass  # Arrow reads only ISO 8601, and only with zones throughout or with none.
    seconds = _parse(text, day_first)
    if (is_wrong := np.isnan(seconds) & np.asarray(text.is_valid())).any():
        cell = text[row := int(is_wrong.argmax())]
        advice = f"Write it as 2020-03-28, with all of its year, or check `day_first`. {ADVICE}"
        raise RowError(f"{place(row)}: {show(cell.as_py())} cannot be read as a date", advice)
    return seconds


def _stamps_as_seconds(cells: pa.Array) -> Floats:
    stamps = cells.cast(pa.timestamp("ms")) if pa.types.is_date(cells.type) else cells
    counts = stamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(counts / UNITS_A_SECOND[stamps.type.unit])


def _in_full(cells: pa.Array) -> pa.Array:
    """With the year first, where a date names its month or has only one, or has no separators."""
    if matches(cells, SHORT_FORMS).any():
        cells = pc.replace_substring_regex(cells, r"^(\d{4}-\d\d)$", r"\1-01")
        for time, written in (("", ""), (r"(\d\d)" * 2, r" \4:\5"), (r"(\d\d)" * 3, r" \4:\5:\6")):
            packed = rf"^(\d{{4}})(\d\d)(\d\d){time}(\.0)?$"
            cells = pc.replace_substring_regex(cells, packed, rf"\1-\2-\3{written}")
    if not matches(cells, rf"(?i)(\d.{{1,3}})?{MONTH}").any():
        return cells
    for pattern, order in NAMED.items():
        for digits, zeros in ((4, ""), (2, "00")):
            whole = rf"(?i)^{pattern},?[ /-](\d{{{digits}}})\b"
            cells = pc.replace_substring_regex(cells, whole, rf"{zeros}\3/{order}")
    for number, name in enumerate(MONTHS, 1):
        cells = pc.replace_substring_regex(cells, rf"(?i)^(\d{{4}})/{name}/", rf"\1/{number}/")
    return cells


def _fields(cells: pa.Array) -> dict[str, Floats]:
    """Each as a number, and 0 where it is absent."""
    found, fields = pc.extract_regex(cells, FIELDS), {}
    for name, text in zip(found.type.names, found.flatten(), strict=True):
        if name in ("half", "sign"):
            fields[name] = 1.0 * matches(text, "[Pp+]") - matches(text, "[Aa-]")
        else:
            numbers = pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64())
            fields[name] = numbers.fill_null(0).to_numpy()
    return fields


def _parse(text: pa.Array, day_first: bool | None) -> Floats:
    """NaN where a cell is no date."""
    has_whole_year, text = matches(text, YEAR_FIRST), _in_full(text)
    is_year_first = matches(text, YEAR_FIRST)
    is_date = is_year_first | (matches(text, YEAR_LAST) & (day_first is not None))
    fields = _fields(pc.if_else(is_date, text, None))
    first, middle, last = fields["first"], fields["middle"], fields["last"]
    year_last = (last, middle, first) if day_first else (last, first, middle)
    year, month, day = np.where(is_year_first, (first, middle, last), year_last)
    is_short = (year < 100) & ~has_whole_year
    is_date &= ~is_short | (year <= LAST_SHORT_YEAR) | (year >= FIRST_SHORT_YEAR)
    year += is_short * np.where(year <= LAST_SHORT_YEAR, 2000, 1900)

    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = ((months + step).astype("datetime64[D]").astype(np.float64) for step in (0, 1))
    hour = np.where(fields["half"], fields["hour"] % 12 + 12 * (fields["half"] > 0), fields["hour"])
    zone_minutes = fields["sign"] * (60 * fields["zone"] + fields["part"])
    seconds = 60 * (60 * hour + fields["minute"] - zone_minutes) + fields["second"]
    is_date &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    is_date &= (fields["hour"] <= 24) & (fields["minute"] < 60) & (fields["second"] < 61)
    return np.where(is_date, (start + day - 1) * SECONDS_A_DAY + seconds, np.nan)
