"""csr: sorts the edges into blocks of rows, without repeats or self loops.

Three passes, none of which holds more than a block: count the entries by row, to cut row blocks of
even size; group each block of edges by row block; sort each row block's share of all of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hopmill.settings import Settings
from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.engine.workspace import Workspace
from pipeline.kernels import csr as kernels
from pipeline.kernels.csr import Indices
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.writing import ingested_shape

MAX_BINS = 1 << 16  # Counts of this many bins of rows stay in cache.
EDGE_BLOCKS_PER_COUNT = 8
CORE_SECONDS_PER_ENTRY = 45e-9


class CsrSettings(Settings):
    direction: Literal["undirected", "in", "out"]


class Csr(GraphStage):
    name = "csr"
    section = "csr"
    results = ("indptr", "indices")
    format_version = 1
    settings_type = CsrSettings
    settings: CsrSettings

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = effective_settings(context)

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return {"the edges": inputs["ingest"].outcome.outputs["edges"]}

    def estimate(self, done: Inputs) -> Estimate:
        geometry = self.geometry(self.context.shape)
        nodes, edges = geometry.shape.nodes, geometry.shape.edges
        entries = most_entries(geometry, self.settings)
        block_entries = min(geometry.csr_block_entries, entries)
        csr_bytes = entries * geometry.index_bytes + nodes * 8
        edge_bytes = edges * geometry.edges.row_bytes
        # Freed edges come back first, and are freed again before the CSR is written.
        back_bytes = edge_bytes * ("ingest" in done and "edges" in done["ingest"].record.freed)
        is_freed = edge_bytes > self.store_settings.keep_bytes and self._is_last_reader_of_edges()
        final_bytes = csr_bytes + back_bytes - is_freed * edge_bytes
        blocks = geometry.expected_csr_blocks(entries)
        return Estimate(
            units=_units(geometry, blocks),
            files=2 * _units(geometry, blocks) + blocks,
            memory=[_group_memory(geometry), _sort_memory(geometry, block_entries)],
            worst_memory=[_sort_memory(geometry, min(block_entries + 2 * nodes, entries))],
            peak_disk_bytes=entries * 8 + max(final_bytes, back_bytes),
            final_disk_bytes=final_bytes,
            result_bytes=csr_bytes,
            scratch_bytes=entries * 8 + edge_bytes,
            core_seconds=entries * CORE_SECONDS_PER_ENTRY,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        ingest = inputs["ingest"]
        geometry = self.geometry(ingested_shape(ingest))
        nodes, edges = geometry.shape.nodes, ingest.array("edges")
        direction = self.settings.direction
        bin_bits = (ceil_div(nodes, MAX_BINS) - 1).bit_length()
        binning = _Binning(
            direction != "in", direction != "out", bin_bits, ceil_div(nodes, 1 << bin_bits)
        )
        edge_blocks = range(edges.layout.blocks)
        counted = [
            edge_blocks[first:][:EDGE_BLOCKS_PER_COUNT]
            for first in edge_blocks[::EDGE_BLOCKS_PER_COUNT]
        ]

        build.declare({"counts": ArrayLayout.ragged("int64", len(counted), binning.bins)})
        counts = build.array("counts")
        if not build.record.units_total:
            expected = geometry.expected_csr_blocks(most_entries(geometry, self.settings))
            build.expect_units(_units(geometry, expected))
        tasks = [
            Task.single(f"count-{index}", _count, binning, edges, blocks, counts, index)
            for index, blocks in enumerate(counted)
        ]
        yield Phase("counting", tasks, _group_memory(geometry), [edges])

        bin_entries = sum(counts.read_blocks(), np.zeros(binning.bins, np.int64))
        first_bins = cut_blocks(
            bin_entries,
            geometry.csr_block_entries,
            ceil_div(geometry.csr_block_rows, 1 << bin_bits),
        )
        row_starts = np.minimum(first_bins << bin_bits, nodes)
        blocks = range(len(row_starts) - 1)
        largest = int(np.add.reduceat(bin_entries, first_bins[:-1]).max())
        sort_memory = _sort_memory(geometry, largest)
        self.context.budget.workers_for(sort_memory)  # A hub too large for the budget stops us now.
        most_rows = int(np.diff(row_starts).max())
        build.declare(
            {
                "buckets": ArrayLayout.ragged(
                    "int64", len(edge_blocks), 2 * edges.layout.block_rows
                ),
                "indptr": ArrayLayout.ragged("int64", len(blocks), most_rows + 1),
                "indices": ArrayLayout.ragged(geometry.index_dtype, len(blocks), largest),
            }
        )
        build.expect_units(_units(geometry, len(blocks)))
        buckets, indptr, indices = map(build.array, ("buckets", "indptr", "indices"))
        space = Workspace()
        tasks = [
            Task.single(f"group-{block}", _group, binning, first_bins, edges, buckets, block, space)
            for block in edge_blocks
        ]
        yield Phase("grouping", tasks, _group_memory(geometry), [edges])
        self.tidy(build, inputs)

        space = Workspace()
        tasks = [
            Task.single(f"sort-{block}", _sort, row_starts, buckets, indptr, indices, block, space)
            for block in blocks
        ]
        yield Phase("sorting", tasks, sort_memory, [buckets])
        build.free(["buckets"])

        entry_starts = list(accumulate((indices.offsets(block)[-1] for block in blocks), initial=0))
        identity = build.record.identity  # Less its stage's name: see UndirectedCsr.
        entries_per_edge = binning.out + binning.into
        return Outcome(
            outputs={
                "graph": fingerprint(
                    [identity.inputs, identity.format_version, *identity.settings.values()]
                )
            },
            facts={
                "direction": direction,
                "entries": entry_starts[-1],
                "self_loops": build.total("self_loops"),
                "repeated_edges": (int(bin_entries.sum()) - entry_starts[-1]) // entries_per_edge,
                "max_degree": max(build.receipts[f"sort-{b}"].result["max_degree"] for b in blocks),
                "row_starts": row_starts.tolist(),
                "entry_starts": entry_starts,
            },
        )

    def tidy(self, build: Build, inputs: Inputs) -> None:
        # Once the raw files are gone, the ingested edges are the only copy.
        if self.context.dataset.source is not None and self._is_last_reader_of_edges():
            self.free_unless_small(inputs["ingest"], ["edges"])

    def _is_last_reader_of_edges(self) -> bool:
        needs = self.context.config.needs
        partitions = any(
            "partition" in (name, *needs.get(name, ())) for name in self.context.wanted
        )
        return self.settings.direction == "undirected" or not partitions

    def describe(self, facts: Mapping[str, Any]) -> str:
        return (
            f"{facts['entries']:,} entries, direction {facts['direction']}, largest degree "
            f"{facts['max_degree']:,}; {facts['repeated_edges']:,} repeated edges merged, "
            f"{facts['self_loops']:,} self loops removed."
        )


def effective_settings(context: Context) -> CsrSettings:
    """When each stored edge stands for both directions, all three directions are one."""
    settings = context.config.section("csr", CsrSettings)
    if context.config.section("ingest", IngestSettings).undirected_edges:
        return CsrSettings(direction="undirected")
    return settings


def most_entries(geometry: Geometry, settings: CsrSettings) -> int:
    return geometry.shape.edges * (2 if settings.direction == "undirected" else 1)


def cut_blocks(
    bin_entries: NDArray[np.int64], most_entries: int, most_bins: int
) -> NDArray[np.int64]:
    """The first bin of each block, and the end. Only a block of one bin may be over-full."""
    starts = np.concatenate([[0], bin_entries.cumsum()])
    cuts = [0]
    while (first := cuts[-1]) < len(bin_entries):
        fits = int(np.searchsorted(starts, starts[first] + most_entries, side="right")) - 1
        cuts.append(max(min(fits, first + most_bins), first + 1))
    return np.array(cuts, np.int64)


def _units(geometry: Geometry, row_blocks: int) -> int:
    edge_blocks = geometry.edges.blocks
    return ceil_div(edge_blocks, EDGE_BLOCKS_PER_COUNT) + edge_blocks + row_blocks


def _group_memory(geometry: Geometry) -> Memory:
    edges = geometry.edges
    return Memory(task_bytes=edges.block_rows * (edges.row_bytes + 16) + 32 * MAX_BINS)


def _sort_memory(geometry: Geometry, entries: int) -> Memory:
    return Memory(task_bytes=entries * (8 + geometry.index_bytes) + geometry.csr_block_rows * 16)


@dataclass(frozen=True)
class _Binning:
    out: bool  # An edge is an entry in its source's row.
    into: bool  # An edge is an entry in its target's row.
    bits: int
    bins: int

    def count(self, edges: Indices) -> NDArray[np.int64]:
        counts = np.zeros(self.bins, np.int64)
        kernels.count_entries(edges, self.out, self.into, self.bits, counts)
        return counts


def _count(
    unit: str, binning: _Binning, edges: StoredArray, blocks: range, counts: StoredArray, index: int
) -> Receipt:
    space = Workspace()
    total = np.sum([binning.count(edges.read(block, space=space)) for block in blocks], axis=0)
    return Receipt(unit=unit, chunks=counts.write(index, total))


def _group(
    unit: str,
    binning: _Binning,
    first_bins: NDArray[np.int64],
    edges: StoredArray,
    buckets: StoredArray,
    block: int,
    space: Workspace,
) -> Receipt:
    """One chunk, with a segment for each row block."""
    pairs = edges.read(block, space=space)
    offsets = np.concatenate([[0], binning.count(pairs).cumsum()])[first_bins]
    block_of_bin = np.repeat(np.arange(len(first_bins) - 1, dtype=np.int32), np.diff(first_bins))
    entries = space.empty("entries", (offsets[-1],), np.int64, buckets.layout.block_rows)
    kernels.scatter_entries(
        pairs,
        binning.out,
        binning.into,
        binning.bits,
        block_of_bin,
        first_bins << binning.bits,
        offsets.copy(),
        entries,
    )
    self_loops = len(pairs) - len(entries) // (binning.out + binning.into)
    chunks = buckets.write(block, entries, offsets=offsets.tolist())
    return Receipt(unit=unit, chunks=chunks, result={"self_loops": self_loops})


def _sort(
    unit: str,
    row_starts: NDArray[np.int64],
    buckets: StoredArray,
    indptr: StoredArray,
    indices: StoredArray,
    block: int,
    space: Workspace,
) -> Receipt:
    runs = range(buckets.layout.blocks)
    sizes = (buckets.offsets(run)[block + 1] - buckets.offsets(run)[block] for run in runs)
    ends = list(accumulate(sizes, initial=0))
    entries = space.empty("entries", (ends[-1],), np.int64, indices.layout.block_rows)
    for run in runs:
        buckets.read(run, segment=block, out=entries[ends[run] : ends[run + 1]])
    entries.sort()
    offsets = np.zeros(row_starts[block + 1] - row_starts[block] + 1, np.int64)
    columns = space.empty("columns", entries.shape, indices.layout.dtype, indices.layout.block_rows)
    kernels.compress_entries(entries, offsets, columns)
    return Receipt(
        unit=unit,
        chunks=indptr.write(block, offsets) | indices.write(block, columns[: offsets[-1]]),
        result={"max_degree": int(np.diff(offsets).max())},
    )
