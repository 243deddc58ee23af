"""Arrays as NumPy and SciPy save them, in C or Fortran order, and perhaps inside an archive."""

import math
from collections.abc import Iterable
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.shared import Shared, Workspace
from pipeline.sources.archives import (
    CURSOR_BYTES,
    INFLATING_BYTES,
    Bytes,
    DamagedFileError,
    zip_members,
)
from pipeline.sources.base import (
    INFLATE_SECONDS_PER_BYTE,
    PIECE_BYTES_PER_VALUE,
    PIECE_VALUES,
    READ_SECONDS_PER_BYTE,
    Access,
    ArrayFile,
    Table,
)


def npz_members(npz: Bytes, keys: Iterable[str]) -> dict[str, Bytes]:
    members = {name.removesuffix(".npy"): member for name, member in zip_members(npz).items()}
    for key in keys:
        if key not in members:
            raise InputError(f"{npz.name} has no array {key}. It has: {', '.join(members)}.")
    return {key: members[key] for key in keys}


def sparse_format(npz: Bytes) -> str:
    """Its name, such as csr, ends that array's file, as bytes or as UTF-32."""
    file = npz_members(npz, ["format"])["format"]
    return file.read(0, 1024).replace(b"\0", b"")[-3:].decode("latin-1")


def array_access(columns: int, itemsize: int, is_compressed: bool) -> Access:
    """To an array whose rows follow one another."""
    rows = max(PIECE_VALUES // columns, 1)
    byte_seconds = INFLATE_SECONDS_PER_BYTE if is_compressed else READ_SECONDS_PER_BYTE
    return Access(
        memory_bytes=PIECE_BYTES_PER_VALUE * rows * columns + INFLATING_BYTES * is_compressed,
        value_seconds=itemsize * byte_seconds,
        piece_rows=rows,
        reads_whole_rows=True,
        is_compressed=is_compressed,
    )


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
        inflating_bytes = INFLATING_BYTES + 2 * self.columns * self._by_columns * CURSOR_BYTES
        size_bytes = rows * self.columns * self._dtype.itemsize
        return size_bytes + inflating_bytes * self._source.sequential

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_columns(start, stop, slice(None), Workspace())

    def access(self, block_rows: int, lane_columns: int) -> Access | None:
        is_compressed, itemsize = self._source.sequential, self._dtype.itemsize
        if not self._by_columns:
            return array_access(self.columns, itemsize, is_compressed)
        memory_bytes = PIECE_BYTES_PER_VALUE * block_rows * lane_columns
        return None if is_compressed else Access(memory_bytes, itemsize * READ_SECONDS_PER_BYTE)

    def read_columns(self, start: int, stop: int, columns: slice, space: Workspace) -> NDArray[Any]:
        count, wanted = max(min(stop, self.rows) - start, 0), range(self.columns)[columns]
        if not self._by_columns:
            rows = space.empty("npy", (count, self.columns), self._dtype, 0)
            return self._fill(rows, start * self.columns)[:, columns]
        out = space.empty("npy", (len(wanted), count), self._dtype, 0)
        for index, column in zip(wanted, out, strict=True):
            self._fill(column, index * self.rows + start)
        return out.T

    def stream(self, row: int) -> str | None:
        return self.name if self._source.sequential else None

    def _fill(self, out: NDArray[Any], first_element: int) -> NDArray[Any]:
        offset = self._data_offset + first_element * self._dtype.itemsize
        self._source.read_into(offset, out.reshape(-1).view(np.uint8).data)
        return out


class SparseEdges(Table):
    """A matrix from `scipy.sparse.save_npz`. Each stored entry is an edge, whatever its value."""

    columns = 2

    def __init__(self, npz: Bytes) -> None:
        self.name, present = npz.name, zip_members(npz)
        pair = ("indptr", "indices") if "indptr.npy" in present else ("row", "col")
        self.members = npz_members(npz, ("shape", "format", *pair))
        shape = NpyTable(self.members["shape"]).read(0, 3).ravel().tolist()
        if len(shape) != 2 or shape[0] != shape[1]:
            raise InputError(f"{npz.name} must be a square matrix, and has shape {tuple(shape)}.")
        self._first, self._second = (NpyTable(self.members[key]) for key in pair)
        self.nodes, self.rows = int(shape[0]), self._second.rows
        self._is_compressed = pair[0] == "indptr"
        if self._first.rows != (self.nodes + 1 if self._is_compressed else self.rows):
            raise self._inconsistent()
        self._is_by_columns = sparse_format(npz) == "csc"
        self._indptr = Shared(self._read_indptr)
        self.held_bytes = 9 * self.nodes * self._is_compressed

    def _read_indptr(self) -> NDArray[Any]:
        indptr = self._first.read(0, self._first.rows)[:, 0]
        if indptr[0] != 0 or indptr[-1] != self.rows or (indptr[1:] < indptr[:-1]).any():
            raise self._inconsistent()
        return indptr

    def read_bytes(self, rows: int) -> int:
        return self._first.read_bytes(rows) + self._second.read_bytes(rows) + 32 * rows

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if not self._is_compressed:
            return np.hstack([self._first.read(start, stop), self._second.read(start, stop)])
        indptr, others = self._indptr.get(), self._second.read(start, stop)[:, 0]
        entries = np.arange(start, start + len(others), dtype=indptr.dtype)
        owners = np.searchsorted(indptr, entries, side="right") - 1
        return np.stack([others, owners] if self._is_by_columns else [owners, others], axis=1)

    def stream(self, row: int) -> str | None:
        return self._second.stream(row)

    def place(self, row: int) -> str:
        return f"{self.name}, entry {row}"

    def _inconsistent(self) -> InputError:
        return InputError(f"{self.name} is not a valid sparse matrix: its arrays disagree.")
