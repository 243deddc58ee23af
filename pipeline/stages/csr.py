"""csr: sorts the edges into blocks of rows, without repeats or self loops.

Three passes, none of which holds more than a block: count the entries by row, to cut row blocks of
even size; group each block of edges by row block; sort each row block's share of all of those.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit, units
from pipeline.engine.records import fingerprint
from pipeline.engine.shared import Workspace
from pipeline.kernels import csr as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.base import GraphStage
from pipeline.stages.geometry import Geometry
from pipeline.stages.graph import Graph
from pipeline.stages.stored_csr import CsrSettings, Direction, StoredCsr, configured_direction
from pipeline.stages.views import View

MAX_BINS = 1 << 16  # Counts of this many bins of rows stay in cache.
EDGE_BLOCKS_PER_COUNT = 8
CORE_SECONDS_PER_ENTRY_SORTED = 20e-9


class Csr(GraphStage[StoredCsr]):
    name = "csr"
    settings_type = CsrSettings
    result_type = StoredCsr
    depends_on = ("edges",)
    outputs = ("graph",)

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
        bins = _Bins.of(graph.nodes, self.direction)
        edge_blocks = edges.layout.blocks
        block_bytes = edges.layout.block_rows * (edges.layout.row_bytes + 16)
        edge_memory = Memory(work_bytes=block_bytes + 32 * MAX_BINS)

        shares = ceil_div(edge_blocks, EDGE_BLOCKS_PER_COUNT)
        layout = ArrayLayout.ragged("int64", shares, bins.count)
        counts = build.new_scratch("counts", layout, shares * bins.count)
        work = units("count", range(shares), partial(_count, bins, edges, counts))
        yield Phase("counting", work, edge_memory, reads=[edges], writes=[counts])

        usual, worst = _guess_cuts(geometry, bins)
        work = [unit("cut", partial(_cut, geometry, bins, counts))]
        yield Phase("cutting", work, edge_memory, reads=[counts], guess=usual, worst_guess=worst)
        cut = build.found("cut")
        first_bins, entries, largest = np.array(cut["first_bins"]), cut["entries"], cut["largest"]
        row_starts = np.minimum(first_bins << bins.bits, graph.nodes)
        blocks = len(row_starts) - 1

        layout = ArrayLayout.ragged("int64", edge_blocks, 2 * edges.layout.block_rows)
        buckets = build.new_scratch("buckets", layout, entries)
        group = partial(_group, bins, first_bins, edges, buckets, Workspace())
        yield Phase(
            "grouping",
            units("group", range(edge_blocks), group),
            edge_memory,
            reads=[edges],
            writes=[buckets],
            is_last_to_read_inputs=True,
        )

        layout = ArrayLayout.ragged("int64", blocks, int(np.diff(row_starts).max()) + 1)
        indptr = build.new_array("indptr", layout, graph.nodes)
        layout = ArrayLayout.ragged(geometry.index_dtype, blocks, largest)
        indices = build.new_array("indices", layout, entries)
        sort = partial(_sort, row_starts, buckets, indptr, indices, Workspace())
        yield Phase(
            "sorting",
            units("sort", range(blocks), sort),
            Memory(work_bytes=largest * (8 + geometry.index_bytes) + geometry.csr_block_rows * 16),
            reads=[buckets],
            writes=[indptr, indices],
            frees=[buckets],
            guess={"max_degree": geometry.usual_max_degree},
            worst_guess={"max_degree": min(graph.nodes, geometry.shape.edges)},
            core_seconds=entries * CORE_SECONDS_PER_ENTRY_SORTED,
        )

        entry_starts = list(accumulate(indices.block_sizes(), initial=0))
        return StoredCsr(
            build=build,
            direction=self.direction,
            entries=entry_starts[-1],
            self_loops=build.total("self_loops"),
            repeated_edges=(entries - entry_starts[-1]) // bins.entries_per_edge,
            max_degree=max(build.all_found("max_degree")),
            row_starts=row_starts.tolist(),
            entry_starts=entry_starts,
        )

    def describe(self, result: StoredCsr) -> str:
        return (
            f"{result.entries:,} entries, direction {result.direction}, largest degree "
            f"{result.max_degree:,}; {result.repeated_edges:,} repeated edges merged, "
            f"{result.self_loops:,} self loops removed."
        )


@dataclass(frozen=True)
class _Bins:
    """Consecutive rows, 2^bits to a bin. Blocks are cut only between bins."""

    out: bool  # An edge is an entry in its source's row.
    into: bool  # An edge is an entry in its target's row.
    bits: int
    count: int

    @classmethod
    def of(cls, nodes: int, direction: Direction) -> "_Bins":
        bits = (ceil_div(nodes, MAX_BINS) - 1).bit_length()
        return cls(direction != "in", direction != "out", bits, ceil_div(nodes, 1 << bits))

    @property
    def entries_per_edge(self) -> int:
        return self.out + self.into

    def entries(self, edges: Indices) -> NDArray[np.int64]:
        counts = np.zeros(self.count, np.int64)
        kernels.count_entries(edges, self.out, self.into, self.bits, counts)
        return counts


def _count(bins: _Bins, edges: StoredArray, counts: StoredArray, share: int) -> Receipt:
    blocks, space = range(edges.layout.blocks)[share * EDGE_BLOCKS_PER_COUNT :], Workspace()
    found = [bins.entries(edges.read(b, space=space)) for b in blocks[:EDGE_BLOCKS_PER_COUNT]]
    return Receipt(chunks=counts.write(share, np.sum(found, axis=0)))


def _cut(geometry: Geometry, bins: _Bins, counts: StoredArray) -> Receipt:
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


def _guess_cuts(geometry: Geometry, bins: _Bins) -> tuple[dict[str, Any], dict[str, Any]]:
    """Even blocks, with every edge distinct. At worst, one node is joined to all the others."""
    nodes, entries = geometry.shape.nodes, geometry.shape.edges * bins.entries_per_edge
    most_entries = geometry.csr_block_entries
    blocks = max(ceil_div(entries, most_entries), ceil_div(nodes, geometry.csr_block_rows))
    cuts = np.linspace(0, bins.count, min(blocks, bins.count) + 1).astype(int).tolist()
    usual = {"first_bins": cuts, "entries": entries, "largest": min(most_entries, entries)}
    return usual, {"largest": min(most_entries + 2 * nodes, entries)}


def _group(
    bins: _Bins,
    first_bins: NDArray[np.int64],
    edges: StoredArray,
    buckets: StoredArray,
    space: Workspace,
    block: int,
) -> Receipt:
    """Writes one chunk, with a segment for each row block."""
    pairs = edges.read(block, space=space)
    offsets = np.concatenate([[0], bins.entries(pairs).cumsum()])[first_bins]
    block_of_bin = np.repeat(np.arange(len(first_bins) - 1, dtype=np.int32), np.diff(first_bins))
    entries = space.empty("entries", (offsets[-1],), np.int64, buckets.layout.block_rows)
    first_rows = first_bins << bins.bits
    kernels.scatter_entries(
        pairs, bins.out, bins.into, bins.bits, block_of_bin, first_rows, offsets.copy(), entries
    )
    return Receipt(
        chunks=buckets.write(block, entries, offsets=offsets.tolist()),
        found={"self_loops": len(pairs) - len(entries) // bins.entries_per_edge},
    )


def _sort(
    row_starts: NDArray[np.int64],
    buckets: StoredArray,
    indptr: StoredArray,
    indices: StoredArray,
    space: Workspace,
    block: int,
) -> Receipt:
    chunks = range(buckets.layout.blocks)
    sizes = (buckets.offsets(chunk)[block + 1] - buckets.offsets(chunk)[block] for chunk in chunks)
    ends = list(accumulate(sizes, initial=0))
    entries = space.empty("entries", (ends[-1],), np.int64, indices.layout.block_rows)
    for chunk in chunks:
        buckets.read(chunk, segment=block, out=entries[ends[chunk] : ends[chunk + 1]])
    entries.sort()
    offsets = np.zeros(row_starts[block + 1] - row_starts[block] + 1, np.int64)
    columns = space.empty("columns", entries.shape, indices.layout.dtype, indices.layout.block_rows)
    kernels.compress_entries(entries, offsets, columns)
    return Receipt(
        chunks=indptr.write(block, offsets) | indices.write(block, columns[: offsets[-1]]),
        found={"max_degree": int(np.diff(offsets).max())},
    )
