"""Cells as text: ids, labels and the names of splits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopmill.errors import InputError
from pipeline.sources.tables.numbers import is_list, is_text
from pipeline.sources.tables.rows import Rows

LIST_MARK = "\x1f"  # Comes before each item of a cell that was a list.


def id_cells(rows: Rows, index: int) -> pa.Array:
    """As written. An id that is absent is the empty text."""
    cells = rows.column(index)
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        exact_below = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        is_absent = np.isnan(values)
        if (
            wrong := ~is_absent & ~((abs(values) < exact_below) & (values == values.round()))
        ).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{rows.place(row)}: the id {values[row]} is a float with a fraction, or so large "
                "that it may have been rounded. Export ids as text or as integers."
            )
        cells = pa.array(np.where(is_absent, 0, values).astype(np.int64), mask=is_absent)
    return _text(rows, cells)


def label_cells(rows: Rows, index: int) -> pa.Array:
    cells = rows.column(index)
    if not is_list(cells.type):
        return _text(rows, cells)
    joined = pc.binary_join(cells.cast(pa.list_(pa.string())), LIST_MARK)
    if joined.null_count > cells.null_count:
        row = pc.index(pc.and_(joined.is_null(), cells.is_valid()), True).as_py()
        raise InputError(f"{rows.place(row)}: the list of labels has a null in it.")
    return pc.binary_join_element_wise("", joined, LIST_MARK).fill_null("")


def _text(rows: Rows, cells: pa.Array) -> pa.Array:
    try:
        text = cells.cast(pa.string()).fill_null("")
        if is_text(cells.type):
            text.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"{rows.file}: a column of {cells.type} cannot give ids, labels or splits. Export it "
            "as UTF-8 text or as integers."
        ) from error
    return text
