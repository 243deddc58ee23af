"""The entries of a matrix that `scipy.sparse.save_npz` wrote, as edges, a block at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.shared import Shared
from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.base import Table
from pipeline.sources.npy import NpyTable, npz_members


class SparseEdges(Table):
    """Each stored entry is an edge from its row to its column, whatever its value."""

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
        # The format's name, such as csr or csc, ends that array's file, as bytes or as UTF-32.
        format_file = self.members["format"].read(0, 1024)
        self._is_by_columns = format_file.replace(b"\0", b"").endswith(b"csc")
        self._indptr = Shared(self._read_indptr)

    def _read_indptr(self) -> NDArray[Any]:
        indptr = self._first.read(0, self._first.rows)[:, 0]
        if indptr[0] != 0 or indptr[-1] != self.rows or (indptr[1:] < indptr[:-1]).any():
            raise self._inconsistent()
        return indptr

    def read_bytes(self, rows: int) -> int:
        return self._first.read_bytes(rows) + self._second.read_bytes(rows) + 32 * rows

    @property
    def held_bytes(self) -> int:
        return 9 * self.nodes * self._is_compressed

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
