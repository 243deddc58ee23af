"""A .npy array as a table: in either order, on disk or inside an archive."""

import math
from collections.abc import Iterable
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import (
    CURSOR_BYTES,
    MAX_CHECKPOINTS,
    Bytes,
    DamagedFileError,
    zip_members,
)
from pipeline.sources.base import Table


def npz_members(npz: Bytes, keys: Iterable[str]) -> dict[str, Bytes]:
    members = {name.removesuffix(".npy"): member for name, member in zip_members(npz).items()}
    for key in keys:
        if key not in members:
            raise InputError(f"{npz.name} has no array {key}. It has: {', '.join(members)}.")
    return {key: members[key] for key in keys}


class NpyTable(Table):
    """With `transposed`, the array's columns are the table's rows, as for `edge_index`."""

    def __init__(self, source: Bytes, transposed: bool = False) -> None:
        self.name, self._source, self._transposed = source.name, source, transposed
        with source.open() as file:
            try:
                is_version_1 = np.lib.format.read_magic(file) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0
                    if is_version_1
                    else np.lib.format.read_array_header_2_0
                )
                shape, fortran_order, self._dtype = read_header(file)
            except (ValueError, SyntaxError, TokenError) as error:
                raise DamagedFileError(self.name, "does not start as a .npy array does") from error
            self._data_offset = file.tell()
        if self._dtype.kind not in "biuf" or len(shape) not in (1, 2):
            raise InputError(
                f"{self.name} must be a vector or a matrix of numbers, and is an array of "
                f"{self._dtype} with shape {shape}."
            )
        expected_bytes = self._data_offset + math.prod(shape) * self._dtype.itemsize
        if source.size != expected_bytes:
            raise DamagedFileError(
                self.name,
                f"{'is cut off: it ' if source.size < expected_bytes else ''}has {source.size:,} "
                f"bytes, and its shape {shape} needs {expected_bytes:,}",
            )
        self.shape = shape
        self.rows, self.columns = (*shape, 1)[:2][:: -1 if transposed else 1]
        self._by_columns = fortran_order != transposed

    def read_bytes(self, rows: int) -> int:
        cursors = (self.columns if self._by_columns else 1) + MAX_CHECKPOINTS
        # An archive inside an archive has both's cursors.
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

    def check_rows(self, rows: int, stated_in: str) -> None:
        if self.rows != rows:
            raise InputError(f"{self.name} has {self.rows:,} rows, and {stated_in} has {rows:,}.")

    def stream(self, row: int) -> str | None:
        return self.name if self._source.sequential else None

    def place(self, row: int) -> str:
        return f"{self.name}, {'column' if self._transposed else 'row'} {row}"

    def _fill(self, out: NDArray[Any], first_element: int) -> NDArray[Any]:
        offset = self._data_offset + first_element * self._dtype.itemsize
        self._source.read_into(offset, out.reshape(-1).view(np.uint8).data)
        return out
