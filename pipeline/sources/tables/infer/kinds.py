"""Which columns hold numbers, vectors, dates or words, and how their numbers are written."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopmill.columns import Preparation, statistic_names
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables import numbers
from pipeline.sources.tables.cells import is_list, is_missing, is_number, is_text, matches
from pipeline.sources.tables.dates import look_like_dates, possible_orders
from pipeline.sources.tables.description import NONE
from pipeline.sources.tables.infer.roles import free_columns, settle
from pipeline.sources.tables.names import role_name
from pipeline.sources.tables.numbers import BITS, as_vectors
from pipeline.sources.tables.schema import FEATURE_ROLES, Columns, EdgeTable, Schema
from pipeline.sources.tables.words import KINDS, Kind

MAX_TYPING_CELLS = 200
MAX_TYPING_ITEMS = 2000
NAME_BYTES = 60  # Longer text than this, on average, is prose.
DIGEST_BYTES = 30  # Longer binary cells than this may be packed numbers.
# Dates, JSON, and amounts with a unit.
NOT_A_NAME = r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d\d|[\[{(]|[-+]?\d[\d.,]* ?[^\d\s]{1,4}$"
# Such as Action|Drama, {a,b} and ['a', 'b'], each with what parts its tags.
TAGS = {
    "[^;|:]{1,60}([;|][^;|:]{1,60})+$": " *[;|] *",
    r"[\[{][^,:]{1,60}(,[^,:]{1,60})+[\]}]$": r"\W*,\W*",
}
LEAST_TAGGED_SHARE = 0.1
# The sum of an edge table's row ids would tell only where in the file a node's rows are.
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|no|key|uuid|guid))$|[a-z](Id|ID)$")


def infer_features(schema: Schema, like: Preparation | None, is_regression: bool) -> None:
    # A column with the label's or the split's name gives the answer away, in whichever table.
    answers = {
        _field_name(columns.table.names[index])
        for columns in schema.node_tables
        for index in (*columns.find("label"), *columns.find("split"))
        if columns.table.has_header and not columns.table.names[index].isdecimal()
    }
    known: dict[str, str] = {}  # The role of each of the run's columns.
    for column in like.columns if like else ():
        words = column.vocabulary
        known |= {words.column: words.kind} if words else {column.name: "features"}

    unread = []
    for columns in schema.node_tables:
        if columns.kind in ("nodes", "features"):
            unread += [(columns, index) for index in _infer_table(columns, answers, known)]
    for relation in schema.relations:
        _infer_edge_values(relation, answers, known)
    for columns in schema.tables:
        roles = ["features", "weight", *["label"] * is_regression]
        roles += ["time"] if columns.spec.time_format != "dates" else []
        numeric = {at for role in roles for at in columns.find(role)} - {*columns.vector_lengths()}
        if numeric or columns.kind in ("nodes", "features"):
            values = columns.sample.values(sorted(numeric))
            _infer_marks(
                columns, {at: cells for at, cells in values.items() if is_text(cells.type)}
            )
    if unread and not schema.has_features:
        columns = unread[0][0]
        shown = columns.show([index for its, index in unread if its is columns])
        raise InputError(
            f"There are no other features, and {shown} "
            "cannot be read as numbers, dates or categories. In dataset.yaml, list free text under "
            f"`text`, as in {columns.name.saying('text: [NAME]')}. Or, to learn from the graph "
            "alone, list what is left out under `ignore`."
        )


def _stated_roles(columns: Columns, answers: set[str]) -> tuple[dict[int, str], set[int]]:
    """The role of each column that dataset.yaml makes a feature, and those that may not be one."""
    taboo = {*columns.find("label"), *columns.find("split")}
    taboo |= {at for at, name in enumerate(columns.table.names) if _field_name(name) in answers}
    ignored, roles = set(columns.find("ignore")), dict[int, str]()
    for role in FEATURE_ROLES:
        for index in (index for index in columns.find(role) if index not in ignored):
            # `features` may list all the columns to use, of which another key gives the kind.
            if roles.get(index, "features") != "features":
                raise columns.error(
                    f"{columns.show([index])} is under both {roles[index]} and {role}."
                )
            roles[index] = role
    if leaked := sorted(taboo.intersection(roles)):
        raise columns.error(f"{columns.show(leaked)} cannot also be a feature.")
    return roles, taboo


def _infer_table(columns: Columns, answers: set[str], known: Mapping[str, str]) -> list[int]:
    """Record the table's features. Returns the columns that hold data but cannot be read."""
    stated, lengths, unread = columns.spec, columns.vector_lengths(), []
    roles, taboo = _stated_roles(columns, answers)
    free = [] if stated.features is not None else free_columns(columns)
    chosen = [*roles, *(index for index in free if index not in taboo)]
    for index, cells in (values := columns.sample.values(chosen)).items():
        role, of_run = roles.get(index), known.get(columns.feature_name(index))
        if role not in (None, "features") or (role is None and of_run in KINDS):
            roles[index] = role or str(of_run)
        elif index not in lengths and holds_numbers(cells, is_typed=stated.separator is None):
            roles[index] = "features"
        elif index not in lengths and look_like_dates(cells):
            roles[index] = "dates"
        elif length := lengths.get(index) or _vector_length(columns, index, cells):
            roles[index], lengths[index] = "features", length
        elif role or of_run:
            roles[index] = "features"  # Reading it will name the cell that is not a number.
        elif kind := _kind_of_words(cells):
            roles[index] = kind
        elif len(cells) and not _holds_names(cells):
            unread.append(index)
        if of_run == "features" and _holds_truths(cells):
            columns.truths.add(index)  # To the run, a third answer is a new category.

    by_role = {role: [at for at in chosen if roles.get(at) == role] for role in FEATURE_ROLES}
    _settle_numbers(columns, by_role.pop("features"), lengths)
    for role, indices in by_role.items():
        columns.update_spec(**{role: list(map(columns.reference, indices)) or None})
    infer_day_first(columns, {index: values[index] for index in by_role["dates"]})
    return unread


def _settle_numbers(columns: Columns, indices: list[int], lengths: dict[int, int]) -> None:
    names = Counter(columns.table.names[index] for index in indices)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise columns.error(f"two columns are named {show(repeated[0])}. Rename one.")
    settle(columns, features=indices)
    columns.update_spec(vectors={columns.reference(at): length for at, length in lengths.items()})


def _infer_edge_values(relation: EdgeTable, answers: set[str], known: Collection[str]) -> None:
    """The columns of numbers that a node gets statistics of."""
    columns, weight = relation.columns, relation.columns.find("weight")
    roles, taboo = _stated_roles(columns, answers)
    if taboo.intersection(weight):
        raise columns.error(
            f"{columns.name}.weight is named like the label, and would give it away."
        )
    chosen = list(roles)
    if columns.spec.features is None:
        free = [] if relation.reads_keys else free_columns(columns)
        free = [
            at for at in free if at not in taboo and not ID_NAME.search(columns.table.names[at])
        ]
        chosen = sorted({*free, *weight} - {*columns.find("ignore")})
    values, is_typed = columns.sample.values(chosen), columns.spec.separator is None

    def is_taken(index: int) -> bool:
        of_run = statistic_names(relation.name, "in", columns.table.names[index])[0] in known
        return of_run or index in (*roles, *weight) or holds_numbers(values[index], is_typed)

    _settle_numbers(columns, list(filter(is_taken, chosen)), {})


def _kind_of_words(cells: pa.Array) -> Kind | None:
    """Of a column that holds no numbers. Prose counts only if it is listed under `text`."""
    if is_list(cells.type):
        return "text" if is_text(cells.type.value_type) else None
    if not is_text(cells.type) or not len(cells):
        return None
    for pattern, separator in TAGS.items():
        is_tagged = matches(cells, pattern).mean() >= LEAST_TAGGED_SHARE
        if is_tagged and not _are_distinct(pc.split_pattern_regex(cells, separator).flatten()):
            return "text"
    is_short = cells.nbytes < NAME_BYTES * len(cells)
    return "categorical" if is_short and not _are_distinct(cells) else None


def infer_day_first(columns: Columns, dates: Mapping[int, pa.Array]) -> None:
    orders = {at: found for at, cells in dates.items() if (found := possible_orders(cells))}
    if columns.spec.day_first is not None or not orders:
        return
    if len(allowed := set.intersection(*orders.values())) != 1:
        index = next(iter(orders))
        raise columns.error(
            f"in {columns.show([index])}, {show(dates[index][0].as_py())} could have the day or "
            "the month first.",
            "day_first: true",
        )
    columns.update_spec(day_first=allowed.pop())


def _field_name(name: str) -> str:
    """Without the struct that it is in, as `label` is in `properties.label`."""
    return role_name(re.sub(r".*\.(?=\D)", "", name))


def _spread(cells: pa.Array) -> pa.Array:
    return cells[:: max(len(cells) // MAX_TYPING_CELLS, 1)]


def holds_numbers(cells: pa.Array, is_typed: bool) -> bool:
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


def _holds_truths(cells: pa.Array) -> bool:
    """Whether it has yes or no, whatever other words it has, and no number."""
    if not is_text(cells.type):
        return False
    words = "|".join([*numbers.TRUTHS, *numbers.TRUTHS.values()])
    return bool(matches(cells, f"(?i)({words})$").any() and not matches(cells, r"[-+.]?\d").any())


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
    is_short = cells.nbytes < NAME_BYTES * len(cells)
    return bool(_are_distinct(cells) and is_short and matches(cells, NOT_A_NAME).mean() < 0.5)


def _are_distinct(cells: pa.Array) -> bool:
    return len(cells.unique()) >= 0.7 * len(cells)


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
