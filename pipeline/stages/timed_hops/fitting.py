"""Fits the half-lives, and the statistics' scales and directions, to the training period."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, unit, units
from pipeline.kernels.timed import add_gaps
from pipeline.stages.base import Context
from pipeline.stages.graph import Graph
from pipeline.stages.ingest import direction
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.statistics import BINS, CORE_SECONDS_PER_EDGE, Scale, measure
from pipeline.stages.ingested import Ingested
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.stored_rows import TimedRows
from pipeline.stages.stored_timeline import StoredTimeline
from pipeline.stages.timed_hops.columns import Scales, hop_half_lives
from pipeline.stages.timeline import Timeline

# The longest half-life is so many of a node's usual gaps. But it is from this share to all of the
# reach, which is the time from the training period's middle edge to its end.
LONGEST_GAPS, LEAST_REACH_SHARE = 8, 1 / 4
LEAST_RANGE = 16  # The longest half-life over the shortest.
REACH_WITH_NO_EDGES = 16  # Any would do, as there is then nothing to go by.
PACE_BYTES_PER_NODE = 56


@dataclass(frozen=True)
class Fitter:
    build: Build
    stored: Ingested
    rows: TimedRows
    timeline: StoredTimeline
    known_half_lives: list[float]  # From the setting or from --like.
    scale_units: dict[tuple[int, int], str]  # By the places of the relation and the column.
    doubtful: list[int]  # The places of the relations to search for cycles.

    @classmethod
    def of(cls, build: Build, graph: Graph, context: Context) -> "Fitter":
        stored, like = graph.ingested, context.like
        assert stored.timed_rows is not None
        setting = context.config.section("neighbor2seq", Neighbor2SeqSettings).half_lives
        known = hop_half_lives(like.columns) if like else []
        if setting != "auto":
            known = list(map(stored.timed_rows.clock.parse_duration, setting.split(",")))
            if None in known:
                raise InputError(
                    f"neighbor2seq.half_lives is {setting}, and the times are plain numbers. Give "
                    "the half-lives without a unit."
                )
        names = {
            (place, column): f"scale-{place}-{column}"
            for place, relation in enumerate(stored.relations)
            for column in range(len(relation.values) if relation.is_timed and not like else 0)
        }
        half_lives = sorted({*filter(None, known)})
        is_searched = not like and not context.config.section("ingest", IngestSettings).numbers_only
        doubtful = [
            place
            for place, relation in enumerate(stored.relations)
            if is_searched and relation.is_timed and direction.is_in_doubt(relation)
        ]
        timeline = graph.result(Timeline)
        return cls(build, stored, stored.timed_rows, timeline, half_lives, names, doubtful)

    def phase(self) -> Phase:
        work = [] if self.known_half_lives else [unit("pace", self._find_half_lives)]
        pace_bytes = PACE_BYTES_PER_NODE * self.stored.shape.predicted_nodes * len(work)
        work += [unit(name, partial(self._scale, *pair)) for pair, name in self.scale_units.items()]
        work += units("cycles", self.doubtful, self._search)
        sizes = self.stored.shape.nodes, self.timeline.edges
        fit_bytes = max(40 * BINS, direction.search_bytes(*sizes) if self.doubtful else 0)
        return Phase(
            "measuring the training period",
            work,
            Memory(pace_bytes, 2 * self.timeline.block_bytes(values=1) + fit_bytes),
            reads=self.timeline.arrays,
            guess={"half_lives": [1.0, 6.0, 30.0], "scale": asdict(Scale())},
            core_seconds=self.timeline.edges * len(work) * 2 * CORE_SECONDS_PER_EDGE,
        )

    @property
    def half_lives(self) -> list[float]:
        return self.known_half_lives or self.build.found("pace")["half_lives"]

    @property
    def scales(self) -> Scales:
        names = self.scale_units
        return {pair: Scale(**self.build.found(name)["scale"]) for pair, name in names.items()}

    @property
    def undirected(self) -> list[str]:
        relations = self.stored.relations
        return [each.name for each in relations if direction.counts_at_both_ends(each, self.build)]

    def _search(self, relation: int) -> Receipt:
        def pieces() -> Iterator[direction.Pairs]:
            for events, timed in self.timeline.before(self.rows.training_end):
                yield events.pairs[timed][events.relations[timed] == relation]

        return direction.search(self.stored.relations[relation], self.stored.shape.nodes, pieces)

    def _scale(self, relation: int, column: int) -> Receipt:
        def pieces() -> Iterator[NDArray[np.float64]]:
            for events, timed in self.timeline.before(self.rows.training_end, [column]):
                yield events.values[0, timed][events.relations[timed] == relation]

        return Receipt(found={"scale": asdict(measure(pieces))})

    def _find_half_lives(self) -> Receipt:
        """From the usual gap between a node's edges to a good part of the training period."""
        gaps, count, clock = np.zeros((self.stored.shape.predicted_nodes, 3)), 0, self.rows.clock
        for events, timed in self.timeline.before(self.rows.training_end):
            add_gaps(events.times[timed], events.pairs[timed], gaps)
            count += timed.stop - timed.start
        reach, usual_gap, has_gaps = REACH_WITH_NO_EDGES * clock.unit, math.inf, gaps[:, 1] > 1
        if count:
            middle = self.timeline.time_of(self.timeline.timeless_edges + count // 2)
            reach = self.rows.training_end - middle
        if has_gaps.any():
            usual_gap = math.exp(np.median(gaps[has_gaps, 2] / (gaps[has_gaps, 1] - 1)))
        longest = min(max(LONGEST_GAPS * usual_gap, LEAST_REACH_SHARE * reach), reach)
        shortest = min(usual_gap, longest / LEAST_RANGE)
        ladder = shortest, math.sqrt(shortest * longest), longest
        return Receipt(found={"half_lives": [clock.rounded(each / clock.unit) for each in ladder]})
