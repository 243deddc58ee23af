"""JSON files, read a value at a time: as Python objects they would be many times their size."""

from collections.abc import Iterator
from typing import Any

import ijson
import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes


def json_items(file: Bytes, prefix: str, pairs: bool = False) -> Iterator[Any]:
    """The values at an ijson prefix or, with `pairs`, the keys and values of the object there."""
    try:
        with file.open() as stream:
            yield from (ijson.kvitems if pairs else ijson.items)(stream, prefix, use_float=True)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{file.name} is cut off, or is not JSON: {cause}") from error


def json_numbers(file: Bytes, prefix: str) -> NDArray[np.float64]:
    try:
        return np.fromiter(json_items(file, prefix), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{file.name} must have only numbers at {prefix}: {error}.") from error
