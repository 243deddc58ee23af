"""A .npy array as a table. It may be in C or Fortran order, and inside an archive."""

import math
from collections.abc import Iterable
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import (
    CURSOR_BYTES,
    MAX_CHECKPOINTS,
    Bytes,
    DamagedFileError,
    zip_members,
)
from pipeline.sources.base import ArrayFile


def npz_members(npz: Bytes, keys: Iterable[str]) -> dict[str, Bytes]:
    members = {name.removesuffix(".npy"): member for name, member in zip_members(npz).items()}
    for key in keys:
        if key not in members:
            raise InputError(f"{npz.name} has no array {key}. It has: {', '.join(members)}.")
    return {key: members[key] for key in keys}


class NpyTable(ArrayFile):
    def __init__(self, source: Bytes, transposed: bool = False) -> None:
        with source.open() as file:
            try:
                is_version_1 = read_magic(file) == (1, 0)
                read_header = read_array_header_1_0 if is_version_1 else read_array_header_2_0
                shape, fortran_order, dtype = read_header(file)
            except (ValueError, SyntaxError, TokenError) as error:
                problem = "does not start as a .npy array does"
                raise DamagedFileError(source.name, problem) from error
            self._data_offset = file.tell()
        super().__init__(source.name, shape, dtype, transposed)
        expected_bytes = self._data_offset + math.prod(shape) * dtype.itemsize
        if source.size != expected_bytes:
            raise DamagedFileError(
                self.name,
                f"{'is cut off: it ' if source.size < expected_bytes else ''}has {source.size:,} "
                f"bytes, and its shape {shape} needs {expected_bytes:,}",
            )
        self._source, self._by_columns = source, fortran_order != transposed

    def read_bytes(self, rows: int) -> int:
        cursors = (self.columns if self._by_columns else 1) + MAX_CHECKPOINTS
        # Twice, since it may be in an archive that is itself inside one.
        overhead = 2 * cursors * CURSOR_BYTES if self._source.sequential else 0
        return rows * self.columns * self._dtype.itemsize + overhead

    def read(self, start: int, stop: int) -> NDArray[Any]:
        count = max(min(stop, self.rows) - start, 0)
        if not self._by_columns:
            return self._fill(np.empty((count, self.columns), self._dtype), start * self.columns)
        columns = np.empty((self.columns, count), self._dtype)
        for index, column in enumerate(columns):
            self._fill(column, index * self.rows + start)
        return columns.T

    def stream(self, row: int) -> str | None:
        return self.name if self._source.sequential else None

    def _fill(self, out: NDArray[Any], first_element: int) -> NDArray[Any]:
        offset = self._data_offset + first_element * self._dtype.itemsize
        self._source.read_into(offset, out.reshape(-1).view(np.uint8).data)
        return out
