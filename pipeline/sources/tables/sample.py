"""The first rows of a table, which are all that inference looks at."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.shared import Shared
from pipeline.sources.tables.cells import MISSING, is_number, is_text
from pipeline.sources.tables.parquet import ParquetFile
from pipeline.sources.tables.table import FileTable

SAMPLE_BYTES = 1 << 19
SAMPLE_FILES = 8
SAMPLE_ROWS = 4096
PARQUET_COLUMNS_AT_ONCE = 32  # Each holds a page while it is read.
MAX_SEARCHED_CELLS = 1 << 20  # How far to look for a value in columns that are empty in the sample.
NO_VALUES = pa.array([*MISSING, "[]", None])


class Sample:
    """A column is read when it is first asked for."""

    def __init__(self, table: FileTable) -> None:
        self._table, self.first_place = table, table.name
        self._types = table.first.types if isinstance(table.first, ParquetFile) else {}
        self._cells = Shared(dict[int, pa.Array])
        self.rows, self.is_whole = self._read([0])

    def load(self, indices: Sequence[int]) -> None:
        loaded = self._cells.get()
        new = [index for index in indices if index not in loaded]
        step = PARQUET_COLUMNS_AT_ONCE if self._types else max(len(new), 1)
        for start in range(0, len(new), step):
            self._read(new[start : start + step])

    def cells(self, index: int) -> pa.Array:
        self.load([index])
        return self._cells.get()[index]

    def texts(self, index: int, most: int = SAMPLE_ROWS) -> list[str]:
        if pa.types.is_temporal((cells := self.cells(index)[:most]).type):
            cells = cells.cast(pa.string())  # Python's own times have a narrower range.
        return ["" if cell is None else str(cell) for cell in cells.to_pylist()]

    def values(self, indices: Sequence[int]) -> dict[int, pa.Array]:
        """Each column's cells that are not empty. If the sample has none, later rows are searched.

        A Parquet column of numbers is not read: its array has the type and no cells. A column that
        is empty to the table's end gets the type null.
        """
        typed = {at: pa.nulls(0, kind) for at, kind in self._types.items() if is_number(kind)}
        self.load(untyped := [index for index in indices if index not in typed])
        found = {at: typed[at] if at in typed else _filled(self.cells(at)) for at in indices}
        empty = [index for index in untyped if not len(found[index])]
        searched = 0
        for rows in self._table.pieces(empty, is_sample=True) if empty else ():
            found |= zip(empty, map(_filled, rows.columns(empty)), strict=True)
            empty = [index for index in empty if not len(found[index])]
            if not empty or (searched := searched + len(rows) * len(empty)) > MAX_SEARCHED_CELLS:
                break
        is_unseen = searched > MAX_SEARCHED_CELLS
        for index in empty:
            if is_text(found[index].type) or pa.types.is_null(found[index].type):
                found[index] = pa.nulls(0, pa.float64() if is_unseen else pa.null())
        return found

    def _read(self, indices: list[int]) -> tuple[int, bool]:
        """Returns the number of rows that were read, and whether that is all there are."""
        pieces, count, size_bytes, files, is_whole = [], 0, 0, set[str](), True
        for rows in self._table.pieces(indices, is_sample=True):
            if not count:
                self.first_place = rows.place(0)
            pieces.append((wanted := rows[: SAMPLE_ROWS - count]).columns(indices))
            count, size_bytes = count + len(wanted), size_bytes + wanted.content.nbytes
            files.add(rows.file)
            if size_bytes >= SAMPLE_BYTES or count >= SAMPLE_ROWS or len(files) > SAMPLE_FILES:
                is_whole = False
                break
        for index, *arrays in zip(indices, *pieces or [[pa.nulls(0)] * len(indices)], strict=True):
            # Files may differ in a column's type. The first file that has a value decides.
            kind = next((each for each in arrays if each.null_count < len(each)), arrays[0]).type
            cells = pa.concat_arrays([each for each in arrays if each.type == kind])
            self._cells.get()[index] = cells if _is_intact(cells) else cells.cast(pa.binary())
        return count, is_whole


def _is_intact(cells: pa.Array) -> bool:
    """Parquet's reader does not check that text is UTF-8."""
    try:
        cells.validate(full=is_text(cells.type))
    except pa.ArrowInvalid:
        return False
    return True


def _filled(cells: pa.Array) -> pa.Array:
    if not is_text(cells.type):
        return cells.drop_null()
    cells = cells.cast(pa.string())
    return cells.filter(pc.invert(pc.is_in(pc.ascii_lower(cells), NO_VALUES)))
