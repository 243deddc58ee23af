"""Sizes and durations as people read them."""

import math

MEGABYTE = 10**6


def format_bytes(size_bytes: float) -> str:
    """Decimal units, rounded up, so that a size quoted as enough is enough."""
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= scale:
            decimals = 1 if size_bytes < 100 * scale else 0
            return f"{math.ceil(size_bytes * 10**decimals / scale) / 10**decimals:g}{unit}"
    return f"{size_bytes:.0f}B"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
