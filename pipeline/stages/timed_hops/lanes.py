"""Cuts the features into lanes, each of which one thread takes through the edges by itself.

A lane's columns decay alike, and few enough are in it that a node's state is two cache lines on a
large graph. The budget decides only how many lanes run at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import DIRECTIONS, Column
from pipeline.engine.arrays import ceil_div
from pipeline.kernels import timed as kernels
from pipeline.kernels.timed import Shape
from pipeline.sources.clock import Clock
from pipeline.stages.graph import Graph
from pipeline.stages.stored_csr import Direction
from pipeline.stages.timed_hops.columns import hop_half_lives

LEAST_WIDTH, MOST_WIDTH = 16, 128  # Of a node's state, in float64s.
KINDS = {
    "count": kernels.COUNT,
    "age": kernels.AGE,
    "sum": kernels.SUM,
    "mean": kernels.MEAN,
    "min": kernels.LEAST,
    "max": kernels.LARGEST,
    "last": kernels.LAST,
}
ONES = -1  # In place of one of ingest's features.


@dataclass(frozen=True)
class Lane:
    name: str
    places: Sequence[int]  # Of its columns among the features.
    columns: NDArray[Any]  # Of the type `kernels.COLUMN`.
    sources: dict[int, int]  # For each column that is a node's own, ingest's feature.
    values: Sequence[int]  # The columns of the edges that it reads.
    shape: Shape
    is_weighted: bool = True


class LaneCutter:
    def __init__(self, graph: Graph, clock: Clock, hops: int, direction: Direction) -> None:
        self._stored, self._clock, self._hops = graph.ingested, clock, hops
        self._direction = direction
        self._has_timeless = not all(each.is_timed for each in self._stored.relations)
        self._most_width = min(
            max(graph.geometry.chunk_bytes // 2 // graph.nodes, LEAST_WIDTH), MOST_WIDTH
        )
        starts = accumulate(self._stored.node_types.values() or [graph.nodes], initial=0)
        self._type_ranges = list(pairwise(starts))
        self._relations = {each.name: at for at, each in enumerate(self._stored.relations)}
        self._features = {name: at for at, name in enumerate(self._stored.feature_names)}

    def lanes(self, columns: Sequence[Column]) -> list[Lane]:
        half_lives, lanes = hop_half_lives(columns), list[Lane]()
        for half_life in dict.fromkeys(half_lives):
            alike = [place for place, its in enumerate(half_lives) if its == half_life]
            for places in self._groups(alike, columns, half_life):
                lane = self._lane([columns[place] for place in places], half_life, self._hops)
                lanes.append(replace(lane, name=f"lane{len(lanes)}", places=places))
        return lanes

    def degree(self) -> Lane:
        """Its hop 1 counts a node's edges."""
        lane = self._lane([Column(name="")], None, hops=1)
        return replace(lane, name="degree", is_weighted=False)

    def _groups(
        self, places: list[int], columns: Sequence[Column], half_life: float | None
    ) -> Iterator[list[int]]:
        group: list[int] = []
        for place in places:
            kinds = [_kind(columns[each]) for each in (*group, place)]
            if group and self._shape(kinds, half_life, self._hops).width > self._most_width:
                yield group
                group = []
            group.append(place)
        yield group

    def _shape(self, kinds: Sequence[int], half_life: float | None, hops: int) -> Shape:
        sums, size = 1 + sum(kernels.TOTALS_OF_KIND[kind] for kind in kinds), hops * len(kinds)
        has_timeless = self._has_timeless and half_life is None
        sent = sums + size * (1 + has_timeless)
        return Shape(
            width=sent + ceil_div(max(size, len(kinds)), 2),
            hops=hops,
            sums=sums,
            timeless=(sums + size) * has_timeless,
            sent=sent,
            rate=math.log(2) / (half_life * self._clock.unit) if half_life else 0.0,
            time_unit=self._clock.unit,
            to_source=self._direction != "in",
            to_target=self._direction != "out",
        )

    def _lane(self, columns: Sequence[Column], half_life: float | None, hops: int) -> Lane:
        described, sources = np.zeros(len(columns), kernels.COLUMN), dict[int, int]()
        totals, values = 1, list[int]()
        for place, (column, entry) in enumerate(zip(columns, described, strict=True)):
            history, kind = column.history, _kind(column)
            entry["kind"], entry["totals"], entry["relation"] = kind, totals, -1
            totals += kernels.TOTALS_OF_KIND[kind]
            if history is None or history.direction is None:
                sources[place] = self._features.get(history.of if history else column.name, ONES)
                continue
            relation = self._stored.relations[self._relations[history.of]]
            entry["relation"] = self._relations[history.of]
            end = DIRECTIONS.index(history.direction)
            entry["first_end"], entry["last_end"] = (0, 1) if column.of_both_ends else (end, end)
            entry["first_node"], entry["stop_node"] = self._type_ranges[relation.between[end]]
            entry["decays"], entry["fill"] = history.half_life is not None, column.fill or 0
            if history.value is not None:
                if (value := relation.values.index(history.value)) not in values:
                    values.append(value)
                entry["value"] = values.index(value)
            if column.curve:
                centre, one = column.curve.given
                entry["centre"], entry["unit"] = centre, one - centre
        shape = self._shape(described["kind"].tolist(), half_life, hops)
        return Lane("", [], described, sources, values, shape)


def _kind(column: Column) -> int:
    return KINDS.get(column.history.statistic, kernels.OWN) if column.history else kernels.OWN
