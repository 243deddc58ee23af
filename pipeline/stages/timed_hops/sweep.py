"""Takes each lane through the edges, and stores its part of every row.

The way is cut into steps, each a block of edges with the rows that it passes, or some of those. A
lane goes through a stretch of steps as one piece of work. If more follow, it then stores its state,
so that a kill loses only one stretch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.phases import Phase, Phases, Work
from pipeline.engine.shared import Workspace
from pipeline.kernels import timed as kernels
from pipeline.sources.clock import TIMELESS
from pipeline.stages import stored_rows
from pipeline.stages.graph import Graph
from pipeline.stages.stored_rows import read_range
from pipeline.stages.stored_timeline import StoredTimeline, count_timeless
from pipeline.stages.timed_hops.lanes import ONES, Lane

CORE_SECONDS_PER_EDGE, CORE_SECONDS_PER_EDGE_VALUE = 3e-8, 1e-8  # For each float64 of a state.
STATE_CHUNKS = 4  # The size of a checkpoint's files.


class Step(NamedTuple):
    block: int
    start: int  # Of its rows.
    stop: int
    begins_block: bool
    ends_block: bool  # Otherwise it ends with its last row.


def rows_passed(row_times: StoredArray, timeline: StoredTimeline) -> Receipt:
    """How many rows come before the last edge of each block, but for the last block."""
    ends = np.array(timeline.last_times[:-1])
    passed = sum(times.searchsorted(ends, side="right") for times in row_times.read_blocks())
    return Receipt(found={"passed": passed})


def cut_steps(passed: Sequence[int], rows: int, most_rows: int) -> list[Step]:
    """The edges after the last row are never read."""
    steps = []
    for block, (first, last) in enumerate(pairwise([0, *passed, rows])):
        for start in range(first, max(last, first + 1), most_rows) if first < rows else ():
            stop = min(start + most_rows, last)
            steps.append(Step(block, start, stop, start == first, stop == last and stop < rows))
    return steps


@dataclass(frozen=True)
class Sweep:
    build: Build
    graph: Graph
    timeline: StoredTimeline
    steps: Sequence[Step]

    def rows(self, lane: Lane) -> StoredArray:
        """A block for each step, with a segment for each hop."""
        size = (lane.shape.hops + 1) * len(lane.columns)
        layout = ArrayLayout.ragged("float32", len(self.steps), self.most_rows * size)
        return self.build.new_scratch(lane.name, layout, self.steps[-1].stop * size)

    def read(self, lane: Lane, step: int, hop: int) -> NDArray[np.float32]:
        return self.rows(lane).read(step, segment=hop).reshape(-1, len(lane.columns))

    @property
    def most_rows(self) -> int:
        return max(step.stop - step.start for step in self.steps)

    def phases(self, lanes: Sequence[Lane], budget: Budget, lost_seconds: float) -> Phases[None]:
        memory = Memory(work_bytes=max(map(self._work_bytes, lanes)))
        stretches = [(lane, self._stretches(lane, lost_seconds)) for lane in lanes]
        stretches = [(lane, its) for lane, its in stretches if its]
        size = max(len(stretches), 1)
        if any(len(its) > 1 for _, its in stretches):  # Few lanes' states are stored at a time.
            fitting = (n for n in range(budget.workers, 1, -1) if budget.allows(memory, n))
            size = next(fitting, 1) * budget.processes
        for first in range(0, len(stretches), size):
            group = stretches[first : first + size]
            for turn in range(max(len(its) for _, its in group)):
                due = [(lane, its[turn], its[turn + 1 :]) for lane, its in group if its[turn:]]
                yield self._phase(due, memory)
        left = [array for array in self.build.scratch_arrays if "-state" in array.name]
        yield Phase("tidying", [], Memory(), frees=left)

    def _phase(self, due: Sequence[tuple[Lane, range, Sequence[range]]], memory: Memory) -> Phase:
        """Each lane comes with its stretch, and with those that follow."""
        work, writes, used_up = [], [], []
        for lane, steps, later in due:
            loaded = [self._state(lane, steps.start)] if steps.start else []
            saved = [self._state(lane, steps.stop)] if later else []
            names = [*(_unit(lane, step) for step in steps), *(array.name for array in saved)]
            reads = loaded or [self.graph.features] * bool(lane.sources)
            work.append(Work(names, partial(self._run, lane, steps, bool(later)), reads))
            writes += [self.rows(lane), *saved]
            used_up += loaded
        row_arrays = map(self.graph.ingested.build.array, (stored_rows.NODES, stored_rows.TIMES))
        return Phase(
            "sweeping",
            work,
            memory,
            reads=[*self.timeline.arrays, *row_arrays],
            writes=writes,
            frees=used_up,
            core_seconds=sum(self._seconds(lane, step) for lane, steps, _ in due for step in steps),
        )

    def _stretches(self, lane: Lane, lost_seconds: float) -> list[range]:
        """From the last stored state before the first step that is lacking, to the last such."""
        lacking = {s for s in range(len(self.steps)) if _unit(lane, s) not in self.build.receipts}
        if not lacking:
            return []
        start = next((s for s in range(min(lacking), 0, -1) if self._has_state(lane, s)), 0)
        stretches, seconds, is_needed = [], 0.0, False
        for step in range(start, last := max(lacking)):
            seconds, is_needed = seconds + self._seconds(lane, step), is_needed or step in lacking
            if is_needed and seconds >= lost_seconds:
                stretches.append(range(start, step + 1))
                start, seconds, is_needed = step + 1, 0.0, False
        return [*stretches, range(start, last + 1)]

    def _state(self, lane: Lane, step: int) -> StoredArray:
        """As it is before this step."""
        size = (self.graph.nodes + 1) * lane.shape.width
        block_rows = STATE_CHUNKS * self.graph.geometry.chunk_bytes // 8
        layout = ArrayLayout(dtype="float64", rows=size, block_rows=block_rows)
        return self.build.new_scratch(f"{lane.name}-state{step}", layout)

    def _has_state(self, lane: Lane, step: int) -> bool:
        name = f"{lane.name}-state{step}"
        return name in self.build.receipts and not self._state(lane, step).absent_chunks()

    def _seconds(self, lane: Lane, step: int) -> float:
        block, start, stop, _, ends_block = self.steps[step]
        count = self.timeline.sizes[block] * ends_block + stop - start
        return count * (CORE_SECONDS_PER_EDGE + lane.shape.width * CORE_SECONDS_PER_EDGE_VALUE)

    def _work_bytes(self, lane: Lane) -> int:
        features, rows = self.graph.features, self.graph.ingested.build.array(stored_rows.TIMES)
        loading_bytes = 2 * features.layout.block_rows * features.layout.row_bytes
        step_bytes = self.timeline.block_bytes(len(lane.values)) + 32 * rows.layout.block_rows
        step_bytes += self.most_rows * (24 + 4 * (lane.shape.hops + 1) * len(lane.columns))
        state_bytes = 8 * (self.graph.nodes + 1) * lane.shape.width
        return state_bytes + max(loading_bytes + features.reader_bytes, step_bytes)

    def _run(self, lane: Lane, steps: range, is_saved: bool) -> list[Receipt]:
        state = aligned_empty((self.graph.nodes + 1) * lane.shape.width, np.float64)
        if steps.start:
            array = self._state(lane, steps.start)
            for block in range(array.layout.blocks):
                array.read(block, out=state[slice(*array.layout.bounds(block))])
        else:
            self._begin(lane, state)
        receipts = list(self._take_steps(lane, state, steps))
        if is_saved:
            array, chunks = self._state(lane, steps.stop), dict[str, ChunkRecord]()
            for block in range(array.layout.blocks):
                chunks |= array.write(block, state[slice(*array.layout.bounds(block))])
            receipts.append(Receipt(chunks=chunks))
        return receipts

    def _events(self, lane: Lane, block: int, space: Workspace) -> kernels.Events:
        events = self.timeline.read(block, lane.values, space)
        return events if lane.is_weighted else events._replace(weights=events.weights[:0])

    def _begin(self, lane: Lane, state: NDArray[np.float64]) -> None:
        """As it is after the timeless edges."""
        state[:], shape, sent = 0, lane.shape, state.view(np.float32)
        self._load_features(lane, sent.reshape(-1, 2 * shape.width)[:-1, 2 * shape.sent :])
        kernels.begin(state, sent, lane.columns, shape, TIMELESS)
        space = Workspace()
        for hop in (
            range(1, shape.hops + 1) if shape.timeless and self.timeline.timeless_edges else ()
        ):
            for block, last_time in enumerate(self.timeline.last_times):
                events = self._events(lane, block, space)
                stop = count_timeless(events)
                kernels.add_timeless(state, sent, len(lane.columns), shape, events, stop, hop)
                if last_time != TIMELESS:
                    break

    def _load_features(self, lane: Lane, out: NDArray[Any]) -> None:
        features, wanted = self.graph.features, dict[int, list[tuple[int, int]]]()
        for place, source in lane.sources.items():
            if source == ONES:
                out[:, place] = 1
            else:
                stored_lane, column = divmod(source, features.layout.row_shape[0])
                wanted.setdefault(stored_lane, []).append((place, column))
        for stored_lane, pairs in wanted.items():
            for block in range(features.layout.blocks):
                nodes = out[slice(*features.layout.bounds(block))]
                for rows, _, values in features.tiles(block, range(stored_lane, stored_lane + 1)):
                    for place, column in pairs:
                        nodes[rows, place] = values[:, column]

    def _take_steps(self, lane: Lane, state: NDArray[Any], steps: range) -> Iterator[Receipt]:
        stored, space, array = self.graph.ingested.build, Workspace(), self.rows(lane)
        row_nodes, row_times = stored.array(stored_rows.NODES), stored.array(stored_rows.TIMES)
        for number in steps:
            block, start, stop, begins_block, ends_block = self.steps[number]
            if begins_block or number == steps.start:
                events = self._events(lane, block, space)
                first = count_timeless(events)
                if not begins_block:
                    first = int(
                        events.times.searchsorted(read_range(row_times, start - 1, start)[0])
                    )
            nodes, times = read_range(row_nodes, start, stop), read_range(row_times, start, stop)
            last = len(events.times) if ends_block else int(events.times.searchsorted(times[-1]))
            out = np.empty((lane.shape.hops + 1, stop - start, len(lane.columns)), np.float32)
            sent = state.view(np.float32)
            kernels.sweep(
                state, sent, lane.columns, lane.shape, events, first, last, nodes, times, out
            )
            offsets, first = [hop * out[0].size for hop in range(len(out) + 1)], last
            yield Receipt(chunks=array.write(number, out.ravel(), offsets=offsets))


def _unit(lane: Lane, step: int) -> str:
    return f"{lane.name}-{step}"
