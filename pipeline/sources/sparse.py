"""A matrix of features from `scipy.sparse.save_npz`, read as dense rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.shared import Shared
from pipeline.sources.archives import INFLATING_BYTES, Bytes, zip_members
from pipeline.sources.base import ArrayFile
from pipeline.sources.npy import NpyTable, npz_members, sparse_format

PIECE_ENTRIES = 1 << 18
BYTES_PER_ENTRY = 48  # Its place and its value, as they are read, converted and sorted.

Entries = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # Rows, columns and values.


def open_array(file: Bytes) -> ArrayFile:
    return SparseTable(file) if file.name.lower().endswith(".npz") else NpyTable(file)


class SparseTable(ArrayFile):
    """CSR is read as it is needed. CSC and COO are in another order, and are sorted in memory."""

    def __init__(self, npz: Bytes) -> None:
        self._format = sparse_format(npz) if "format.npy" in zip_members(npz) else None
        if self._format not in ("csr", "csc", "coo"):
            raise InputError(
                f"{npz.name} is not a CSR, CSC or COO matrix from scipy.sparse.save_npz. Save it "
                "as one of those or, if it is dense, as .npy."
            )
        places = ("row", "col") if self._format == "coo" else ("indptr", "indices")
        members = npz_members(npz, ("shape", *places, "data"))
        shape, self._first, self._second, self._values = map(NpyTable, members.values())
        sizes = tuple(map(int, shape.read(0, 3).ravel()))
        super().__init__(npz.name, sizes, np.dtype(np.float64), transposed=False)
        firsts = {"csr": self.rows + 1, "csc": self.columns + 1, "coo": self._values.rows}
        if (self._first.rows, self._second.rows) != (firsts[self._format], self._values.rows):
            raise self._inconsistent()
        self._sorted = Shared(self._sort)

    def read_bytes(self, rows: int) -> int:
        entries = PIECE_ENTRIES if self._format == "csr" else self._values.rows
        return 8 * rows * (self.columns + 2) + BYTES_PER_ENTRY * entries + 3 * INFLATING_BYTES

    def stream(self, row: int) -> str | None:
        return self._values.stream(row) if self._format == "csr" else self.name

    def read(self, start: int, stop: int) -> NDArray[np.float64]:
        out = np.zeros((max(min(stop, self.rows) - start, 0), self.columns))
        if not len(out):
            return out
        if self._format == "csr":
            bounds = self._offsets(start, start + len(out))
        else:
            bounds = np.searchsorted(self._sorted.get()[0], [start, start + len(out)])
        for first in range(bounds[0], bounds[-1], PIECE_ENTRIES):
            last = min(first + PIECE_ENTRIES, bounds[-1])
            if self._format == "csr":
                rows, columns, values = self._entries(first, last, bounds)
            else:
                rows, columns, values = (each[first:last] for each in self._sorted.get())
                rows = rows - start
            if columns.min() < 0 or columns.max() >= self.columns:
                raise self._inconsistent()
            # As in SciPy, entries in the same place add up.
            np.add.at(out.reshape(-1), rows * self.columns + columns, values.astype(np.float64))
        return out

    def _offsets(self, start: int, stop: int) -> NDArray[np.int64]:
        offsets = self._first.read(start, stop + 1)[:, 0].astype(np.int64)
        if (np.diff(offsets, prepend=0, append=self._values.rows) < 0).any():
            raise self._inconsistent()
        return offsets

    def _entries(self, first: int, last: int, offsets: NDArray[np.int64] | None) -> Entries:
        """Each one's place in `offsets`, or its row if there are none, its index and its value."""
        if offsets is None:
            owners = self._first.read(first, last)[:, 0].astype(np.int64)
        else:
            owners = np.searchsorted(offsets, np.arange(first, last), side="right") - 1
        indices = self._second.read(first, last)[:, 0].astype(np.int64)
        return owners, indices, self._values.read(first, last)[:, 0]

    def _sort(self) -> Entries:
        if self._format == "coo":
            rows, columns, values = self._entries(0, self._values.rows, None)
        else:
            offsets = self._offsets(0, self.columns)
            columns, rows, values = self._entries(0, self._values.rows, offsets)
        if len(rows) and (rows.min() < 0 or rows.max() >= self.rows):
            raise self._inconsistent()
        order = np.argsort(rows, kind="stable")
        return rows[order], columns[order], values[order]

    def _inconsistent(self) -> InputError:
        return InputError(f"{self.name} is not a valid sparse matrix: its arrays disagree.")
