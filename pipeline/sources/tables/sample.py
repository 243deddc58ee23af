"""The first rows of a table, which are all that inference looks at."""

from collections.abc import Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.sources.tables.cells import MISSING, is_text
from pipeline.sources.tables.table import FileTable

SAMPLE_BYTES = 1 << 19
SAMPLE_FILES = 8
SAMPLE_ROWS = 4096
MAX_SEARCHED_PIECES = 64  # For a value of a column that the sample has none of.


class Sample:
    def __init__(self, table: FileTable) -> None:
        self._table, self.first_place = table, table.name
        self._pieces: list[list[pa.Array]] = []
        self.rows, self.is_whole = 0, False
        every, size_bytes, files = range(len(table.names)), 0, set()
        for rows in table.pieces(every, run=None):
            if size_bytes >= SAMPLE_BYTES or self.rows >= SAMPLE_ROWS or len(files) > SAMPLE_FILES:
                return
            if not self.rows:
                self.first_place = rows.place(0)
            self._pieces.append(rows[:SAMPLE_ROWS].columns(every))
            self.rows += min(len(rows), SAMPLE_ROWS)
            size_bytes += rows.content.nbytes
            files.add(rows.file)
            if len(rows) > SAMPLE_ROWS:
                return
        self.is_whole = True

    def cells(self, index: int) -> pa.Array:
        """Files may differ in a column's type. These are of the first that has a value."""
        arrays = [piece[index] for piece in self._pieces] or [pa.nulls(0)]
        kind = next((each for each in arrays if each.null_count < len(each)), arrays[0]).type
        return pa.concat_arrays([each for each in arrays if each.type == kind])

    def texts(self, index: int, most: int = 1000) -> list[str]:
        return ["" if cell is None else str(cell) for cell in self.cells(index)[:most].to_pylist()]

    def values(self, indices: Sequence[int]) -> dict[int, pa.Array]:
        """The cells that are filled in. Where there are none, further rows are searched.

        A column that proves to be empty throughout has the type null, unless it is one of numbers.
        """
        found = {index: _filled(self.cells(index)) for index in indices}
        empty = [index for index in indices if not len(found[index])]
        pieces = self._table.pieces(empty) if empty and not self.is_whole else iter(())
        for rows in islice(pieces, MAX_SEARCHED_PIECES):
            found |= zip(empty, map(_filled, rows.columns(empty)), strict=True)
            if not (empty := [index for index in empty if not len(found[index])]):
                break
        is_unseen = bool(empty) and next(pieces, None) is not None
        for index in empty:
            if is_text(found[index].type) or pa.types.is_null(found[index].type):
                found[index] = pa.array([], pa.float64() if is_unseen else pa.null())
        return found


def _filled(cells: pa.Array) -> pa.Array:
    cells = cells.drop_null()
    if not is_text(cells.type):
        return cells
    cells = cells.cast(pa.string())
    return cells.filter(pc.invert(pc.is_in(pc.ascii_lower(cells), pa.array([*MISSING, "[]"]))))
