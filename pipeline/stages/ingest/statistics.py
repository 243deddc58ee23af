"""Each node's statistics of its rows in each relation, which become features.

They are put on a logarithmic scale, whose unit is measured on the edges of the training graph. A
curve that was fitted to the statistics themselves would know of edges to the other nodes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import DIRECTIONS, ENCODE, Column, Curve, count_name, statistic_names
from hopmill.errors import InputError
from pipeline.engine.arrays import ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.engine.shared import Shared
from pipeline.kernels.statistics import KNOWN, LARGEST, LEAST, NO_TOTALS, ROWS, SUM, add_to_totals
from pipeline.stages.ingest import direction
from pipeline.stages.ingest.encoding import ENCODING_BYTES_PER_VALUE, Encoder
from pipeline.stages.ingest.parts import Draft, Part
from pipeline.stages.ingest.storing import Storing

# Values are counted by the first bits of their float32 form, which fix them to one part in 2,048.
DROPPED_BITS = 12
BINS = 1 << (32 - DROPPED_BITS)
MOST_PASSES = 4
LEAST_UNIT_SHARE = 1e-6  # Of the large values. What is less may be left over from rounding.
MOST_OFFSET_SPREADS = 20  # Values that lie further from zero than this are centred.
CORE_SECONDS_PER_EDGE, CORE_SECONDS_PER_VALUE = 1.5e-8, 3e-8

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Scale:
    """Of a column of an edge table."""

    median: float = 0.0
    centre: float = 0.0
    unit: float = 1.0  # Values nearer than this to the centre are spaced evenly.

    @property
    def curve(self) -> Curve:
        return logarithmic(self.centre, self.unit)

    @property
    def sum_curve(self) -> Curve:
        return logarithmic(0, abs(self.centre) or self.unit)


def logarithmic(centre: float, unit: float) -> Curve:
    return Curve(kind="logarithmic", given=[centre, centre + unit], encoded=[0, math.asinh(1)])


def measure(pieces: Callable[[], Iterator[Values]]) -> Scale:
    """The same in whatever order the values come."""
    centre = 0.0
    for _ in range(MOST_PASSES):
        values, counts = _histogram(pieces(), centre)
        if not values.any():
            return Scale(centre, 0.0, abs(centre) or 1.0)
        low, median, high = _quantiles(values, counts, 0.1, 0.5, 0.9)
        if abs(median) <= MOST_OFFSET_SPREADS * (high - low):
            break
        # The bins are too wide for such values, so they are counted again around their median.
        centre, median = centre + median, 0.0
    if centre and low == high:  # Most are one value, such as a usual price, which is no offset.
        return Scale(centre, 0.0, abs(centre))
    small, large = _quantiles(abs(values[values != 0]), counts[values != 0], 0.25, 0.9)
    return Scale(centre + median, centre, max(small, LEAST_UNIT_SHARE * large, math.ulp(centre)))


def _histogram(pieces: Iterator[Values], centre: float) -> tuple[Values, NDArray[np.int64]]:
    counts, largest = np.zeros(BINS, np.int64), np.finfo(np.float32).max
    for values in pieces:
        bits = (
            (values[~np.isnan(values)] - centre)
            .clip(-largest, largest)
            .astype(np.float32)
            .view(np.uint32)
        )
        np.add.at(counts, bits >> DROPPED_BITS, 1)
    used = np.flatnonzero(counts)
    return (used << DROPPED_BITS).astype(np.uint32).view(np.float32).astype(np.float64), counts[
        used
    ]


def _quantiles(values: Values, counts: NDArray[np.int64], *shares: float) -> list[float]:
    return [*map(float, np.quantile(values, shares, weights=counts, method="inverted_cdf"))]


class Statistics:
    def __init__(self, storing: Storing) -> None:
        self._storing, self._edges, self._build = storing, storing.edges, storing.build
        self._is_fitted = Shared(storing.fitted_nodes, 0, storing.graph.shape.nodes)
        self.columns: list[Column] = []
        self.parts: list[Part] = []

    def phases(self, held_bytes: int) -> Phases[None]:
        relations, edges = self._edges.relations, self._edges
        counted = [(at, each) for at, each in enumerate(relations) if each.has_statistics]
        if not counted:
            return
        span_bytes = edges.span_rows * (3 * edges.layout.row_bytes + 40)
        values = [(at, column) for at, each in counted for column in range(len(each.values))]
        scales = yield from self._scales(values, held_bytes, span_bytes)
        yield from self._directions([at for at, _ in counted], held_bytes, span_bytes)

        work, seconds = [], 0.0
        for (at, relation), end in product(counted, (1, 0)):
            for column in range(max(len(relation.values), 1)):
                columns = self._columns(at, end, column, scales.get((at, column), Scale()))
                name, nodes = f"statistics-{at}-{end}-{column}", self._nodes(at, end)
                draft = self._storing.draft(name, nodes, len(columns), "float32")
                work.append(unit(name, partial(self._add_up, at, end, column, columns, draft)))
                self.columns += columns
                self.parts.append(Part(draft, [each.name for each in columns], nodes))
                seconds += relation.rows * (1 + columns[0].of_both_ends) * CORE_SECONDS_PER_EDGE
                seconds += len(nodes) * len(columns) * CORE_SECONDS_PER_VALUE

        most_nodes = max(len(part.nodes) for part in self.parts)
        block_rows = min(self._storing.geometry.features.block_rows, most_nodes)
        work_bytes = len(NO_TOTALS) * (8 * most_nodes + ENCODING_BYTES_PER_VALUE * block_rows)
        memory = Memory(held_bytes, work_bytes + span_bytes)
        yield Phase(
            "adding up the edges", work, memory, edges.arrays, self.scratch, core_seconds=seconds
        )

    @property
    def scratch(self) -> list[StoredArray]:
        return [array for part in self.parts for array in part.scratch]

    def _nodes(self, relation: int, end: int) -> range:
        graph = self._storing.graph
        return graph.type_ranges[graph.relations[relation].between[end]]

    def _scales(
        self, values: Sequence[tuple[int, int]], held_bytes: int, span_bytes: int
    ) -> Phases[dict[tuple[int, int], Scale]]:
        """By the places of the relation and the column."""
        if self._takes_the_runs:
            return {}
        names = {pair: "scale-{}-{}".format(*pair) for pair in values}
        work = [unit(name, partial(self._measure, *pair)) for pair, name in names.items()]
        memory = Memory(held_bytes + 2 * self._storing.graph.shape.nodes, span_bytes + 40 * BINS)
        rows = sum(self._edges.relations[at].rows for at, _ in values)
        yield Phase(
            "measuring the edges",
            work,
            memory,
            self._edges.arrays,
            guess=asdict(Scale()),
            core_seconds=rows * CORE_SECONDS_PER_EDGE,
        )
        return {pair: Scale(**self._build.found(name)) for pair, name in names.items()}

    def _directions(self, places: Sequence[int], held_bytes: int, span_bytes: int) -> Phases[None]:
        edges, nodes = self._edges, self._storing.graph.shape.nodes
        doubtful = [at for at in places if direction.is_in_doubt(edges.relations[at])]
        if self._takes_the_runs or not doubtful:
            return

        def search(at: int) -> Receipt:
            spans = list(edges.spans_of(at))
            return direction.search(
                edges.relations[at], nodes, lambda: map(edges.read_pairs, spans)
            )

        rows = sum(edges.relations[at].rows for at in doubtful)
        yield Phase(
            "looking for cycles",
            units("cycles", doubtful, search),
            Memory(held_bytes, span_bytes + direction.search_bytes(nodes, rows)),
            edges.arrays,
            core_seconds=rows * direction.CORE_SECONDS_PER_EDGE,
        )

    @property
    def _takes_the_runs(self) -> bool:
        like = self._storing.like
        return like is not None and (like.settings[ENCODE] or not self._storing.settings.encode)

    def _measure(self, relation: int, column: int) -> Receipt:
        def pieces() -> Iterator[NDArray[np.float64]]:
            is_fitted = self._is_fitted.get()
            for span in self._edges.spans_of(relation):
                sources, targets = self._edges.read_pairs(span).T
                yield self._edges.read_values(span, column)[is_fitted[sources] & is_fitted[targets]]

        return Receipt(found=asdict(measure(pieces)))

    def _columns(self, relation: int, end: int, column: int, scale: Scale) -> list[Column]:
        """Those of one of the relation's values. The count of rows goes with the first."""
        storing, edges = self._storing, self._edges.relations[relation]
        curves: dict[str, Curve] = {}
        if not column:
            curves[count_name(edges.name, DIRECTIONS[end])] = logarithmic(0, 1)
        if edges.values:
            total, *others = statistic_names(edges.name, DIRECTIONS[end], edges.values[column])
            curves[total] = scale.sum_curve
            curves |= dict.fromkeys(others, scale.curve)
        mask = storing.mask_of(edges.between[end])
        both = direction.counts_at_both_ends(edges, self._build)
        columns = [
            Column(name=n, fill=scale.median, curve=c, mask=mask, of_edges=True, of_both_ends=both)
            for n, c in curves.items()
        ]
        if self._takes_the_runs:
            columns = [storing.columns_of_run[each.name] for each in columns]
        plain = {} if storing.settings.encode else {"curve": None}
        return [each.model_copy(update=plain) for each in columns]

    def _add_up(
        self, relation: int, end: int, column: int, columns: list[Column], draft: Draft
    ) -> Receipt:
        has_values, nodes = bool(self._edges.relations[relation].values), draft.nodes
        totals = np.tile(NO_TOTALS, (len(nodes), 1))
        for span in self._edges.spans_of(relation):
            pairs = self._edges.read_pairs(span)
            values = self._edges.read_values(span, column) if has_values else np.zeros(len(pairs))
            for each in (0, 1) if columns[0].of_both_ends else [end]:
                add_to_totals(pairs[:, each] - nodes.start, values, totals)

        encoder, chunks = Encoder(columns), dict[str, ChunkRecord]()
        for block in draft.blocks:
            its = totals[slice(*draft.rows(block))]
            with np.errstate(invalid="ignore", over="ignore"):
                usual = its[:, SUM] / its[:, KNOWN], its[:, LEAST], its[:, LARGEST]
                statistics = [its[:, SUM], *np.where(its[:, KNOWN], usual, np.nan)] * has_values
                statistics = [its[:, ROWS]] * (not column) + statistics
                encoded = encoder.encode(np.column_stack(statistics))[0].astype(np.float32)
            if not (is_finite := np.isfinite(encoded).all(axis=0)).all():
                raise InputError(
                    f"The feature {columns[int(is_finite.argmin())].name!r} is too large for "
                    "float32. List its column under `ignore` in dataset.yaml, or scale it down."
                )
            chunks |= draft.write(block, encoded)
        return Receipt(chunks=chunks)
