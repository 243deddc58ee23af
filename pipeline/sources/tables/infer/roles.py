"""Which columns give a node's id, label and split, and which give an edge's ends."""

import re
from collections.abc import Collection, Sequence

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables import names as known
from pipeline.sources.tables.description import NONE, TableSpec
from pipeline.sources.tables.numbers import looks_numeric
from pipeline.sources.tables.schema import Columns

BINARY = {"0", "1", "0.0", "1.0", "True", "False", ""}

PAIRS = "An edge table has a row for each pair."
FIX = "source: COLUMN, target: COLUMN"


def settle(columns: Columns, **roles: Sequence[int]) -> None:
    """Record in the table's spec which columns have these roles."""
    for role, indices in roles.items():
        names = list(map(columns.reference, indices)) or [NONE]
        columns.update_spec(**{role: names[0] if role in ("id", "source", "target") else names})


def _one(columns: Columns, role: str, names: Sequence[str]) -> list[int]:
    """The role's columns in dataset.yaml, or else the column with the first of these names."""
    if getattr(columns.spec, role) is not None:
        return columns.find(role)
    found = next(filter(None, (columns.named([name]) for name in names)), [])
    if len(found) > 1:
        raise columns.error(f"several columns could be the {role}.", f"{role}: NAME")
    return found


def _index_columns(columns: Columns) -> list[int]:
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
    reserved = {*columns.find("ignore"), *_index_columns(columns)}
    reserved.update(columns.named((*known.LABEL, *known.SPLIT, *known.MASKS)))
    return [index for index in columns.unused if index not in reserved]


def forget_absent_answers(columns: Columns) -> None:
    """An export that is to be scored may lack the label and the split that dataset.yaml names."""

    def exists(name: str) -> bool:
        is_position = re.fullmatch("-?[0-9]+", name)
        return bool(is_position) or known.plain(name) in map(known.plain, columns.table.names)

    for role in ("label", "split"):
        if (names := getattr(columns.spec, role)) and not any(map(exists, names)):
            columns.update_spec(**{role: [NONE]})


def infer_roles(columns: Columns, keys: Collection[str], first: Columns, ids: list[str]) -> None:
    """`keys` name the dataset's tables. `ids` are some node ids, from its `first` node table."""
    key, table, stated = columns.kind, columns.table, columns.spec
    label, split = _one(columns, "label", known.LABEL), _one(columns, "split", known.SPLIT)
    if stated.split is None and not split:
        split = columns.named(known.MASKS)
    free = free_columns(columns)
    if key in ("labels", "split"):  # A column from a folder's name counts only if named as one.
        free = [index for index in free if index < table.first.width]

    id_ = _one(columns, "id", known.ID)
    if not id_ and stated.id is None:
        id_ = _unnamed_id(columns, sorted({*free, *columns.find("features")}), bool(label or split))
        if id_ and id_[0] in _index_columns(columns) and first is not columns:
            id_ = id_ if _index_holds_ids(columns, id_[0], first, ids) else []
    settle(columns, id=id_)
    table.keeps_empty_rows = not id_
    free = [index for index in free if index not in id_]

    if columns.find("time"):
        _settle_timed_labels(columns, label or free, split)
    else:
        _settle_label_and_split(columns, keys, label, split, free)
    if len(split := columns.find("split")) > 1 and not {*split} <= {*columns.named(known.MASKS)}:
        raise columns.error("several columns could be the split.", "split: COLUMN")


def _settle_timed_labels(columns: Columns, label: list[int], split: list[int]) -> None:
    """Such a table has its own split. With no label, its rows ask for predictions."""
    if columns.id is None:
        raise columns.error("labels that have `time` need a column of ids.", "id: COLUMN")
    label = [] if columns.spec.label == [NONE] else [at for at in label if at not in split]
    settle(columns, label=label, split=split)


def _settle_label_and_split(
    columns: Columns, keys: Collection[str], label: list[int], split: list[int], free: list[int]
) -> None:
    key, stated = columns.kind, columns.spec
    main = "nodes" if "nodes" in keys else "features"
    for role, its_table, named in (("label", "labels", label), ("split", "split", split)):
        if key == its_table:
            if not (named or free):
                raise columns.error(f"no column is left for the {key}.")
            settle(columns, **{role: named or free})
        elif key == main and its_table not in keys:
            settle(columns, **{role: named})
        elif getattr(stated, role) not in (None, [NONE]):
            raise columns.error(
                f"{columns.name}.{role} is given, and there is also a {its_table} table."
            )


def _unnamed_id(columns: Columns, free: list[int], has_named: bool) -> list[int]:
    """The column of ids, if any, where none has a known name. Raises if that is unclear."""
    key, table, texts, fix = columns.kind, columns.table, columns.sample.texts, "id: COLUMN"
    if table.is_array:
        return []
    if key == "nodes" and not table.has_header:
        raise columns.error("which columns are the id and the label?", "id: 0, label: -1")
    if columns.find("time") and len(free) == 1:  # Its ids repeat, and it may have no label.
        return free
    is_pair = key in ("labels", "split") and len(free) == 2 - has_named
    if is_pair and (key == "split" or has_named or not set(texts(free[0])) <= BINARY):
        return free[:1]
    cells = texts(free[0]) if free else []
    if len(set(cells)) == len(cells) > 2 and not _is_fractional(cells):
        problem = "could be ids. If not, and row i is node i, say `id: none`."
        raise columns.error(f"{columns.show(free[:1])} {problem}", fix)
    filled = [index for index in _index_columns(columns) if any(texts(index))]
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
    is_index_too = first.id is None or first.id in _index_columns(first)
    if is_index_too or cells[:shared] == ids[:shared] or not all(map(str.isdecimal, cells)):
        return True
    if any(map(str.isdecimal, ids)):
        problem = (
            "the index could hold ids, or number the rows. If row i is node i, say `id: none`."
        )
        raise columns.error(problem, f"id: {index}")
    return False


def infer_edges(edges: Columns, stated: TableSpec, is_one_type: bool) -> None:
    """Find each edge's ends, and refuse a table that is not a list of edges at all."""
    source, target = _one(edges, "source", known.SOURCE), _one(edges, "target", known.TARGET)
    unwanted = {
        *_index_columns(edges),
        *edges.find("ignore"),
        *edges.find("weight"),
        *edges.find("time"),
        *source,
        *target,
    }
    others = [index for index in range(len(edges.table.names)) if index not in unwanted]
    if not source and not target:
        _refuse_a_matrix(edges, others)
        if len(others) > 2 and not edges.table.has_header:
            cells, lasts = (edges.sample.texts(others[at]) for at in (0, -1))
            others, is_distinct = others[:2], len(set(cells)) == len(cells) > 2
            if is_distinct and all(map(str.isdecimal, cells)) and edges.spec.bipartite is None:
                raise edges.error("the first column could be sources, or count the rows.", FIX)
            if is_distinct and not all(map(str.isdecimal, lasts)) and {*lasts} & {*cells}:
                raise edges.error(f"each row could be a node and its neighbours. {PAIRS}", FIX)
    if len(source + target + others) == 2:
        source, target = source or others[:1], target or others[-1:]
    if len({*source, *target}) != 2:
        advice = " If its fields have another separator, give `separator`." * (len(others) == 1)
        raise edges.error(f"two columns must give each edge's source and target.{advice}", FIX)
    settle(edges, source=source, target=target)

    ends = [edges.sample.texts(end) for end in edges.ends]
    if edges.spec.separator and not stated.separator:
        _refuse_joined_ids(edges, ends)
    if edges.spec.separator and not (stated.source or stated.target):
        _refuse_lists(edges, ends)
    if not is_one_type:
        edges.update_spec(bipartite=None)  # The types keep the two ends apart.
    elif stated.whole_ids is None:
        edges.update_spec(whole_ids=edges.has_whole_ids(edges.ends))


def _refuse_a_matrix(edges: Columns, others: list[int]) -> None:
    if len(others) < 3 or not all(map(looks_numeric, edges.sample.texts(others[-1]))):
        return
    rows, width = edges.table.estimated_rows, len(others)
    cells = [cell for index in others[:2] for cell in edges.sample.texts(index)]
    # Unlike ids, the first two columns of a matrix have few distinct values, or have fractions.
    values = {
        cell.lower().removesuffix(".0").removesuffix(".000000000000000000e+00") for cell in cells
    }
    is_marks = values <= {"0", "1", "true", "false"} and rows > 2
    is_square = abs(rows - width) <= 1 and (width > 6 or 4 * cells.count("0") >= len(cells))
    has_fractions = rows == width and any(re.fullmatch(r"-?\d*\.\d*[1-9].*", c) for c in cells)
    is_counts = width > max(len(values), 4) and rows > 2 * len(values)
    if is_marks or is_square or has_fractions or is_counts or width > max(rows, 6):
        raise InputError(
            f"{edges.table.name} has {rows:,} rows of {width:,} numbers, as an adjacency matrix or "
            "an edge_index has, and an edge table has a row for each edge. Save the pairs, such as "
            "numpy.argwhere(matrix) or edge_index.T. If each row is an edge after all, say "
            f"{edges.name.saying('source: 0, target: 1')} in dataset.yaml."
        )


def _refuse_lists(edges: Columns, ends: list[list[str]]) -> None:
    def share(ids: list[str], pattern: str) -> float:
        return sum(bool(re.fullmatch(pattern, id_)) for id_ in ids) / max(len(ids), 1)

    several = r"[\[{].*[\]}]|(?!\d{1,3}(,\d{3})+$|\d+,0+$)\d+([;|, ]+\d+)+"  # Not 1,000 or 7,0.
    if share(ends[1], several) > 0.5 and not share(ends[0], several):
        example = show(next(id_ for id_ in ends[1] if re.fullmatch(several, id_)))
        raise edges.error(f"the targets are lists, such as {example}. {PAIRS}", FIX)
    if max(share(ids, r"[^(\[{]*[(\[{][^)\]}]*") for ids in ends) > 0.5:
        problem = "most ids have a bracket that is not closed, so `separator` may cut through them."
        raise edges.error(problem, FIX)


def _refuse_joined_ids(edges: Columns, ends: list[list[str]]) -> None:
    """As in `a,b<tab>0.5`, where one column holds both ends and the other is a weight."""
    if edges.table.has_header or not ends[0] or not all(map(looks_numeric, ends[1])):
        return
    for mark in set(" ,;|\t") - {edges.spec.separator}:
        if all(mark in id_ for id_ in ends[0]) and not any(mark in id_ for id_ in ends[1]):
            raise InputError(
                f"{edges.sample.first_place}: every source has a {mark!r} in it, as "
                f"{show(ends[0][0])} has, so the file may mix two separators. Give the right one "
                "in dataset.yaml: `separator: whitespace` is for both spaces and tabs."
            )
