"""Writes the relations' rows to the store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ChunkRecord
from pipeline.engine.builds import Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.phases import Work, unit
from pipeline.sources.base import LATER_EDGE, NO_EDGE, RawRelation
from pipeline.sources.clock import LARGEST_TIME, TIMELESS
from pipeline.stages.ingest.blocks import DROP_ADVICE, in_pieces, known_nodes, read_rows
from pipeline.stages.ingest.storing import Storing
from pipeline.stages.stored_edges import Span


def edge_work(storing: Storing) -> list[Work]:
    work = []
    for block, group in groupby(storing.edges.spans, lambda span: span.block):
        spans = list(group)
        stream = storing.graph.relations[spans[0].relation].table.stream(spans[0].start)
        write = unit(f"edges-{block}", partial(_write_block, storing, spans))
        work.append(replace(write, stream=stream and f"edges {spans[0].relation} {stream}"))
    return work


def edge_work_bytes(storing: Storing) -> int:
    """A span as it is read, its values apart, and the block that it goes into."""
    edges, relations = storing.edges, storing.graph.relations
    read_bytes = max(each.table.read_bytes(edges.span_rows + 1) for each in relations)
    value_bytes = 8 * edges.span_rows * max(len(each.values) for each in relations)
    row_bytes = edges.layout.row_bytes + 4 * edges.is_weighted + 8 * (edges.times is not None)
    return read_bytes + 2 * value_bytes + edges.layout.block_rows * row_bytes


def _write_block(storing: Storing, spans: Sequence[Span]) -> Receipt:
    stored, block, rows = storing.edges, spans[0].block, sum(s.stop - s.start for s in spans)
    pairs = aligned_empty(2 * rows, stored.layout.dtype).reshape(-1, 2)
    weights = np.ones(rows * stored.is_weighted, np.float32)
    times = np.full(rows * (stored.times is not None), TIMELESS)
    chunks, offsets, found = dict[str, ChunkRecord](), [0], Counter(dropped=0)
    for span in spans:
        relation, first = storing.graph.relations[span.relation], offsets[-1]
        table, kept = relation.table, 0
        given = read_rows(storing.graph, table, span.start, span.stop, relation.rows, "edges")
        values = np.empty((len(relation.values), len(given)))
        for start, piece in in_pieces(given, span.start):
            edges = _edges_among(storing, relation, start, piece, found)
            places = slice(first + kept, first + kept + len(edges))
            # The source may keep the two ends apart, and this copy is then the faster.
            for end in (0, 1):
                pairs[places, end] = edges[:, end]
            if relation.weight is not None:
                weights[places] = edges[:, relation.weight]
            if relation.is_timed:
                times[places] = edges[:, -1]
            values[:, kept : kept + len(edges)] = edges[:, 2 : 2 + len(values)].T
            kept += len(edges)
        offsets.append(first + kept)
        if stored.values is not None:
            bounds = [column * kept for column in range(len(values) + 1)] if len(values) else []
            chunks |= stored.values.write(span.number, values[:, :kept].ravel(), offsets=bounds)
    chunks |= stored.pairs.write(block, pairs[: offsets[-1]], offsets=offsets)
    if stored.weights is not None:
        chunks |= stored.weights.write(block, weights[: offsets[-1]], offsets=offsets)
    if stored.times is None:
        return Receipt(chunks=chunks, found=dict(found))
    chunks |= stored.times.write(block, times[: offsets[-1]], offsets=offsets)
    first_time = times.min(where=times != TIMELESS, initial=LARGEST_TIME)
    period = {"first_time": first_time, "last_time": times.max(initial=TIMELESS)}
    return Receipt(chunks=chunks, found={**found, **period})


def _edges_among(
    storing: Storing, relation: RawRelation, start: int, rows: NDArray[Any], found: Counter[str]
) -> NDArray[Any]:
    """Counts the other rows in `found`."""
    may_drop = storing.settings.unknown_endpoints == "drop"
    for may_have, mark, key in (
        (relation.has_empty_keys, NO_EDGE, "empty_keys"),
        (relation.has_later_rows, LATER_EDGE, "later_edges"),
    ):
        if may_have:
            is_edge = rows[:, 0] != mark
            rows = rows[is_edge]
            found[key] += len(is_edge) - len(rows)
    nodes = storing.graph.shape.nodes
    edges = known_nodes(relation.table, start, rows, nodes, may_drop, f" {DROP_ADVICE}")
    found["dropped"] += len(rows) - len(edges)
    return edges
