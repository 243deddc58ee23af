"""csr: sorts the edges into blocks of rows, without repeats or self loops. Weights add up.

Three passes: count the entries by row, to cut row blocks of even size; group each block of edges by
row block, in memory or else on the disk; sort each row block's share of all of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.wording import counted
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import HUGE_PAGE_BYTES
from pipeline.engine.phases import Phase, Phases, Work, unit, units
from pipeline.engine.records import fingerprint
from pipeline.engine.shared import Workspace
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.geometry import Geometry
from pipeline.stages.graph import Graph, arrays_of
from pipeline.stages.grouping import MAX_BINS, Bins, Grouped, Grouper, HeldEntries, StoredEntries
from pipeline.stages.sorting import SortedBlocks
from pipeline.stages.stored_csr import CsrSettings, Direction, StoredCsr, configured_direction
from pipeline.stages.timeline import Timeline
from pipeline.stages.views import View

EDGE_BLOCKS_PER_COUNT = 8
CORE_SECONDS_PER_ENTRY_GROUPED, CORE_SECONDS_PER_ENTRY_SORTED = 5e-9, 15e-9
CORE_SECONDS_PER_WEIGHT_SORTED = 15e-9
MOST_ROUNDS = 4  # Reading the edges more often costs more than storing their entries.
BUCKETS, BUCKET_WEIGHTS = "buckets", "bucket_weights"


class Csr(GraphStage[StoredCsr]):
    name = "csr"
    settings_type = CsrSettings
    result_type = StoredCsr
    depends_on = ("edges",)
    outputs = ("graph",)
    takes_timed_rows = True

    @classmethod
    def on(cls, view: View, context: Context) -> GraphStage[Any]:
        return (Timeline if context.config.has_timed_rows else cls)(view, context)

    @classmethod
    def view_for(cls, wanted: View) -> View:
        return wanted

    @property
    def direction(self) -> Direction:
        return "undirected" if self.view.undirected else configured_direction(self.context.config)

    def identity_settings(self) -> dict[str, Any]:
        # A report lists the settings of every build, so the second CSR's has a name of its own.
        name = View(undirected=self.view.undirected).build_name(self.name)
        chunk_bytes = int(self.context.config.store.chunk_bytes)
        return {f"{name}.direction": self.direction, "store.chunk_bytes": chunk_bytes}

    def output_fingerprints(self, result: StoredCsr) -> dict[str, str]:
        """Without the names, so that a change of direction leaves the partition valid."""
        made = result.build.record.identity
        return {"graph": fingerprint([made.inputs, made.format_version, *made.settings.values()])}

    def plan(self, build: Build, graph: Graph) -> Phases[StoredCsr]:
        geometry, edges = graph.geometry, graph.ingested.edges
        bins = Bins.of(graph.nodes, self.direction)
        edge_blocks = edges.layout.blocks
        edge_memory = Memory(work_bytes=_edge_block_bytes(edges, is_weighted=False))

        shares = ceil_div(edge_blocks, EDGE_BLOCKS_PER_COUNT)
        layout = ArrayLayout.ragged("int64", shares, bins.count)
        counts = build.new_scratch("counts", layout, shares * bins.count)
        work = units("count", range(shares), partial(_count, bins, edges, counts))
        yield Phase("counting", work, edge_memory, reads=_inputs(graph), writes=[counts])

        usual, worst = _guess_cuts(geometry, bins)
        work = [unit("cut", partial(_cut, geometry, bins, counts))]
        yield Phase("cutting", work, edge_memory, reads=[counts], guess=usual, worst_guess=worst)
        sorter = _Sorter(build, graph, bins, **build.found("cut"))
        if size := self._round_size(build, sorter):
            yield from sorter.in_memory(size)
        else:
            yield from sorter.by_way_of_the_disk()

        indices, entries = sorter.out.indices, sorter.entries
        entry_starts = list(accumulate(indices.block_sizes(), initial=0))
        return StoredCsr(
            build=build,
            direction=self.direction,
            entries=entry_starts[-1],
            self_loops=max(sum(edges.block_sizes()) - entries // bins.entries_per_edge, 0),
            repeated_edges=(entries - entry_starts[-1]) // bins.entries_per_edge,
            max_degree=max(build.all_found("max_degree")),
            row_starts=sorter.out.row_starts.tolist(),
            entry_starts=entry_starts,
        )

    def _round_size(self, build: Build, sorter: "_Sorter") -> int | None:
        """How many row blocks to group in memory at a time. None if the disk is the better place.

        Each round reads all the edges, and a kill loses its grouping.
        """
        budget, lost_seconds = self.context.budget, self.context.config.store.lost_seconds
        is_quick = sorter.grouping_seconds / budget.workers < lost_seconds
        if BUCKETS in build.record.arrays or budget.processes > 1 or not is_quick:
            return None
        sizes = (ceil_div(sorter.blocks, rounds) for rounds in range(1, MOST_ROUNDS + 1))
        fitting = (n for n in sizes if budget.allows(sorter.held_memory(n), budget.workers))
        return next(fitting, None)

    def describe(self, result: StoredCsr) -> str:
        weighted = "weighted " if result.is_weighted else ""
        entries = counted(result.entries, f"{weighted}entry", f"{weighted}entries")
        return (
            f"{entries}, direction {result.direction}, largest degree {result.max_degree:,}; "
            f"{counted(result.repeated_edges, 'repeated edge')} merged, "
            f"{counted(result.self_loops, 'self loop')} removed."
        )


class _Sorter:
    """Plans the last two passes, once the row blocks have been cut."""

    def __init__(
        self,
        build: Build,
        graph: Graph,
        bins: Bins,
        first_bins: list[int],
        entries: int,
        largest: int,
    ) -> None:
        self._build, self._graph, self._edges = build, graph, graph.ingested.edges
        self._grouper = Grouper(bins, np.array(first_bins), self._edges, graph.ingested.weights)
        self._largest, self._is_weighted = largest, graph.ingested.is_weighted
        row_starts = np.minimum(np.array(first_bins) << bins.bits, graph.nodes)
        self.blocks, self.entries = len(first_bins) - 1, entries
        self.grouping_seconds = entries * CORE_SECONDS_PER_ENTRY_GROUPED

        geometry, most_rows = graph.geometry, int(np.diff(row_starts).max())

        def new(name: str, dtype: str, most: int, expected_rows: int) -> StoredArray:
            layout = ArrayLayout.ragged(dtype, self.blocks, most)
            return build.new_array(name, layout, expected_rows)

        indptr = new("indptr", "int64", most_rows + 1, graph.nodes)
        indices = new("indices", geometry.index_dtype, largest, entries)
        self.out = SortedBlocks(row_starts, indptr, indices)
        self._sort_bytes = largest * (8 + geometry.index_bytes) + geometry.csr_block_rows * 16
        if self._is_weighted:
            weights = new("weights", "float32", largest, entries)
            sums = new("row_sums", "float64", most_rows, graph.nodes)
            self.out = replace(self.out, weighted=(weights, sums))
            # The weights, and a spare copy of them and of the entries.
            self._sort_bytes += largest * (4 + 4 + 8) + geometry.csr_block_rows * 8
        self._group_bytes = _edge_block_bytes(self._edges, self._is_weighted)
        self._left = [b for b in range(self.blocks) if f"sort-{b}" not in build.receipts]

    def held_memory(self, blocks: int) -> Memory:
        value_bytes = [np.dtype(each).itemsize for each in self._grouper.dtypes]
        held_bytes = sum(value_bytes) * min(self.entries, blocks * self._largest)
        held_bytes += len(value_bytes) * self._edges.layout.blocks * HUGE_PAGE_BYTES
        return Memory(held_bytes, max(self._sort_bytes, self._group_bytes))

    def in_memory(self, round_size: int) -> Phases[None]:
        def one_round(blocks: Sequence[int]) -> Iterator[Phase]:
            held, memory = HeldEntries(self._grouper, blocks), self.held_memory(len(blocks))
            work = [Work([], partial(held.fill, b)) for b in range(self._edges.layout.blocks)]
            yield self._grouping(work, memory)
            yield self._sorting(blocks, held, memory)

        firsts = range(0, len(self._left), round_size)
        rounds = [partial(one_round, self._left[first:][:round_size]) for first in firsts]
        yield Phase("sorting", [], Memory(), chains=rounds)

    def by_way_of_the_disk(self) -> Phases[None]:
        edges, buckets = self._edges.layout, []
        for name, dtype in zip((BUCKETS, BUCKET_WEIGHTS), self._grouper.dtypes, strict=False):
            layout = ArrayLayout.ragged(dtype, edges.blocks, 2 * edges.block_rows)
            buckets.append(self._build.new_scratch(name, layout, self.entries))
        stored = StoredEntries(self._grouper, buckets)
        work = units("group", range(edges.blocks), stored.fill) if self._left else []
        phase = self._grouping(work, Memory(work_bytes=self._group_bytes))
        yield replace(phase, writes=buckets, is_last_to_read_inputs=True)
        phase = self._sorting(range(self.blocks), stored, Memory(work_bytes=self._sort_bytes))
        yield replace(phase, reads=buckets, frees=buckets)

    def _grouping(self, work: Sequence[Work], memory: Memory) -> Phase:
        reads = _inputs(self._graph)
        return Phase("grouping", work, memory, reads, core_seconds=self.grouping_seconds)

    def _sorting(self, blocks: Sequence[int], grouped: Grouped, memory: Memory) -> Phase:
        sort, geometry = partial(self.out.sort, Workspace(), grouped), self._graph.geometry
        seconds = CORE_SECONDS_PER_ENTRY_SORTED + self._is_weighted * CORE_SECONDS_PER_WEIGHT_SORTED
        return Phase(
            "sorting",
            units("sort", blocks, sort),
            memory,
            writes=self.out.arrays,
            guess={"max_degree": geometry.usual_max_degree},
            worst_guess={"max_degree": min(geometry.shape.nodes, geometry.shape.edges)},
            core_seconds=self.entries * len(blocks) / self.blocks * seconds,
        )


def _inputs(graph: Graph) -> list[StoredArray]:
    """The edges, and all that is freed with them, so that one repair brings back the whole."""
    return arrays_of(graph.ingested.build, "edges")


def _edge_block_bytes(edges: StoredArray, is_weighted: bool) -> int:
    """A block, its entries, any weights of both, and the counts of the bins."""
    edge_bytes = edges.layout.row_bytes + 16 + 12 * is_weighted
    return edges.layout.block_rows * edge_bytes + 32 * MAX_BINS


def _count(bins: Bins, edges: StoredArray, counts: StoredArray, share: int) -> Receipt:
    blocks, space = range(edges.layout.blocks)[share * EDGE_BLOCKS_PER_COUNT :], Workspace()
    found = [bins.entries(edges.read(b, space=space)) for b in blocks[:EDGE_BLOCKS_PER_COUNT]]
    return Receipt(chunks=counts.write(share, np.sum(found, axis=0)))


def _cut(geometry: Geometry, bins: Bins, counts: StoredArray) -> Receipt:
    bin_entries = sum(counts.read_blocks(), np.zeros(bins.count, np.int64))
    most_bins = ceil_div(geometry.csr_block_rows, 1 << bins.bits)
    cuts = cut_blocks(bin_entries, geometry.csr_block_entries, most_bins)
    entries, largest = int(bin_entries.sum()), int(np.add.reduceat(bin_entries, cuts[:-1]).max())
    return Receipt(found={"first_bins": cuts, "entries": entries, "largest": largest})


def cut_blocks(bin_entries: NDArray[np.int64], most_entries: int, most_bins: int) -> list[int]:
    """The first bin of each block, and the end. Only a block of one bin may be over-full."""
    starts, cuts = np.concatenate([[0], bin_entries.cumsum()]), [0]
    while (first := cuts[-1]) < len(bin_entries):
        fits = int(np.searchsorted(starts, starts[first] + most_entries, side="right")) - 1
        cuts.append(max(min(fits, first + most_bins), first + 1))
    return cuts


def _guess_cuts(geometry: Geometry, bins: Bins) -> tuple[dict[str, Any], dict[str, Any]]:
    """Even blocks, with every edge distinct. At worst, one node is joined to all the others."""
    nodes, entries = geometry.shape.nodes, geometry.shape.edges * bins.entries_per_edge
    most_entries = geometry.csr_block_entries
    blocks = max(ceil_div(entries, most_entries), ceil_div(nodes, geometry.csr_block_rows))
    cuts = np.linspace(0, bins.count, min(blocks, bins.count) + 1).astype(int).tolist()
    usual = {"first_bins": cuts, "entries": entries, "largest": min(most_entries, entries)}
    return usual, {"largest": min(most_entries + 2 * nodes, entries)}
