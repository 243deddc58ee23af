from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from hopmill.errors import InputError
from hopmill.settings import Settings
from pipeline import metis
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.stage import Estimate, Inputs, Phase, Phases, Task
from pipeline.kernels.csr import Indices
from pipeline.kernels.partition import relabel
from pipeline.stages.partition.labelling import Labelling, Result, count_labels, pass_memory
from pipeline.stages.partition.multilevel import EXPECTED_PASSES, cluster_graph_memory, multilevel
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.undirected import GraphSize, UndirectedStage

DEFAULT_PARTS = 100
MIN_DEFAULT_PART_NODES = 20
MAX_PARTS = 20_000
MAX_METIS_SIZE = 1_500_000  # Nodes plus edges, up to which `auto` chooses METIS alone.
CORE_SECONDS_PER_ENTRY = {"metis": 1e-6, "multilevel": 0.25e-6}


class PartitionSettings(Settings):
    parts: int | None = Field(ge=1, le=MAX_PARTS)
    method: Literal["auto", "metis", "multilevel"]
    seed: int = Field(ge=0, lt=2**30)

    @field_validator("parts", mode="before")
    @classmethod
    def _auto(cls, parts: object) -> object:
        if isinstance(parts, str) and parts != "auto" and not parts.isdigit():
            raise ValueError("it must be auto or a whole number")
        return None if parts == "auto" else parts


def read_parts(partition: Build) -> Indices:
    return partition.array("part").read(0)


class Partition(UndirectedStage):
    name = "partition"
    format_version = 1
    results = ("part",)
    settings_type = PartitionSettings
    settings: PartitionSettings

    def identity_settings(self) -> dict[str, Any]:
        return super().identity_settings() | {"partition.parts": self.settings.parts or "auto"}

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return {"the graph": self.undirected(inputs).outcome.outputs["graph"]}

    def check_can_run(self) -> None:
        metis.check_installed()

    def estimate(self, done: Inputs) -> Estimate:
        size = self.expected_size(done)
        method, label_bytes = self._method(size), size.nodes * size.geometry.index_bytes
        return Estimate(
            units=self._units(size, size.blocks),
            memory=[pass_memory(size), self._metis_memory(size)],
            worst_memory=[pass_memory(self.worst_size(done))],
            files=self._units(size, size.blocks) + size.blocks + 2 * EXPECTED_PASSES,
            result_bytes=label_bytes,
            scratch_bytes=5 * label_bytes,
            peak_disk_bytes=5 * label_bytes,
            final_disk_bytes=label_bytes,
            core_seconds=size.entries * CORE_SECONDS_PER_ENTRY[method],
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        csr, size = StoredCsr.of(self.undirected(inputs)), self.size(inputs)
        parts, method = count_parts(self.settings, size.nodes), self._method(size)
        build.expect_units(self._units(size, len(csr.blocks)))
        labelling = Labelling(build, csr, size)
        if method == "multilevel":
            yield from multilevel(labelling, size, parts, self.settings.seed)
        else:

            def split(labels: Indices, _sizes: Indices) -> Result:
                labels[:] = metis.part_graph(*_whole(csr), parts, self.settings.seed)
                return {"label_count": parts}

            yield from labelling.update("METIS", split, self._metis_memory(size))
        cut = yield from labelling.cut()

        build.declare({"part": ArrayLayout.whole("int32", size.nodes)})
        task = Task.single("part", _write_parts, labelling, parts, build.array("part"))
        yield Phase("numbering the parts", [task], pass_memory(size))
        labelling.free()
        result = build.receipts["part"].result
        return Outcome(
            outputs={"parts": build.fingerprint},
            facts={
                "method": method,
                "parts": result["parts"],
                "empty_parts": parts - result["parts"],
                "cut_edges": cut,
                "cut": cut / max(size.entries // 2, 1),
                "balance": result["largest"] * result["parts"] / size.nodes,
            },
        )

    def describe(self, facts: Mapping[str, Any]) -> str:
        empty = f" ({facts['empty_parts']:,} more were left empty)" if facts["empty_parts"] else ""
        return (
            f"{facts['parts']:,} part{'s' * (facts['parts'] > 1)}{empty} by {facts['method']}; "
            f"{facts['cut']:.1%} of edges are cut, and the largest part is {facts['balance']:.2f} "
            "times the mean."
        )

    def _method(self, size: GraphSize) -> str:
        """By the raw counts, so that a plan knows it, and never by the budget."""
        if self.settings.method != "auto":
            return self.settings.method
        is_small = size.nodes + size.geometry.shape.edges <= MAX_METIS_SIZE
        return "metis" if is_small else "multilevel"

    def _metis_memory(self, size: GraphSize) -> Memory:
        parts = count_parts(self.settings, size.nodes)
        if self._method(size) == "multilevel":
            return cluster_graph_memory(size, parts)
        return Memory(shared_bytes=metis.peak_bytes(size.nodes, size.entries))

    def _units(self, size: GraphSize, blocks: int) -> int:
        """Multilevel stops when the labels settle, so for it this is a guess."""
        return (EXPECTED_PASSES if self._method(size) == "multilevel" else 1) * (blocks + 1) + 1


def count_parts(settings: PartitionSettings, nodes: int) -> int:
    if settings.parts is None:
        return min(DEFAULT_PARTS, max(nodes // MIN_DEFAULT_PART_NODES, 1))
    if settings.parts > nodes:
        raise InputError(
            f"partition.parts is {settings.parts:,}, and the graph has only {nodes:,} nodes."
        )
    return settings.parts


def _whole(csr: StoredCsr) -> tuple[Indices, Indices]:
    degrees = np.concatenate([[0], *map(csr.degrees, csr.blocks)])
    return degrees.cumsum(), np.concatenate(list(csr.indices.read_blocks()))


def _write_parts(unit: str, labelling: Labelling, parts: int, array: StoredArray) -> Receipt:
    """Number the parts that have members from 0."""
    labels = labelling.read()
    sizes = count_labels(labels, parts)
    relabel(labels, ((sizes > 0).cumsum() - 1).astype(labels.dtype))
    result = {"parts": int(np.count_nonzero(sizes)), "largest": int(sizes.max())}
    return Receipt(unit=unit, chunks=array.write(0, labels), result=result)
