"""Splits delimited text into records and fields.

CSV libraries give rows or an error. This gives every line a kind and a number, and lets records
differ in width, so that the caller can tell titles from data and name the line that is wrong.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import kernel

TAB, LF, CR, SPACE, QUOTE, HASH, PERCENT, BACKSLASH = b'\t\n\r "#%\\'
WHITESPACE = SPACE  # As a separator: any run of spaces and tabs.
# How a quote is written inside quotes; or, that quotes mean nothing.
DOUBLED, BACKSLASHED, UNQUOTED = range(3)
# A record's kind. EMPTY has separators and no values. MARKED starts as a comment does, but with no
# space after the mark, as a hashtag would.
DATA, BLANK, EMPTY, COMMENT, MARKED, BAD_QUOTE = range(6)


@kernel
def split_records(
    text: NDArray[np.uint8],
    is_last: bool,
    separator: int,
    quoting: int,
    has_comments: bool,
    characters: NDArray[np.uint8],
    offsets: NDArray[np.int32],
    starts: NDArray[np.int32],
    lines: NDArray[np.int32],
    kinds: NDArray[np.uint8],
) -> tuple[int, int]:
    """Returns the number of whole records, and the bytes that they take.

    Field f is characters[offsets[f]:offsets[f + 1]], without its quotes or the spaces around it.
    Record r has fields starts[r] to starts[r + 1], and lines[r] line ends before it. Each output
    needs room for len(text) + 2. Unless `is_last`, a record that reaches the end is not whole.
    """
    size = len(text)
    at = line = fields = filled = records = used = 0
    offsets[0] = starts[0] = lines[0] = 0
    tab_is_space = separator != TAB
    also_separator = TAB if separator == WHITESPACE else separator
    while at < size:
        # A byte-order mark starts the file, or any line of files that were joined.
        if text[at] == 0xEF and at + 2 < size and text[at + 1] == 0xBB and text[at + 2] == 0xBF:
            at += 3
        kind, first_field, first_character, has_quotes = DATA, fields, filled, False
        while True:
            while at < size and (text[at] == SPACE or (text[at] == TAB and tab_is_space)):
                at += 1
            byte = text[at] if at < size else LF
            if fields == first_field:
                if has_comments and (byte in (HASH, PERCENT)):
                    after = text[at + 1] if at + 1 < size else LF
                    kind = COMMENT if after <= SPACE or after == byte else MARKED
            elif separator == WHITESPACE and (byte in (LF, CR)):
                break

            closed = -1
            if byte == QUOTE and quoting != UNQUOTED and kind == DATA:
                has_quotes, kind = True, BAD_QUOTE
                at += 1
                while at < size:
                    byte, after = text[at], text[at + 1] if at + 1 < size else LF
                    at += 1
                    if byte == QUOTE and after != QUOTE:
                        kind, closed = DATA, filled
                        break
                    is_escape = quoting == BACKSLASHED and byte == BACKSLASH
                    if byte == QUOTE or (is_escape and (after in (QUOTE, BACKSLASH))):
                        byte = after
                        at += 1
                    line += byte == LF or (byte == CR and after != LF)
                    characters[filled] = byte
                    filled += 1

            kept = filled
            while at < size:
                byte = text[np.uint64(at)]
                if byte in (separator, also_separator, LF, CR):
                    break
                characters[np.uint64(filled)] = byte
                filled += 1
                at += 1
                if byte != SPACE and byte != TAB:
                    kept = filled
            if 0 <= closed < kept:
                kind = BAD_QUOTE
            fields += 1
            offsets[fields] = filled = kept
            if at == size or text[at] == LF or text[at] == CR:
                break
            at += 1

        if at + 1 >= size and not is_last:
            break
        if at < size:
            at += 2 if text[at] == CR and at + 1 < size and text[at + 1] == LF else 1
            line += 1
        if kind == DATA and filled == first_character:
            kind = EMPTY if has_quotes or fields > first_field + 1 else BLANK
        kinds[records] = kind
        records += 1
        starts[records], lines[records], used = fields, line, at
    return records, used
