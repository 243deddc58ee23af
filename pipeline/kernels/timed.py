"""The sweep: goes through the edges in the order of their times, with running sums for each node.

    Z_0(u, T) = u's own features, and statistics of its edges before T
    Z_l(u, T) = the sum, over u's edges (u, v, t) with t < T, of w(T - t) Z_(l-1)(v, t)

A node's state is one row of float64 for a few columns, which all decay at one rate:

    its time | the statistics' totals | Z_1 .. Z_L | their timeless parts | Z_0 .. Z_(L-1), as sent

The sums are as of the node's time, that of its last edge. When a later edge reaches it, they are
decayed to the new time, and copied to the last part as float32. Every edge of that time reads that
copy, and so none sees another, however many there are and wherever a block ends.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels import inlined, kernel
from pipeline.kernels.prefetch import LINE_BYTES, prefetch

# The kinds of column. A mean's totals are the mean and its weight, so that it cannot underflow.
OWN, COUNT, AGE, SUM, MEAN, LEAST, LARGEST, LAST = range(8)
TOTALS_OF_KIND = (0, 1, 1, 1, 2, 1, 1, 2)
COLUMN = np.dtype(
    [
        ("kind", "i4"),
        ("totals", "i4"),  # Where they start in a node's state.
        ("relation", "i4"),
        ("first_end", "i4"),  # Of an edge: 0 if it counts for its source, and 1 for its target.
        ("last_end", "i4"),
        ("value", "i4"),  # Its row among the values.
        ("decays", "i4"),  # Whether the totals do. The hops always do, at the lane's rate.
        ("first_node", "i8"),  # Only one type of node has the statistic.
        ("stop_node", "i8"),
        ("fill", "f8"),
        ("centre", "f8"),
        ("unit", "f8"),  # Of its logarithmic curve, or 0 for none.
    ]
)
MOST_LOGARITHM = 30.0
EDGES_AHEAD = 8

Floats = NDArray[np.float64]


class Shape(NamedTuple):
    """Of a lane's state. Places count float64s from the start of a node's row."""

    width: int
    hops: int
    sums: int
    timeless: int  # 0 if every relation has times, or if the lane decays.
    sent: int
    rate: float  # w(d) = exp(-rate d)
    time_unit: float  # Of an age.
    to_source: bool  # Whether an edge's source gets its target's sums.
    to_target: bool


class Events(NamedTuple):
    """Edges in the order of their times."""

    times: Floats
    pairs: NDArray[Any]
    relations: NDArray[np.uint8]
    weights: NDArray[np.float32]  # Empty if all are 1.
    values: Floats  # (columns, edges), with NaN where there is none.


@inlined
def _fetch(state: Floats, node: int, width: int) -> None:
    for place in range(0, width, LINE_BYTES // 8):
        prefetch(state, node * width + place)
    prefetch(state, node * width + width - 1)  # A row need not start where a line does.


@inlined
def _encoded(column: Any, value: float) -> float:
    if math.isnan(value):
        value = column.fill
    if column.unit == 0:
        return value
    units = (value - column.centre) / column.unit
    # The inverse hyperbolic sine. The library's takes twice as long, for digits that float32 drops.
    size = math.log(abs(units) + math.sqrt(units * units + 1))
    return math.copysign(min(size, MOST_LOGARITHM), units)


@inlined
def _advance(
    state: Floats, sent: NDArray[Any], columns: Any, shape: Shape, at: int, node: int, time: float
) -> None:
    """Bring the state at `at`, which is this node's, to a later time."""
    count, copy = len(columns), 2 * (at + shape.sent)
    decay = math.exp(shape.rate * (state[at] - time)) if shape.rate else 1.0
    state[at] = time
    for place in range(count):
        column = columns[place]
        kind, totals = column.kind, at + column.totals
        if kind == OWN or not column.first_node <= node < column.stop_node:
            continue
        if kind == LAST:  # It is the mean of the values of one time.
            state[totals + 1] = 0
        elif column.decays:
            state[totals + (kind == MEAN)] *= decay
        value = (time - state[totals]) / shape.time_unit if kind == AGE else state[totals]
        sent[copy + place] = _encoded(column, value)
    for place in range(shape.hops * count):
        state[at + shape.sums + place] *= decay
    for place in range((shape.hops - 1) * count):
        sent[copy + count + place] = _hop(state, shape, at, place)


@inlined
def _hop(state: Floats, shape: Shape, at: int, place: int) -> float:
    timeless = state[at + shape.timeless + place] if shape.timeless else 0.0
    return float(state[at + shape.sums + place] + timeless)


@inlined
def _count_in(state: Floats, kind: int, totals: int, value: float) -> None:
    if math.isnan(value):
        pass
    elif kind == SUM:
        state[totals] += value
    elif kind == LEAST:
        state[totals] = state[totals] if state[totals] < value else value
    elif kind == LARGEST:
        state[totals] = state[totals] if state[totals] > value else value
    else:
        state[totals + 1] += 1
        weight, mean = state[totals + 1], state[totals]
        state[totals] = value if weight == 1 else mean + (value - mean) / weight


@kernel
def begin(state: Floats, sent: NDArray[Any], columns: Any, shape: Shape, time: float) -> None:
    """`state` has zeros, but for the nodes' own features. `sent` is the same memory as float32."""
    for node in range(len(state) // shape.width):
        at = node * shape.width
        state[at] = time
        for place in range(len(columns)):
            kind = columns[place].kind
            if kind != OWN and kind != COUNT and kind != SUM:
                state[at + columns[place].totals] = np.nan
        _advance(state, sent, columns, shape, at, node, time)


@kernel
def add_timeless(
    state: Floats, sent: NDArray[Any], count: int, shape: Shape, events: Events, stop: int, hop: int
) -> None:
    """Add the first `stop` edges to the timeless part of this hop, for `count` columns."""
    pairs, weights, first = events.pairs, events.weights, shape.timeless + (hop - 1) * count
    for edge in range(stop):
        weight = np.float64(weights[edge]) if len(weights) else 1.0
        for end in range(2):
            at, other = pairs[edge, end] * shape.width, pairs[edge, 1 - end] * shape.width
            if at != other and (shape.to_target if end else shape.to_source):
                for place in range(count):
                    if hop == 1:
                        value = np.float64(sent[2 * (other + shape.sent) + place])
                    else:
                        value = state[other + first - count + place]
                    state[at + first + place] += weight * value


@kernel
def sweep(
    state: Floats,
    sent: NDArray[Any],
    columns: Any,
    shape: Shape,
    events: Events,
    start: int,
    stop: int,
    row_nodes: NDArray[Any],
    row_times: Floats,
    out: NDArray[np.float32],
) -> None:
    """Take in the edges `start` to `stop`, and write each row before the first edge of its time.

    out: (hops + 1, rows, columns). The state's last row is no node's: rows are worked out there,
    so that one row cannot change another by rounding.
    """
    times, pairs, relations, weights, values = events
    count, width, row = len(columns), shape.width, 0
    spare = len(state) - width
    for edge in range(start, stop + 1):
        time = times[edge] if edge < stop else np.inf
        while row < len(row_times) and row_times[row] <= time:
            _fetch(state, row_nodes[min(row + EDGES_AHEAD, len(row_nodes) - 1)], width)
            node = int(row_nodes[row])
            for place in range(shape.sent):
                state[spare + place] = state[node * width + place]
            for place in range(count):
                sent[2 * (spare + shape.sent) + place] = sent[
                    2 * (node * width + shape.sent) + place
                ]
            _advance(state, sent, columns, shape, spare, node, row_times[row])
            for place in range(count):
                out[0, row, place] = sent[2 * (spare + shape.sent) + place]
                for hop in range(shape.hops):
                    out[hop + 1, row, place] = _hop(state, shape, spare, hop * count + place)
            row += 1
        if edge == stop:
            break

        for end in range(2):
            _fetch(state, pairs[min(edge + EDGES_AHEAD, stop - 1), end], width)
            node = int(pairs[edge, end])
            if state[node * width] != time:
                _advance(state, sent, columns, shape, node * width, node, time)
        weight = np.float64(weights[edge]) if len(weights) else 1.0
        for end in range(2):
            at, other = pairs[edge, end] * width, pairs[edge, 1 - end] * width
            if at != other and (shape.to_target if end else shape.to_source):
                for place in range(shape.hops * count):
                    state[at + shape.sums + place] += (
                        weight * sent[2 * (other + shape.sent) + place]
                    )
        for place in range(count):
            column = columns[place]
            if column.relation != relations[edge]:
                continue
            for end in range(column.first_end, column.last_end + 1):
                kind, totals = column.kind, pairs[edge, end] * width + column.totals
                if kind == COUNT:
                    state[totals] += 1
                elif kind == AGE:
                    state[totals] = time
                else:
                    _count_in(state, kind, totals, values[column.value, edge])


@kernel
def add_gaps(times: Floats, pairs: NDArray[Any], gaps: Floats) -> None:
    """gaps: (nodes, 3), each node's last time, its count of times, and its sum of log gaps."""
    for edge in range(len(times)):
        for end in range(2):
            prefetch(gaps, pairs[min(edge + EDGES_AHEAD, len(times) - 1), end] * 3)
            node, time = pairs[edge, end], times[edge]
            if node < len(gaps) and (gaps[node, 1] == 0 or gaps[node, 0] != time):
                if gaps[node, 1]:
                    gaps[node, 2] += math.log(time - gaps[node, 0])
                gaps[node, 0] = time
                gaps[node, 1] += 1
