from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from hopmill.errors import InputError
from hopmill.settings import Settings
from hopmill.wording import counted
from pipeline import metis
from pipeline.engine.arrays import ArrayLayout
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.engine.records import fingerprint
from pipeline.kernels.csr import Indices
from pipeline.kernels.labels import Labels, relabel
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.partition.labelling import Found, Labelling, count_labels, part_dtype
from pipeline.stages.partition.multilevel import multilevel
from pipeline.stages.stored_csr import StoredCsr, UnweightedResult

DEFAULT_PARTS = 100
MIN_DEFAULT_PART_NODES = 20
MAX_PARTS = 20_000
MAX_METIS_SIZE = 1_500_000  # Nodes plus edges, up to which `auto` chooses METIS alone.


class PartitionSettings(Settings):
    parts: int | None = Field(
        ge=1,
        le=MAX_PARTS,
        description="The number of parts to divide the graph into. `auto` is 100, or one for every "
        "20 nodes if that is fewer.",
    )
    method: Literal["auto", "metis", "multilevel"] = Field(
        description="How to partition the graph. `metis` holds all of it in memory, and "
        "`multilevel` only a few numbers per node. `auto` uses metis up to 1.5M nodes plus edges."
    )
    seed: int = Field(ge=0, lt=2**30, description="The random seed of the partition.")

    @field_validator("parts", mode="before")
    @classmethod
    def _auto(cls, parts: object) -> object:
        if isinstance(parts, str) and parts != "auto" and not parts.isdigit():
            raise ValueError("it must be auto or a whole number")
        return None if parts == "auto" else parts


class Parts(UnweightedResult, frozen=True):
    method: Literal["metis", "multilevel"]
    parts: int  # Those that have members.
    empty_parts: int
    cut_edges: int
    cut: float  # Their share of all edges.
    balance: float  # The largest part's size over the mean.

    @property
    def parts_asked(self) -> int:
        return self.parts + self.empty_parts

    def read(self) -> Indices:
        """Each node's part."""
        return self.build.array("part").read(0)


class Partition(GraphStage[Parts]):
    name = "partition"
    settings_type = PartitionSettings
    settings: PartitionSettings
    result_type = Parts
    depends_on = ("graph",)
    reads_undirected = True
    outputs = ("parts",)

    def identity_settings(self) -> dict[str, Any]:
        return super().identity_settings() | {"partition.parts": self.settings.parts or "auto"}

    def check_can_run(self) -> None:
        metis.check_installed()

    def plan(self, build: Build, graph: Graph) -> Phases[Parts]:
        parts, method, seed = self._parts(graph), self._method(graph), self.settings.seed
        labelling, entries = Labelling(build, graph, seed), graph.csr.entries
        if method == "multilevel":
            cut_edges = yield from multilevel(labelling, graph, parts, seed)
        else:
            split = partial(_split_whole, graph.csr, parts, seed)
            memory = Memory(metis.peak_bytes(graph.nodes, entries))
            seconds = entries * metis.CORE_SECONDS_PER_ENTRY
            found = yield from labelling.update(
                "METIS", split, part_dtype(parts), {"cut": 0}, memory, seconds
            )
            cut_edges = found["cut"]

        part = build.new_array("part", ArrayLayout.whole("int32", graph.nodes), row="node")
        load = labelling.load

        def number_parts() -> Receipt:
            labels = load()
            sizes, numbers = count_labels(labels, parts), np.empty(len(labels), np.int32)
            relabel(labels, ((sizes > 0).cumsum() - 1).astype(np.int32), numbers)
            found = {"parts": int(np.count_nonzero(sizes)), "largest": int(sizes.max())}
            return Receipt(chunks=part.write(0, numbers), found=found)

        yield Phase(
            "numbering the parts",
            [unit("numbering", number_parts)],
            labelling.memory,
            writes=[part],
            frees=labelling.scratch,
            guess={"parts": parts, "largest": graph.nodes // parts},
        )
        found = build.found("numbering")
        return Parts(
            build=build,
            method=method,
            parts=found["parts"],
            empty_parts=parts - found["parts"],
            cut_edges=cut_edges,
            cut=cut_edges / max(entries // 2, 1),
            balance=found["largest"] * found["parts"] / graph.nodes,
            ignored_weights=graph.csr.is_weighted,
        )

    def output_fingerprints(self, result: Parts) -> dict[str, str]:
        """By content, unless the parts are METIS's own.

        A repair can then give other parts than the code that first made them did, and all that was
        built on those must be seen to be stale.
        """
        part = result.build.array("part")
        if result.method == "metis" and part.layout.rows <= metis.MAX_COMPONENTS:
            return super().output_fingerprints(result)
        return {"parts": fingerprint([result.build.fingerprint, part.checksums()])}

    def describe(self, result: Parts) -> str:
        empty = f" ({result.empty_parts:,} more left empty)" if result.empty_parts else ""
        return result.with_weights_note(
            f"{counted(result.parts, 'part')}{empty} by {result.method}; "
            f"{result.cut:.1%} of edges are cut, and the largest part is {result.balance:.2f} "
            "times the mean."
        )

    def _parts(self, graph: Graph) -> int:
        nodes = graph.nodes
        if (parts := self.settings.parts) is None:
            return min(DEFAULT_PARTS, max(nodes // MIN_DEFAULT_PART_NODES, 1))
        if parts > nodes and not graph.ingested.build.is_guess:
            raise InputError(
                f"partition.parts is {parts:,}, and the graph has only {nodes:,} nodes."
            )
        return min(parts, nodes)

    def _method(self, graph: Graph) -> Literal["metis", "multilevel"]:
        """By the raw counts, so that a forecast knows it, and never by the budget."""
        if self.settings.method != "auto":
            return self.settings.method
        is_small = graph.nodes + graph.ingested.shape.edges <= MAX_METIS_SIZE
        return "metis" if is_small else "multilevel"


def _split_whole(csr: StoredCsr, parts: int, seed: int) -> tuple[Labels, Found]:
    indptr = np.concatenate([[0], *map(csr.degrees, csr.blocks)]).cumsum()
    indices = np.concatenate(list(csr.indices.read_blocks()))
    labels = metis.part_graph(indptr, indices, parts, seed).astype(part_dtype(parts))
    cut_entries = np.count_nonzero(labels.repeat(np.diff(indptr)) != labels[indices])
    return labels, {"cut": cut_entries // 2}
