"""Which columns hold numbers or vectors, and so are features, and how their numbers are written."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables import numbers
from pipeline.sources.tables.cells import is_missing, is_number, is_text, matches
from pipeline.sources.tables.description import NONE
from pipeline.sources.tables.infer.roles import free_columns, settle
from pipeline.sources.tables.names import role_name
from pipeline.sources.tables.numbers import BITS, as_vectors
from pipeline.sources.tables.schema import Columns, Schema

MAX_TYPING_CELLS = 200
MAX_TYPING_ITEMS = 2000
NAME_BYTES = 60  # Longer text than this, on average, is prose.
DIGEST_BYTES = 30  # Longer binary cells than this may be packed numbers.
# Dates, JSON, and amounts with a unit.
NOT_A_NAME = r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d\d|[\[{(]|[-+]?\d[\d.,]* ?[^\d\s]{1,4}$"


def infer_features(schema: Schema, known: Collection[str]) -> None:
    # A column with the label's or the split's name gives the answer away, in whichever table.
    answers = {
        _field_name(columns.table.names[index])
        for columns in schema.node_tables
        for index in (*columns.find("label"), *columns.find("split"))
        if columns.table.has_header and not columns.table.names[index].isdecimal()
    }
    unread = []
    for columns in schema.node_tables:
        if columns.key in ("nodes", "features"):
            unread += [(columns, index) for index in _infer_table(columns, answers, known)]
    if unread and not schema.giving("features"):
        columns = unread[0][0]
        raise InputError(
            f"No column holds numbers, and {columns.show([i for c, i in unread if c is columns])} "
            "cannot be read as features. Export numbers, such as a 0/1 column for each category. "
            "Or, to learn from the graph alone, list what is left out under `ignore` in "
            f"dataset.yaml, as in `{columns.key}: {{ignore: [NAME]}}`."
        )


def _infer_table(columns: Columns, answers: set[str], known: Collection[str]) -> list[int]:
    """Record the table's features. Returns the columns that hold data but cannot be read."""
    stated, taboo = columns.spec, {*columns.find("label"), *columns.find("split")}
    for index, name in enumerate(columns.table.names):
        if _field_name(name) in answers:
            taboo.add(index)
    if stated.features is None:
        chosen = [index for index in free_columns(columns) if index not in taboo]
    else:
        ignored = set(columns.find("ignore"))
        chosen = [index for index in columns.find("features") if index not in ignored]
    if leaked := sorted(taboo.intersection(chosen)):
        raise columns.error(f"{columns.show(leaked)} cannot also be a feature.")
    lengths = columns.vector_lengths()
    features, unread = [], []
    for index, cells in (values := columns.sample.values(chosen)).items():
        if index not in lengths and _holds_numbers(cells, is_typed=stated.separator is None):
            features.append(index)
        elif length := lengths.get(index) or _vector_length(columns, index, cells):
            features.append(index)
            lengths[index] = length
        elif stated.features is not None or columns.table.names[index] in known:
            features.append(index)  # Reading it will name the cell that is not a number.
        elif len(cells) and not _holds_names(cells):
            unread.append(index)
    names = Counter(columns.table.names[index] for index in features)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise columns.error(f"two columns are named {show(repeated[0])}. Rename one.")
    settle(columns, features=features)
    columns.update_spec(vectors={columns.reference(at): length for at, length in lengths.items()})
    plain = (index for index in features if index not in lengths and is_text(values[index].type))
    _infer_marks(columns, {index: values[index] for index in plain})
    return unread


def _field_name(name: str) -> str:
    """Without the struct that it is in, as `label` is in `properties.label`."""
    return role_name(re.sub(r".*\.(?=\D)", "", name))


def _spread(cells: pa.Array) -> pa.Array:
    return cells[:: max(len(cells) // MAX_TYPING_CELLS, 1)]


def _holds_numbers(cells: pa.Array, is_typed: bool) -> bool:
    """One stray word does not make a column one of text."""
    if not is_text(cells.type):
        return is_number(cells.type)
    counts = Counter(_spread(cells).to_pylist())
    if len(counts) > 2 and all(re.match(BITS, text) for text in counts):
        return False
    if is_typed and any(re.fullmatch("0[0-9]+", text) for text in counts):
        return False  # Such as account numbers, which were made text to keep their zeros.
    if 2 * sum(n for text, n in counts.items() if numbers.looks_numeric(text)) >= counts.total():
        return True
    words = {word.lower() for word in cells.unique().to_pylist()}
    return any(words <= set(pair) for pair in numbers.TRUTHS.items())


def _vector_length(columns: Columns, index: int, cells: pa.Array) -> int | None:
    if pa.types.is_map(cells.type) and is_number(cells.type.item_type):
        raise columns.error(
            f"{columns.show([index])} is a map, whose numbers have no fixed places. Export them as "
            "columns or as a list, or list it under `ignore` in dataset.yaml."
        )
    if (found := as_vectors(cells := _spread(cells))) is None:
        return None
    lengths, items = found.lengths[found.lengths > 0], found.items.flatten()[:MAX_TYPING_ITEMS]
    if not len(lengths):
        if is_number(items.type):
            raise columns.error(
                f"the first rows have no list in {columns.show([index])}. Give its length under "
                "`vectors` in dataset.yaml, or list it under `ignore`."
            )
        return None
    if not is_text(items.type):
        return int(lengths[0]) if is_number(items.type) else None
    words = [item for item in items.drop_null().to_pylist() if not is_missing(item)]
    is_number_like = [
        numbers.looks_numeric(word) or word in ("...", "t", "f", "-nan") for word in words
    ]
    if sum(is_number_like) < 0.9 * len(words) or any(re.match(r"0\d+$", word) for word in words):
        return None
    first = str(cells[0].as_py())
    if first.startswith("[") and is_text(cells.type):
        return int(lengths[0])
    # Without brackets, tags and telephone numbers are numbers in a row too.
    usual = int(np.bincount(lengths).argmax())
    is_even = np.mean(lengths == usual) >= 0.8 and usual > 1
    is_telephone = re.fullmatch(r"[\d ()+]+", first) and usual < 6 and not {*words} <= {"0", "1"}
    has_fractions = any("." in word for word in words)
    if not is_even and has_fractions and lengths.max() > 1:
        return usual  # Reading it will name the first that differs.
    return usual if is_even and not is_telephone else None


def _holds_names(cells: pa.Array) -> bool:
    """Whether the cells are names: short, nearly all distinct, and so of no use as a feature."""
    if not is_text(cells.type):
        is_other = pa.types.is_nested(cells.type) or pa.types.is_temporal(cells.type)
        return not is_other and cells.nbytes <= DIGEST_BYTES * len(cells)
    is_distinct = len(cells.unique()) >= 0.7 * len(cells)
    is_short = cells.nbytes < NAME_BYTES * len(cells)
    return bool(is_distinct and is_short and matches(cells, NOT_A_NAME).mean() < 0.5)


def _infer_marks(columns: Columns, arrays: dict[int, pa.Array]) -> None:
    """A number such as 1,234 is read only where others show which mark is the decimal one."""
    spec = columns.spec
    if spec.decimal is not None:
        columns.update_spec(thousands=spec.thousands is not False and spec.decimal != NONE)
        return
    every = pa.concat_arrays([pa.array([], pa.string()), *arrays.values()])

    def shows_decimal(cells: pa.Array, mark: str) -> bool:
        is_clear = matches(cells, rf"[+-]?\d*\{mark}\d+([eE].*)?$")
        is_clear &= ~matches(cells, numbers.ambiguous(mark))
        return bool((is_clear | matches(cells, numbers.grouped(numbers.OTHER_MARK[mark]))).any())

    has_commas, has_points = shows_decimal(every, ","), shows_decimal(every, ".")
    found: dict[str, object] = {"decimal": ".", "thousands": False}
    # In a file separated by commas, a quoted "1,2" says nothing about the other columns.
    if has_commas and (has_points or spec.separator == ","):
        with_commas = [index for index, cells in arrays.items() if shows_decimal(cells, ",")]
        found["decimal_commas"] = list(map(columns.reference, with_commas))
    elif has_commas or (spec.separator == ";" and not has_points):
        # Semicolons are what spreadsheets use where the comma is the decimal mark.
        found["decimal"] = "," if has_commas else NONE
    if has_commas != has_points:
        found["thousands"] = bool(matches(every, numbers.grouped(",."[has_commas])).any())
    columns.update_spec(**found | spec.model_dump(include={*found}, exclude_none=True))
