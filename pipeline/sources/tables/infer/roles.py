"""Which columns of a table of nodes give the ids, the labels and the split."""

import re
from collections.abc import Collection, Sequence

from pipeline.sources.tables import names as known
from pipeline.sources.tables.description import NONE
from pipeline.sources.tables.schema import Columns

BINARY = {"0", "1", "0.0", "1.0", "True", "False", ""}


def settle(columns: Columns, **roles: Sequence[int]) -> None:
    """Record in the table's spec which columns have these roles."""
    for role, indices in roles.items():
        names = list(map(columns.reference, indices)) or [NONE]
        columns.update_spec(**{role: names[0] if role in ("id", "source", "target") else names})


def one(columns: Columns, role: str, names: Sequence[str]) -> list[int]:
    """The role's columns in dataset.yaml, or else the column with the first of these names."""
    if getattr(columns.spec, role) is not None:
        return columns.find(role)
    found = next(filter(None, (columns.named([name]) for name in names)), [])
    if len(found) > 1:
        raise columns.error(f"several columns could be the {role}.", f"{role}: NAME")
    return found


def index_columns(columns: Columns) -> list[int]:
    """The row numbers that pandas and R add, and the empty column after a trailing separator."""
    found = []
    for index, name in enumerate(columns.table.names):
        is_just_index = known.plain(name) == "index"
        if is_just_index or known.INDEX.fullmatch(name):
            cells = columns.sample.texts(index)
            # A column that is merely called index may be a measurement, whose values repeat.
            is_measured = is_just_index and 2 * len(set(cells)) < len(cells)
            if not is_measured and not _is_fractional(cells):
                found.append(index)
    return found


def free_columns(columns: Columns) -> list[int]:
    """The columns that have no use yet, and whose names are not those of labels or splits."""
    reserved = {*columns.find("ignore"), *index_columns(columns)}
    reserved.update(columns.named((*known.LABEL, *known.SPLIT, *known.MASKS)))
    return [index for index in columns.unused if index not in reserved]


def infer_roles(columns: Columns, keys: Collection[str], first: Columns, ids: list[str]) -> None:
    """`keys` name the dataset's tables. `ids` are some node ids, from its `first` node table."""
    key, table, stated = columns.key, columns.table, columns.spec
    label, split = one(columns, "label", known.LABEL), one(columns, "split", known.SPLIT)
    if stated.split is None and not split:
        split = columns.named(known.MASKS)
    free = free_columns(columns)
    if key in ("labels", "split"):  # A column from a folder's name counts only if named as one.
        free = [index for index in free if index < table.first.width]

    id_ = one(columns, "id", known.ID)
    if not id_ and stated.id is None:
        id_ = _unnamed_id(columns, sorted({*free, *columns.find("features")}), bool(label or split))
        if id_ and id_[0] in index_columns(columns) and first is not columns:
            id_ = id_ if _index_holds_ids(columns, id_[0], first, ids) else []
    settle(columns, id=id_)
    table.keeps_empty_rows = not id_
    free = [index for index in free if index not in id_]

    main = "nodes" if "nodes" in keys else "features"
    for role, its_table, named in (("label", "labels", label), ("split", "split", split)):
        if key == its_table:
            if not (named or free):
                raise columns.error(f"no column is left for the {key}.")
            settle(columns, **{role: named or free})
        elif key == main and its_table not in keys:
            settle(columns, **{role: named})
        elif getattr(stated, role) not in (None, [NONE]):
            raise columns.error(f"{key}.{role} is given, and there is also a {its_table} table.")
    if len(split := columns.find("split")) > 1 and not {*split} <= {*columns.named(known.MASKS)}:
        raise columns.error("several columns could be the split.", "split: COLUMN")


def _unnamed_id(columns: Columns, free: list[int], has_named: bool) -> list[int]:
    """The column of ids, if any, where none has a known name. Raises if that is unclear."""
    key, table, texts, fix = columns.key, columns.table, columns.sample.texts, "id: COLUMN"
    if table.is_array:
        return []
    if key == "nodes" and not table.has_header:
        raise columns.error("which columns are the id and the label?", "id: 0, label: -1")
    is_pair = key in ("labels", "split") and len(free) == 2 - has_named
    if is_pair and (key == "split" or has_named or not set(texts(free[0])) <= BINARY):
        return free[:1]
    cells = texts(free[0]) if free else []
    if len(set(cells)) == len(cells) > 2 and not _is_fractional(cells):
        problem = "could be ids. If not, and row i is node i, say `id: none`."
        raise columns.error(f"{columns.show(free[:1])} {problem}", fix)
    filled = [index for index in index_columns(columns) if any(texts(index))]
    if key == "nodes" and not filled:
        raise columns.error("no column is named id. If row i is node i, say `id: none`.", fix)
    return filled[:1]


def _is_fractional(cells: list[str]) -> bool:
    """Whether any is a number with a fraction, or a vector."""
    return any(re.fullmatch(r"[-+]?\d*[.,]\d*(e[-+]?\d+)?|[\[{(].*", cell, re.I) for cell in cells)


def _index_holds_ids(columns: Columns, index: int, first: Columns, ids: list[str]) -> bool:
    """A pandas index may hold the ids, or only say where each row was in some data frame."""
    cells = columns.sample.texts(index)
    shared = min(len(cells), len(ids))
    is_index_too = first.id is None or first.id in index_columns(first)
    if is_index_too or cells[:shared] == ids[:shared] or not all(map(str.isdecimal, cells)):
        return True
    if any(map(str.isdecimal, ids)):
        problem = (
            "the index could hold ids, or number the rows. If row i is node i, say `id: none`."
        )
        raise columns.error(problem, f"id: {index}")
    return False
