"""csr for timed rows: sorts the edges by time, and keeps every one.

Three passes: sample the times, to cut blocks of even size; sort each block of edges, and store it
with a segment for each of those blocks; merge each block's segments. A cut is a time and an edge's
number, so that even edges of one time are spread over blocks.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.history import TIMED_ROWS
from hopmill.wording import counted
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.sources.clock import TIMELESS
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.stored_csr import CsrSettings
from pipeline.stages.stored_edges import StoredEdges
from pipeline.stages.stored_timeline import (
    PAIRS,
    RELATIONS,
    TIMES,
    WEIGHTS,
    StoredTimeline,
    values_name,
)

SAMPLED_PER_BLOCK = 1024
GUESSED_EXCESS = 1.15  # Of the largest block over the usual one.
BYTES_PER_EDGE = 72  # Its time and its place in the order, and one field before and after.
CORE_SECONDS_PER_EDGE_SORTED, CORE_SECONDS_PER_EDGE_MERGED = 1.3e-7, 7e-8

Cut = tuple[float, int]
Arrays = dict[str, StoredArray]  # By field.


class Timeline(GraphStage[StoredTimeline]):
    name = "csr"
    settings_type = CsrSettings
    result_type = StoredTimeline
    depends_on = ("edges",)
    outputs = ("graph",)

    def identity_settings(self) -> dict[str, Any]:
        """The direction is the sweep's concern."""
        return {TIMED_ROWS: True, "store.chunk_bytes": int(self.context.config.store.chunk_bytes)}

    def plan(self, build: Build, graph: Graph) -> Phases[StoredTimeline]:
        given = _Fields(graph.ingested.stored_edges)
        inputs, layout = given.edges.arrays, given.edges.layout
        blocks = max(ceil_div(2 * layout.rows, layout.block_rows), 1)
        memory = Memory(work_bytes=BYTES_PER_EDGE * layout.block_rows)
        guess: dict[str, Any] = {"cuts": [(0.0, 0)] * (blocks - 1)}
        work = [unit("cut", partial(_cut, given, blocks))]
        yield Phase("sampling the times", work, memory, inputs, guess=guess)

        cuts, count = build.found("cut")["cuts"], len(given.spans)
        runs = {
            name: build.new_scratch(f"run-{name}", its, layout.rows)
            for name, its in given.layouts(count, layout.block_rows).items()
        }
        work = units("sort", range(count), partial(_sort, given, cuts, runs))
        yield Phase(
            "sorting by time",
            work,
            memory,
            inputs,
            [*runs.values()],
            is_last_to_read_inputs=True,
            guess={"sizes": [GUESSED_EXCESS * layout.rows / count / blocks] * blocks},
            core_seconds=layout.rows * CORE_SECONDS_PER_EDGE_SORTED,
        )

        sizes = np.sum([build.found(each.units[0])["sizes"] for each in work], axis=0).astype(int)
        merged = {
            name: build.new_array(name, its, layout.rows, row="edge")
            for name, its in given.layouts(len(sizes), int(sizes.max())).items()
        }
        work = units("merge", range(len(sizes)), partial(_merge, runs, merged))
        yield Phase(
            "merging",
            work,
            Memory(work_bytes=BYTES_PER_EDGE * int(sizes.max())),
            reads=[*runs.values()],
            writes=[*merged.values()],
            frees=[*runs.values()],
            guess={"last_time": 0.0, "timeless": 0},
            core_seconds=layout.rows * CORE_SECONDS_PER_EDGE_MERGED,
        )
        return StoredTimeline(
            build=build,
            edges=int(sizes.sum()),
            timeless_edges=build.total("timeless"),
            sizes=sizes.tolist(),
            last_times=[build.found(each.units[0])["last_time"] for each in work],
        )

    def describe(self, result: StoredTimeline) -> str:
        timeless = result.timeless_edges
        after = f", after {counted(timeless, 'edge')} with no time" if timeless else ""
        return f"{counted(result.edges - timeless, 'edge')} sorted by time{after}."


class _Fields:
    """Reads one field of a block of ingest's edges, so that a wide table takes no more memory."""

    def __init__(self, edges: StoredEdges) -> None:
        assert edges.times is not None
        self.edges = edges
        self.spans = [list(spans) for _, spans in groupby(edges.spans, lambda span: span.block)]
        self.read: dict[str, Callable[[int], NDArray[Any]]] = {
            TIMES: edges.times.read,
            PAIRS: edges.pairs.read,
            RELATIONS: self._relations,
        }
        if edges.weights is not None:
            self.read[WEIGHTS] = edges.weights.read
        timed = (each for each in edges.relations if each.is_timed)
        for column in range(max(len(each.values) for each in timed)):
            self.read[values_name(column)] = partial(self._values, column)

    def layouts(self, blocks: int, most_rows: int) -> dict[str, ArrayLayout]:
        dtypes = {PAIRS: self.edges.layout.dtype, RELATIONS: "uint8", WEIGHTS: "float32"}
        return {
            name: ArrayLayout.ragged(
                dtypes.get(name, "float64"), blocks, most_rows, 2 if name == PAIRS else None
            )
            for name in self.read
        }

    def _relations(self, block: int) -> NDArray[np.uint8]:
        numbers = np.array([span.relation for span in self.spans[block]], np.uint8)
        return numbers.repeat(np.diff(self.edges.pairs.offsets(block)))

    def _values(self, column: int, block: int) -> NDArray[np.float64]:
        offsets = self.edges.pairs.offsets(block)
        values = np.full(offsets[-1], np.nan)
        for span, (start, stop) in zip(self.spans[block], pairwise(offsets), strict=True):
            if column < len(self.edges.relations[span.relation].values):
                values[start:stop] = self.edges.read_values(span, column)
        return values


def _cut(given: _Fields, blocks: int) -> Receipt:
    layout, generator, sample = given.edges.layout, np.random.default_rng(0), list[Cut]()
    share = min(SAMPLED_PER_BLOCK * blocks / max(layout.rows, 1), 1)
    for block in range(len(given.spans)):
        times = given.read[TIMES](block)
        rows = generator.choice(len(times), round(share * len(times)), replace=False)
        sample += zip(
            times[rows].tolist(), (block * layout.block_rows + rows).tolist(), strict=True
        )
    sample.sort()
    # Rows that gave no edge leave fewer blocks. None is empty, as each starts with a sampled edge.
    step = max(round(share * layout.rows / blocks), 1)
    return Receipt(found={"cuts": sample[step::step][: blocks - 1]})


def _sort(given: _Fields, cuts: list[Cut], runs: Arrays, block: int) -> Receipt:
    times = given.read[TIMES](block)
    order = times.argsort(kind="stable")
    times, offsets, first = times[order], [0], block * given.edges.layout.block_rows
    for time, number in cuts:
        start, stop = times.searchsorted(time), times.searchsorted(time, side="right")
        offsets.append(int(start + order[start:stop].searchsorted(number - first)))
    offsets.append(len(times))
    chunks: dict[str, ChunkRecord] = {}
    for name, array in runs.items():
        values = times if name == TIMES else given.read[name](block).take(order, axis=0)
        chunks |= array.write(block, values, offsets=offsets)
    return Receipt(chunks=chunks, found={"sizes": np.diff(offsets)})


def _merge(runs: Arrays, merged: Arrays, block: int) -> Receipt:
    def gathered(name: str) -> NDArray[Any]:
        array = runs[name]
        return np.concatenate([array.read(at, segment=block) for at in range(array.layout.blocks)])

    times, chunks = gathered(TIMES), dict[str, ChunkRecord]()
    order = times.argsort(kind="stable")
    for name, array in merged.items():
        chunks |= array.write(block, (times if name == TIMES else gathered(name)).take(order, 0))
    found = {"last_time": times.max(initial=TIMELESS), "timeless": (times == TIMELESS).sum()}
    return Receipt(chunks=chunks, found=found)
