"""Whether a table's ids name its nodes or merely count them, and what tells such graphs apart.

Any two graphs share the ids 0, 1, 2 and so on, and a deleted row shifts them. So such an id is
taken for the same node only if the edges between the ids are the same. Their fingerprint is the sum
of the products of their ends' hashes, which no order of rows or of ends changes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.columns import Numbering
from pipeline.engine.builds import Receipt
from pipeline.sources.tables.cells import matches
from pipeline.sources.tables.names import INDEX, plain
from pipeline.stages.ingest.blocks import in_pieces
from pipeline.stages.ingest.nodes import Nodes, hashes_of, id_hashes
from pipeline.stages.stored_edges import StoredEdges

MARK_BYTES = 4  # For each node.
SUM_MODULUS = 1 << 64


def whole_numbers(ids: pa.Array) -> NDArray[np.float64]:
    """Each id as a number, or infinity if it is no whole number from 0 up."""
    numbers = pc.if_else(matches(ids, r"\d{1,15}(\.0+)?$"), ids, "inf")
    return np.asarray(numbers.cast(pa.float64()))


def largest_counting_id(nodes: Nodes) -> int | None:
    """None if the ids do more than count. A data frame's index counts even where it has gaps."""
    listing, largest = nodes.listing, 0.0
    name = None if listing is None or listing.id is None else listing.table.names[listing.id]
    is_index = name is not None and (INDEX.fullmatch(name) or plain(name) == "index")
    for _, ids in nodes.pieces():
        largest = max(largest, whole_numbers(ids).max(initial=0))
        if largest == np.inf or (largest > nodes.count and not is_index):
            return None
    return int(largest)


def node_marks(types: Sequence[Nodes], largest_id: int) -> NDArray[np.uint32]:
    """A hash of each node's id. It is 0 past that id of the predicted type, so new edges add 0."""
    marks = np.empty(sum(each.count for each in types), np.uint32)
    for first, ids in types[0].pieces():
        is_old = whole_numbers(ids) <= largest_id
        marks[first : first + len(ids)] = hashes_of(ids, as_whole=True)[:, 0] * is_old
    filled = types[0].count
    for hashes in id_hashes(types, filled, len(marks)):
        marks[filled : filled + len(hashes)] = hashes[:, 0]
        filled += len(hashes)
    return marks


def edges_fingerprint(blocks: Iterable[NDArray[Any]], marks: NDArray[np.uint32]) -> int:
    """Of rows that start with two nodes. One that has a negative number is no edge."""
    total = 0
    for _, rows in (piece for block in blocks for piece in in_pieces(block[:, :2], 0)):
        sources, targets = rows.astype(np.int64).T
        products = marks[sources.clip(0)].astype(np.uint64) * marks[targets.clip(0)]
        total += int(products.sum(where=(sources >= 0) & (targets >= 0)))
    return total % SUM_MODULUS


def find_numbering(types: Sequence[Nodes], edges: StoredEdges) -> Receipt:
    if types[0].is_numbered:
        numbering = Numbering(kind="rows")
    elif (largest := largest_counting_id(types[0])) is None:
        numbering = Numbering(kind="names")
    else:
        spans = (span for span in edges.spans if 0 in edges.relations[span.relation].between)
        total = edges_fingerprint(map(edges.read_pairs, spans), node_marks(types, largest))
        numbering = Numbering(kind="counting", largest_id=largest, edges_fingerprint=total)
    return Receipt(found=numbering.model_dump())
