"""Which separator and quotes a text file uses."""

import re

import numpy as np

from hopmill.errors import InputError
from pipeline.kernels.text import BACKSLASHED, BAD_QUOTE, DATA, DOUBLED, UNQUOTED
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.records import Dialect, Records

SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
QUOTINGS = {"doubled": DOUBLED, "backslash": BACKSLASHED, "none": UNQUOTED}


def find_dialect(name: str, text: bytes, is_whole: bool, spec: TableSpec) -> Dialect:
    """The one that cuts the most lines of the sample into the same number of fields."""
    quotings = [DOUBLED, BACKSLASHED][: 1 + (b'\\"' in text)]
    fits: dict[str, tuple[int, Dialect]] = {}
    for separator in [spec.separator] if spec.separator else SEPARATORS:
        dialects = (
            Dialect(separator, quoting, spec.comments is not False)
            for quoting in ([QUOTINGS[spec.quotes]] if spec.quotes else quotings)
        )
        tried = [(_fit(Records.split(text, each, is_whole), spec), each) for each in dialects]
        fits[separator] = max(tried, key=lambda pair: pair[0])
    if len(fits) > 1 and 2 * len(re.findall(rb"(?m)^.*?([,;|] | [,;|])", text)) > fits[" "][0]:
        del fits[" "]  # The spaces are padding, as in `a, b`.

    most = max(lines for lines, _ in fits.values())
    best = [separator for separator, (lines, _) in fits.items() if lines == most]
    if not most:  # One column.
        return fits[spec.separator or ","][1]
    if best[0] in ",;" and " " in best:
        best.remove(" ")
    if best[0] == "," and len(best) > 1 and not re.search(rb"(?<!\d),|,(?!\d)", text):
        best.remove(",")  # They are decimal commas.
    if len(best) > 1 and best[0] != "\t":
        raise InputError(
            f"{name}, line 1: the fields could be separated by {SEPARATORS[best[0]]} or by "
            f'{SEPARATORS[best[1]]}. Say which in dataset.yaml, such as `separator: "{best[0]}"`.'
        )
    return fits[best[0]][1]


def usual_width(records: Records, spec: TableSpec) -> int:
    """The commonest number of fields. On a tie the last line decides, as titles come first."""
    is_data = np.isin(records.kinds, (DATA, BAD_QUOTE)) & (records.lines > spec.skip_lines)
    if not len(widths := records.widths[is_data]):
        return 0
    counts = np.bincount(widths)
    return int(widths[-1] if counts[widths[-1]] == counts.max() else counts.argmax())


def _fit(records: Records, spec: TableSpec) -> int:
    width = usual_width(records, spec)
    is_data = (records.kinds == DATA) & (records.lines > spec.skip_lines)
    return int(np.count_nonzero(is_data & (records.widths == width))) if width > 1 else 0
