"""Cells as text: ids, labels and the names of splits."""

import uuid
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels.text import find_byte
from pipeline.sources.tables.pieces import Piece

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?")
ADVICE = "Mend it or, to leave the column out, list it under `ignore` in dataset.yaml."
LIST_MARK = "\x1f"  # Comes before each item of a cell that was a list.
# Whole numbers as R, NumPy and Java may write them: 1e+05, 2.746000000000000000e+03, 1.0E7.
SCIENTIFIC = r"-?\d(?:(?:\.\d+)?[eE]\+0\d|\.\d{11,}e\+\d\d|\.\d+E\d\d?)"
WHOLE_ID = rf"(?:-?\d+(?:[.,]0+)?|{SCIENTIFIC})$"
ROUNDED = r"\d(\.\d{1,10})?[eE]\+[1-9]\d$"  # A long number, as a spreadsheet saves it.

Place = Callable[[int], str]  # Where a cell is, for messages.
Text = bytes | memoryview


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Which cells start with a match of the pattern."""
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})").fill_null(False))


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def are_missing(cells: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


def is_spark_vector(kind: pa.DataType) -> bool:
    names = {field.name for field in kind} if pa.types.is_struct(kind) else set()
    return names == {"type", "size", "indices", "values"}


def is_integer_id(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) and kind != pa.uint64())


def text_buffers(cells: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """The offsets and the bytes of an array of text, without a copy."""
    _, offset_buffer, text_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer or bytes(4), np.int32)[cells.offset :][: len(cells) + 1]
    text = np.frombuffer(text_buffer or b"", np.uint8)
    # Always read-only, or Numba would compile each kernel for both kinds of array.
    offsets.flags.writeable = text.flags.writeable = False
    return offsets, text


def holds(text: Text, some_bytes: bytes) -> bool:
    """Whether the text has any of these bytes. It is far quicker than a regular expression."""
    values = np.frombuffer(text, np.uint8)
    return any(find_byte(values, byte, 0) < len(values) for byte in some_bytes)


def may_hold(cells: pa.Array, some_bytes: bytes) -> bool:
    """False if no cell has any of these bytes. For a slice, the cells around it count too."""
    return holds(text_buffers(cells)[1].data, some_bytes)


def id_cells(piece: Piece, cells: pa.Array) -> pa.Array:
    """Ids as text, just as written, except that 1e+05 becomes 100000. A null becomes empty."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        is_absent, exact_below = np.isnan(values), 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if (is_wrong := ~is_absent & ~_is_whole(values, exact_below)).any():
            row = int(is_wrong.argmax())
            raise InputError(
                f"{piece.place(row)}: the id {values[row]} is a float with a fraction, or so large "
                "that it may have been rounded. Export ids as text or as integers."
            )
        cells = pa.array(np.where(is_absent, 0, values).astype(np.int64), mask=is_absent)
    ids = as_text(piece, cells)
    if pa.types.is_decimal(cells.type):
        return pc.replace_substring_regex(ids, r"\.0+$|E-\d+$", "")
    if may_hold(ids, b"+") or (may_hold(ids, b"E") and may_hold(ids, b".")):
        if (is_rounded := matches(ids, ROUNDED)).any():
            row = int(is_rounded.argmax())
            problem = f"the id {show(ids[row].as_py())} has been rounded"
            raise InputError(f"{piece.place(row)}: {problem}. Export the ids as text.")
        scientific = pc.if_else(matches(ids, f"{SCIENTIFIC}$"), ids, "nan")
        values = scientific.cast(pa.float64()).to_numpy()
        is_whole = _is_whole(values, 1e15)
        digits = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(is_whole, digits, ids)
    return ids


def label_cells(piece: Piece, cells: pa.Array) -> pa.Array:
    """Labels as text. A list becomes one text, with LIST_MARK before each item."""
    if not is_list(cells.type):
        return as_text(piece, cells)
    joined = pc.binary_join(cells.cast(pa.list_(pa.string())), LIST_MARK)
    if joined.null_count > cells.null_count:
        row = pc.index(pc.and_(joined.is_null(), cells.is_valid()), True).as_py()
        raise InputError(f"{piece.place(row)}: the list of labels has a null in it.")
    return pc.binary_join_element_wise("", joined, LIST_MARK).fill_null("")


def _is_whole(values: NDArray[np.float64], below: float) -> NDArray[np.bool_]:
    return np.asarray((abs(values) < below) & (values == values.round()))


def as_text(piece: Piece, cells: pa.Array) -> pa.Array:
    if cells.type == pa.uuid() or "binary" in str(cells.type):
        is_uuid = cells.type == pa.uuid()
        values = (cells.storage if is_uuid else cells).to_pylist()
        cells = pa.array([each and _bytes_as_text(each, is_uuid) for each in values], pa.string())
    try:
        text = cells if cells.type == pa.string() else cells.cast(pa.string())
        text = text.fill_null("") if text.null_count else text
        if is_text(cells.type) and not piece.is_utf8:
            text.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"{piece.file}: a column of {cells.type} cannot give ids, labels or words. Export it "
            "as UTF-8 text or as integers."
        ) from error
    return text


def _bytes_as_text(value: bytes, is_uuid: bool) -> str:
    """Warehouses store text, UUIDs and hashes all as bytes. Each is given its usual spelling."""
    text = value.decode(errors="surrogateescape")
    if text.isprintable() and not is_uuid:
        return text
    return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()
