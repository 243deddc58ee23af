"""The edges as ingest stores them: relation after relation, with any weights, times and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, StoredArray, floor_power_of_two
from pipeline.engine.builds import Build
from pipeline.sources.base import Relation

EDGES, WEIGHTS, VALUES, TIMES = "edges", "weights", "edge-values", "edge-times"
LEAST_SPAN_VALUES = 1 << 20  # Or a small, wide table would be cut into a great many.


class Span(NamedTuple):
    """Some rows of one relation. They are a segment of a block of edges, and a block of values."""

    number: int
    relation: int
    start: int  # In the relation's table.
    stop: int
    block: int
    segment: int


@dataclass(frozen=True)
class StoredEdges:
    build: Build
    layout: ArrayLayout
    relations: Sequence[Relation]
    is_weighted: bool

    @cached_property
    def pairs(self) -> StoredArray:
        return self.build.new_scratch(EDGES, self.layout)

    @cached_property
    def weights(self) -> StoredArray | None:
        return self._beside_pairs(WEIGHTS, "float32") if self.is_weighted else None

    @cached_property
    def times(self) -> StoredArray | None:
        is_timed = any(each.is_timed for each in self.relations)
        return self._beside_pairs(TIMES, "float64") if is_timed else None

    @cached_property
    def values(self) -> StoredArray | None:
        """Each span's columns, one after another, with a segment for each."""
        if not self.most_values:
            return None
        layout = ArrayLayout.ragged("float64", len(self.spans), self.span_rows * self.most_values)
        expected = sum(each.rows * len(each.values) for each in self.relations)
        return self.build.new_scratch(VALUES, layout, expected)

    @property
    def arrays(self) -> list[StoredArray]:
        arrays = self.pairs, self.weights, self.times, self.values
        return [each for each in arrays if each is not None]

    @property
    def span_rows(self) -> int:
        """At most. The more columns there are, the fewer rows are read at a time."""
        columns = 2 + self.most_values if self.most_values else 1
        most_values = max(self.layout.block_rows, LEAST_SPAN_VALUES)
        return min(floor_power_of_two(most_values / columns), self.layout.block_rows)

    @property
    def span_bytes(self) -> int:
        """Of what `read_rows` gives."""
        extra = self.most_values + self.is_weighted
        return self.span_rows * (8 * (2 + extra) if extra else self.layout.row_bytes)

    @cached_property
    def spans(self) -> list[Span]:
        spans, first, step = list[Span](), 0, self.span_rows
        for place, relation in enumerate(self.relations):
            # One with no rows has a span too, which checks that its table has none.
            cuts = [0, *range(step - first % step, relation.rows, step), relation.rows]
            for start, stop in pairwise(cuts):
                block = max(
                    min((first + start) // self.layout.block_rows, self.layout.blocks - 1), 0
                )
                segment = spans[-1].segment + 1 if spans and spans[-1].block == block else 0
                spans.append(Span(len(spans), place, start, stop, block, segment))
            first += relation.rows
        return spans

    def spans_of(self, relation: int) -> Iterator[Span]:
        return (span for span in self.spans if span.relation == relation)

    def read_pairs(self, span: Span) -> NDArray[Any]:
        return self.pairs.read(span.block, segment=span.segment)

    def read_values(self, span: Span, column: int) -> NDArray[np.float64]:
        assert self.values is not None
        return self.values.read(span.number, segment=column)

    def read_rows(self, span: Span) -> NDArray[Any]:
        """As a relation's table has them: source, target, values, and last any weight."""
        columns = range(len(self.relations[span.relation].values))
        extra = [self.read_values(span, column) for column in columns]
        if self.weights is not None:
            extra.append(self.weights.read(span.block, segment=span.segment))
        return np.column_stack([self.read_pairs(span), *extra]) if extra else self.read_pairs(span)

    def _beside_pairs(self, name: str, dtype: str) -> StoredArray:
        layout = self.layout.model_copy(update={"dtype": dtype, "columns": None})
        return self.build.new_scratch(name, layout)

    @property
    def most_values(self) -> int:
        return max(len(each.values) for each in self.relations)
