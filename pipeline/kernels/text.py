"""Searches of text for a byte, by the C library, which looks at many bytes at once."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from pipeline.kernels import kernel

LF, CR = b"\n\r"
_memchr: Any = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))


@kernel
def find_byte(text: NDArray[np.uint8], byte: int, start: int) -> int:
    """Its first place from `start` on, or else the length of the text."""
    address = np.intp(text.ctypes.data)
    found: int = _memchr(address + start, np.intc(byte), len(text) - start)
    return found - int(address) if found else len(text)


@kernel
def find_lines(
    text: NDArray[np.uint8], is_last: bool
) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each whole line starts and the last ends, and each one's first byte."""
    offsets, first_bytes = np.empty(len(text) + 1, np.int32), np.empty(len(text) + 1, np.uint8)
    count = start = 0
    feed = carriage = -1
    while start < len(text):
        feed = find_byte(text, LF, start) if feed < start else feed
        carriage = find_byte(text, CR, start) if carriage < start else carriage
        last = carriage if carriage + 1 < feed else feed  # A last \r may be half of a \r\n.
        if last == len(text) and not is_last:
            break
        offsets[count], first_bytes[count] = start, text[start]
        start, count = min(last + 1, len(text)), count + 1
    offsets[count] = start
    return offsets[: count + 1], first_bytes[: count + 1]


@kernel
def set_bits(packed: NDArray[np.uint32], places: NDArray[np.int64]) -> None:
    for place in places:
        packed[place >> 5] |= np.uint32(1 << (place & 31))
