"""Which columns give an edge's ends, and whether the table is a list of edges at all."""

import re

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables import names as known
from pipeline.sources.tables.cells import WHOLE_ID, is_missing
from pipeline.sources.tables.description import TableSpec
from pipeline.sources.tables.infer.roles import index_columns, one, settle
from pipeline.sources.tables.numbers import looks_numeric
from pipeline.sources.tables.schema import Columns

PAIRS = "An edge table has a row for each pair."
FIX = "source: COLUMN, target: COLUMN"


def infer_edges(edges: Columns, stated: TableSpec) -> None:
    source, target = one(edges, "source", known.SOURCE), one(edges, "target", known.TARGET)
    unwanted = {*index_columns(edges), *edges.find("ignore"), *source, *target}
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
    ids = (id_ for end in ends for id_ in end if not is_missing(id_))
    if stated.whole_ids is None:
        are_whole = {bool(re.fullmatch(WHOLE_ID, id_)) for id_ in ids} == {True}
        edges.update_spec(whole_ids=are_whole)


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
            "`edges: {source: 0, target: 1}` in dataset.yaml."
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
