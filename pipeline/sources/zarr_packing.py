"""Attributes that change what a Zarr array's numbers mean, as xarray and netCDF write them.

They are those of the CF conventions, sections 2.5.1 (missing data) and 8.1 (packed data).
"""

import base64
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The float64 copy, and the masks of the missing values.
UNPACKING_BYTES_PER_VALUE = 11


@dataclass(frozen=True)
class Packing:
    """The default is an array whose numbers mean what they say."""

    missing: tuple[float, ...] = ()
    lowest: float = -math.inf  # A stored number outside these is missing too.
    highest: float = math.inf
    scale: float = 1
    offset: float = 0
    kind: str | None = None  # "u" or "i", for integers that are stored as the other kind.

    @classmethod
    def of(cls, metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> "Packing":
        """Raises ValueError for an attribute that cannot be honoured."""

        def numbers(key: str, default: list[float], count: int | None = None) -> list[float]:
            if (given := attributes.get(key)) is None:
                return default
            try:
                found = [*map(_number, given if isinstance(given, list) else [given])]
            except (TypeError, ValueError, struct.error):
                found = []
            if not found or count not in (None, len(found)):
                wanted = {1: "one number", 2: "two numbers", None: "numbers"}[count]
                raise ValueError(f"its attribute {key} must be {wanted}, and is {given!r:.60}")
            return found

        # In Zarr 2, xarray stores _FillValue as the array's fill value. A fill value of 0 is only
        # Zarr's default, and does not mean that zeros are missing.
        is_xarrays = metadata.get("zarr_format") == 2 and "_ARRAY_DIMENSIONS" in attributes
        fill = metadata.get("fill_value") if is_xarrays else None
        missing = numbers("_FillValue", [_number(fill)] if fill else [])
        missing += numbers("missing_value", [])
        lowest, highest = numbers("valid_range", [-math.inf, math.inf], 2)
        return cls(
            missing=tuple(value for value in missing if not math.isnan(value)),
            lowest=numbers("valid_min", [lowest], 1)[0],
            highest=numbers("valid_max", [highest], 1)[0],
            scale=numbers("scale_factor", [1], 1)[0],
            offset=numbers("add_offset", [0], 1)[0],
            kind={"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower()),
        )

    @property
    def is_plain(self) -> bool:
        return self == Packing()

    def unpack(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The numbers that are meant, with NaN for those that are missing."""
        if self.is_plain:
            return stored
        is_missing = np.zeros(stored.shape, bool)
        for value in self.missing:
            is_missing |= stored == value
        if self.kind and stored.dtype.kind in "iu":
            stored = stored.astype(f"{self.kind}{stored.dtype.itemsize}")
        is_missing |= (stored < self.lowest) | (stored > self.highest)
        values = stored.astype(np.float64)
        values *= self.scale
        values += self.offset
        values[is_missing] = np.nan
        return values


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return value  # A large integer stays exact.
    try:
        return float(value)
    except ValueError:  # In Zarr 3, xarray writes a float's eight bytes in base 64.
        return float(struct.unpack("<d", base64.b64decode(value, validate=True))[0])
