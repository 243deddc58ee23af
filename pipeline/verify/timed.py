"""Recomputes some timed rows from their definition, by following each row's walks back in time.

The walks multiply with every hop. So the rows with the fewest are followed furthest, and the others
are checked in their first hops.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Bundle
from hopmill.columns import DIRECTIONS
from hopmill.history import History
from pipeline.engine.budget import Memory
from pipeline.sources.clock import TIMELESS
from pipeline.stages import stored_rows
from pipeline.stages.graph import Graph
from pipeline.stages.ingest.encoding import Encoder
from pipeline.stages.timed_hops.columns import hop_half_lives
from pipeline.stages.timed_hops.files import LEAST_MASK
from pipeline.stages.timeline import Timeline

MOST_MOMENTS = 2000  # In each hop, of all the rows.
MOST_VALUES = 1 << 22  # Of the edges that are gathered for one hop.
TOLERANCE_PER_HOP = 1e-6  # Times the sum of the terms' sizes.
VALUE, SIZE = range(2)

Moment = tuple[int, float]  # A node at a time.
Floats = NDArray[np.float64]


class Edges(NamedTuple):
    """Of one node. One from the node to itself is listed for both its ends."""

    times: Floats
    ends: NDArray[Any]  # Which end the node is.
    others: NDArray[Any]
    relations: NDArray[Any]
    weights: Floats
    values: Floats  # (edges, columns)


def memory(graph: Graph) -> Memory:
    hops_held = 4
    block_bytes = 3 * graph.result(Timeline).block_bytes(_value_count(graph))
    work_bytes = max(block_bytes, graph.joined_features_bytes)
    return Memory(18 * graph.nodes + 8 * MOST_VALUES * (hops_held + 2), work_bytes)


def wrong_rows(
    bundle: Bundle, graph: Graph, rows: NDArray[np.int64]
) -> tuple[int, list[tuple[str, int]]]:
    """How many rows were checked, and the file and the row of each mismatch."""
    times = graph.ingested.build.array(stored_rows.TIMES)
    moments = {
        row: (int(bundle.array("node_index")[row]), stored_rows.read_range(times, row, row + 1)[0])
        for row in rows.tolist()
    }
    walks, wrong, last_hops = _Walks(bundle, graph), [], dict[int, int]()
    frontiers = {row: {moment} for row, moment in moments.items()}
    for hop in range(bundle.manifest.hops + 1):
        frontiers = walks.gather(frontiers)
        last_hops |= dict.fromkeys(frontiers, hop)
        frontiers = {row: walks.reached_from(its) for row, its in frontiers.items()}
    walks.load_features()

    for row, last_hop in last_hops.items():
        if bundle.array("degree")[row] != np.float32(len(walks.steps(moments[row]).times)):
            wrong.append(("degree.npy", row))
        for hop in range(last_hop + 1):
            exact = walks.hop(hop, moments[row])
            found = np.append(bundle.array(f"hop_{hop}")[row], bundle.array("hop_mass")[row, hop])
            is_wrong = ~(abs(found - exact[VALUE]) <= walks.allowed_errors(hop, exact))
            wrong += [(f"hop_{hop}.npy", row)] if is_wrong[:-1].any() else []
            wrong += [("hop_mass.npy", row)] if is_wrong[-1] else []
    return len(last_hops), wrong


def _value_count(graph: Graph) -> int:
    return max(len(each.values) for each in graph.ingested.relations if each.is_timed)


class _Walks:
    """Its vectors have the features, and last a column of ones."""

    def __init__(self, bundle: Bundle, graph: Graph) -> None:
        stored, self._graph, self._edges = graph.ingested, graph, dict[int, Edges]()
        assert stored.timed_rows is not None
        self._unit, self._columns = stored.timed_rows.clock.unit, bundle.manifest.columns or []
        self._encoder = Encoder([column for column in self._columns if column.history])
        self._half_lives = np.array([h or np.inf for h in (*hop_half_lives(self._columns), None)])
        self._ends = {"out": [0], "in": [1]}.get(bundle.manifest.settings["csr.direction"], [0, 1])
        self._type_ends = np.cumsum([*stored.node_types.values()] or [graph.nodes])
        self._relations = {each.name: (at, each) for at, each in enumerate(stored.relations)}
        names = bundle.manifest.feature_names
        self._masks = [*(names.index(c.mask or c.name) for c in self._columns), len(names)]
        self.hop: Callable[[int, Moment], Floats] = cache(self._hop)

    def gather(self, frontiers: dict[int, set[Moment]]) -> dict[int, set[Moment]]:
        """Reads the edges of as many rows' moments as is affordable, and returns those rows."""
        kept, moments, counts = {}, 0, self._counts
        room = MOST_VALUES // (len(Edges._fields) + _value_count(self._graph))
        is_new = np.zeros(self._graph.nodes, bool)
        for row in sorted(frontiers, key=lambda row: len(frontiers[row])):
            new = [
                n for n in {n for n, _ in frontiers[row]} if not is_new[n] and n not in self._edges
            ]
            if moments + len(frontiers[row]) <= MOST_MOMENTS and counts[new].sum() <= room:
                kept[row], is_new[new] = frontiers[row], True
                moments, room = moments + len(frontiers[row]), room - counts[new].sum()
        if is_new.any():
            nodes, *fields = map(np.concatenate, zip(*self._pieces(is_new), strict=True))
            order, wanted = nodes.argsort(kind="stable"), np.flatnonzero(is_new)
            for node, its in zip(wanted, np.split(order, counts[wanted].cumsum()), strict=False):
                self._edges[int(node)] = Edges(*(field[its] for field in fields))
        return kept

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        counts = np.zeros(self._graph.nodes, np.int64)
        for events, _ in self._graph.result(Timeline).before(np.inf):
            np.add.at(counts, events.pairs.ravel(), 1)
        return counts

    def _pieces(self, is_wanted: NDArray[np.bool_]) -> Iterator[tuple[NDArray[Any], ...]]:
        columns = range(_value_count(self._graph))
        for events, _ in self._graph.result(Timeline).before(np.inf, columns):
            edges, ends = np.nonzero(is_wanted[events.pairs])
            weights = events.weights[edges] if len(events.weights) else np.ones(len(edges))
            nodes, others = events.pairs[edges, ends], events.pairs[edges, 1 - ends]
            relations, values = events.relations[edges], events.values.T[edges]
            yield nodes, events.times[edges], ends, others, relations, weights, values

    def load_features(self) -> None:
        features, self._own = self._graph.features, dict[int, NDArray[Any]]()
        for block, nodes in groupby(sorted(self._edges), lambda n: n // features.layout.block_rows):
            values = features.read_joined(block)
            self._own |= {node: values[node % features.layout.block_rows].copy() for node in nodes}

    def steps(self, moment: Moment) -> Edges:
        """The edges by which walks reach it."""
        (node, time), edges = moment, self._edges[moment[0]]
        is_earlier = (edges.times < time) | (edges.times == TIMELESS)
        is_step = is_earlier & (edges.others != node) & np.isin(edges.ends, self._ends)
        return Edges(*(field[is_step] for field in edges))

    def reached_from(self, moments: Iterable[Moment]) -> set[Moment]:
        """Only some, if there are too many to follow."""
        found: set[Moment] = set()
        for steps in map(self.steps, moments):
            found.update(zip(steps.others.tolist(), steps.times.tolist(), strict=True))
            if len(found) > MOST_MOMENTS:
                break
        return found

    def allowed_errors(self, hop: int, exact: Floats) -> Floats:
        """The sweep drops what a faint mask marks."""
        masks = exact[SIZE][self._masks]
        share = np.where(masks < 4 * LEAST_MASK, 2, TOLERANCE_PER_HOP * (hop + 1))
        return np.asarray(share * exact[SIZE] + LEAST_MASK)

    def _hop(self, hop: int, moment: Moment) -> Floats:
        """(2, columns): the sums, and those of the terms' sizes."""
        if not hop:
            values = np.append(self._features(*moment), 1)
            # A mean of values on both sides of its centre has an error, however small it is.
            return np.array([values, abs(values) + TOLERANCE_PER_HOP])
        total, steps = np.zeros((2, len(self._half_lives))), self.steps(moment)
        for other, time, weight in zip(
            steps.others.tolist(), steps.times, steps.weights, strict=True
        ):
            decays = np.isinf(self._half_lives).astype(np.float64)
            if time != TIMELESS:
                decays = 0.5 ** ((moment[1] - time) / self._unit / self._half_lives)
            total += weight * decays * self.hop(hop - 1, (other, time))
        return total

    def _features(self, node: int, time: float) -> Floats:
        own, names = self._own[node], self._graph.ingested.feature_names
        added = [
            (column.history, column.of_both_ends) for column in self._columns if column.history
        ]
        values, is_had = np.zeros(len(added)), np.ones(len(added), bool)
        for place, (history, of_both_ends) in enumerate(added):
            if history.direction is None:
                values[place] = own[names.index(history.of)]
                continue
            end, (_, relation) = DIRECTIONS.index(history.direction), self._relations[history.of]
            is_had[place] = self._type_ends.searchsorted(node, "right") == relation.between[end]
            if is_had[place]:
                ends = [0, 1] if of_both_ends else [end]
                values[place] = self._statistic(history, ends, self._edges[node], time)
        return np.append(own, self._encoder.encode(values[None])[0][0] * is_had)

    def _statistic(self, history: History, ends: list[int], edges: Edges, time: float) -> float:
        number, relation = self._relations[history.of]
        is_counted = (edges.relations == number) & np.isin(edges.ends, ends) & (edges.times < time)
        ages, half_life = (time - edges.times[is_counted]) / self._unit, history.half_life or np.inf
        if history.value is None:
            if history.statistic == "count":
                return float((0.5 ** (ages / half_life)).sum())
            return float(ages.min()) if len(ages) else np.nan
        values = edges.values[is_counted, relation.values.index(history.value)]
        ages, values = ages[~np.isnan(values)], values[~np.isnan(values)]
        if history.statistic == "sum" or not len(values):
            return float(values.sum()) if history.statistic == "sum" else np.nan
        if history.statistic in ("min", "max"):
            return float(values.min() if history.statistic == "min" else values.max())
        if history.statistic == "last":
            return float(values[ages == ages.min()].mean())
        return float(np.average(values, weights=0.5 ** ((ages - ages.min()) / half_life)))
