"""Signs, in what has been read, that it is not the graph which the user meant.

Each names its cause and the key that overrides it. A star, or a graph of mostly isolated nodes, is
no sign: those are real.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.builds import Receipt
from pipeline.kernels.ids import ABSENT
from pipeline.sources.tables import names as known
from pipeline.sources.tables.cells import WHOLE_ID, are_missing, matches
from pipeline.sources.tables.description import TableName
from pipeline.sources.tables.schema import Columns, EdgeTable, Schema
from pipeline.stages.ingest.blocks import DROP_ADVICE, is_many
from pipeline.stages.ingest.nodes import NO_IDS, TARGET_PREFIX, Nodes, endpoints
from pipeline.stages.stored_edges import StoredEdges

EDGES = TableName("edges")
MAX_SURVEYED_PIECES = 256
MAX_EXAMPLES = 1000
NUMBER_ID = f"({TARGET_PREFIX})?{WHOLE_ID}"
HEADER_WORDS = pa.array(
    [form for name in known.BY_TABLE["edges"] for form in (name, re.sub("id$", "_id", name))]
)
ONE_BASED = (
    "The ids seem to count from 1, as none is 0 and the largest is the number of nodes. Say "
    "{} in dataset.yaml, or `first_id: 0` if they do not."
)
SHIFTED = (
    "The edges seem to count from 1, and the nodes' ids from 0. To match them by the order of "
    "rows, say `id: none` and `ignore` that column, and {}, in dataset.yaml."
)
TWO_KINDS = (
    "The two columns may each number another kind of thing, such as users and items, so that one "
    "id stands for two nodes. In dataset.yaml, name both kinds under `node_types` or, with no "
    "node table, say `edges: {bipartite: true}`."
)
# Column names that are of two kinds of nodes, if one has a word of each.
PEOPLE = "user|customer|client|author|member|patient|student|person|account|actor|driver|card"
THINGS = (
    "item|product|movie|film|book|paper|song|track|artist|game|device|merchant|business|tag|"
    "article|video|course|group|categor|venue|shop|store|drug|team|recipe"
)


def unknown_endpoint_advice(edges: Columns, ends: Sequence[Nodes], end: int) -> str:
    """`ends` are the nodes of both ends' types, and `end` is the one that has an unknown id."""
    alike = [at for at in (0, 1) if ends[at] is ends[end]]
    pieces = (endpoints(edges, rows) for rows in edges.table.pieces(edges.ends))
    return unknown_id_advice(ends[end], ([ids[at] for at in alike] for ids in pieces), edges.name)


def unknown_id_advice(
    nodes: Nodes, pieces: Iterable[Sequence[pa.Array]], edges: TableName = EDGES
) -> str:
    """Why these columns have ids that are no node's. Only a few stray ones may be dropped."""
    unknown: list[set[str]] = [set(), set()]
    rows = wrong_rows = has_zero = 0
    for columns in islice(pieces, MAX_SURVEYED_PIECES):
        found = np.array([nodes.find(ids) for ids in columns])
        is_unknown = (found == ABSENT) & ~np.array([pc.is_in(c, pa.array(NO_IDS)) for c in columns])
        for seen, ids, wanted in zip(unknown, columns, is_unknown, strict=False):
            seen.update(ids.filter(wanted).unique()[: MAX_EXAMPLES - len(seen)].to_pylist())
        rows, wrong_rows = rows + found.shape[1], wrong_rows + is_unknown.any(axis=0).sum()
        has_zero |= (found == 0).any()
    examples = sorted(unknown[0] | unknown[1])
    if examples == [str(nodes.count)] and nodes.id_of(0) == "0" and not has_zero:
        return (ONE_BASED if nodes.is_numbered else SHIFTED).format(edges.saying("first_id: 1"))
    loose = _loosely(pa.array(examples, pa.string()))
    for _, ids in nodes.pieces():
        if len(alike := ids.filter(pc.is_in(_loosely(ids), loose))):
            return (
                f"The nodes are spelled another way, such as {show(alike[0].as_py())}. Write the "
                "ids alike in all the tables."
            )
    if not is_many(wrong_rows, rows):
        return DROP_ADVICE
    advice = (
        f"{wrong_rows:,} of the first {rows:,} rows have such an id, which is too many for slips. "
        "Check that the tables are whole and of one export, and the columns that `pipeline "
        "inspect` names as `id`, `source` and `target`."
    )
    is_one_sided = len(columns) == 2 and not all(unknown)
    return f"{advice} {TWO_KINDS}" if is_one_sided else advice


def _loosely(ids: pa.Array) -> pa.Array:
    """Without letter case, accents, punctuation, or the zeros that start a number."""
    plain = pc.replace_substring_regex(pc.utf8_normalize(ids, "NFKD"), r"[^\pL\pN]", "")
    return pc.replace_substring_regex(pc.utf8_lower(plain), r"(^|\D)0+(\d)", r"\1\2")


def check_nodes(nodes: Nodes, named_in: Sequence[tuple[EdgeTable, list[int]]]) -> Receipt:
    """Before any edge is stored. It also builds the index, which finds duplicates."""
    nodes.index.get()
    null_like: list[str] = []
    tables = [each.columns for each, _ in named_in]
    for _, ids in nodes.pieces() if nodes.listing is None and tables else ():
        _refuse_a_header(ids, tables[0])
        is_null_like = are_missing(ids)
        null_like += ids.filter(is_null_like).to_pylist()
        if nodes.has_merged_ids and len(
            words := ids.filter(~is_null_like & ~matches(ids, NUMBER_ID))
        ):
            raise InputError(
                f"{tables[0].table.name} has the id {show(words[0].as_py())} below ids that are "
                "whole numbers, and some of those end in .0. If 7 and 7.0 are two nodes, say "
                f"{tables[0].name.saying('whole_ids: false')} in dataset.yaml. If they are one, "
                "write them alike."
            )
    for edges in (each for each in tables if nodes.listing and each.spec.first_id == 1):
        if nodes.find(pa.array(["0"]))[0] != ABSENT:
            shifted = SHIFTED.format(edges.name.saying("first_id: 1"))
            raise InputError(f"{nodes.origin}: {shifted} If the ids do match, say `first_id: 0`.")
    if nodes.listing and nodes.is_numbered and nodes.count:
        _refuse_gaps(nodes.listing)
    if nodes.listing or tables:
        _refuse_totals(nodes, nodes.listing or tables[-1])
    return Receipt(found={"null_like": null_like})


def _refuse_totals(nodes: Nodes, last_table: Columns) -> None:
    """Nodes are numbered as they first appear, so those of the last row are the last one or two."""
    table = last_table.table
    last = range(nodes.count)[-1 if nodes.listing else -2 :]
    names = [id_ for id_ in map(nodes.id_of, last) if re.fullmatch(r"(?i)(grand )?totals?:?", id_)]
    if names and nodes.listing is None and table.rows:
        last_row = next(table.read(table.rows - 1, table.rows, last_table.ends))
        sources, _ = endpoints(last_table, last_row)
        names = [id_ for id_ in names if id_ == sources[0].as_py()]
    if names:
        raise InputError(
            f"{table.place(table.rows - 1)}: the last row looks like a spreadsheet's totals. "
            "Remove it or, if it is a node, move it up."
        )


def _refuse_a_header(ids: pa.Array, edges: Columns) -> None:
    """Ids are numbered as they first appear, so a header's two names follow one another."""
    is_name = np.asarray(pc.is_in(pc.ascii_lower(pc.ascii_ltrim(ids, ":~_")), HEADER_WORDS))
    if len(names := ids[1:].filter(is_name[:-1] & is_name[1:])):
        raise InputError(
            f"{edges.table.name} has a node {show(names[0].as_py())}, so a header has been read as "
            "an edge. Remove that line or, if it is a node, list all the nodes in nodes.csv."
        )


def _refuse_gaps(listing: Columns) -> None:
    """In a table of one column an empty cell is a blank line, and skipping it moves later nodes."""
    table = listing.table
    if len(table.names) == len(table.parts) == 1:
        first, last = (next(table.read(at, at + 1, [0])).places[0] for at in (0, table.rows - 1))
        if 0 < last - first + 1 - table.rows < table.rows - 1:  # But all may be double spaced.
            raise InputError(
                f"{table.name} has blank lines or comments between its rows, and row i is node i. "
                'Write an empty cell as "", or remove the lines that are no nodes.'
            )


def check_edges(schema: Schema, types: Sequence[Nodes], stored: StoredEdges) -> Receipt:
    """When they are stored."""
    for place, relation in enumerate(schema.relations):
        edges, ends = relation.columns, [types[at] for at in relation.between]
        one_based = ONE_BASED.format(edges.name.saying("first_id: 1"))
        may_be_shifted = edges.spec.first_id is None and stored.build.total("dropped")
        for end in (end for end in (0, 1) if may_be_shifted and ends[end].is_numbered):
            if unknown_endpoint_advice(edges, ends, end) == one_based:
                raise InputError(
                    f"{edges.table.name}: to drop edges would shift every node. {one_based}"
                )
        may_have_two_kinds = (edges.spec.bipartite, edges.spec.between) == (
            None,
            None,
        ) and edges.spec.whole_ids
        pairs = map(stored.read_pairs, stored.spans_of(place))
        if may_have_two_kinds and _has_two_kinds(ends[0], edges, pairs):
            raise InputError(
                f"The ids in {edges.show(edges.ends)} overlap. {TWO_KINDS} If they are of one "
                "kind, say `bipartite: false`."
            )
    return Receipt()


def _has_two_kinds(nodes: Nodes, edges: Columns, stored: Iterable[NDArray[Any]]) -> bool:
    is_used, looped = np.zeros((2, nodes.count), bool), np.empty(0, int)
    for pairs in stored:
        is_used[0, pairs[:, 0]] = is_used[1, pairs[:, 1]] = True
        looped = np.union1d(looped, pairs[pairs[:, 0] == pairs[:, 1], 0])[:2]
    names = [edges.table.names[end] for end in edges.ends]
    kinds = [_kind_of(name) for name in names]
    if all(kinds) and kinds[0] != kinds[1]:
        return bool(is_used.all(axis=0).any())

    # Two numberings each fill a range from the same start, and the ranges differ. So do a tree's
    # or a crawl's, but there a node is not paired with itself, as user 7 may be with item 7.
    if len(looped) < 2:  # A root may be its own parent.
        return False
    counts, least, most = is_used.sum(axis=1), np.full(2, np.inf), np.full(2, -np.inf)  # By end.
    for first, ids in nodes.pieces():
        numbers = pc.if_else(matches(ids, r"\d+(\.0+)?$"), ids, "-1").cast(pa.float64()).to_numpy()
        used = is_used[:, first : first + len(ids)]
        least = np.minimum(least, np.where(used, numbers, np.inf).min(axis=1))
        most = np.maximum(most, np.where(used, numbers, -np.inf).max(axis=1))
    return bool(
        least[0] == least[1] in (0, 1)
        and counts[most.argmin()] >= (10 if known.names_columns(names, "edges") else 3)
        and most.max() >= 1.25 * most.min()
        and (counts >= 0.8 * (most - least + 1)).all()
    )


def _kind_of(name: str) -> str | None:
    if stated := re.fullmatch(r".*_ID\((.+)\)", name):  # As Neo4j has it: :START_ID(Person).
        return stated[1]
    for words in (PEOPLE, THINGS):
        if re.match(f"({words})(s|y|ies)?(id|no|idx|index)?$", known.plain(name)):
            return words
    return None
