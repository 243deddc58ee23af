"""The undirected graph, which partition, coarsen and ppr read whatever `csr.direction` is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.engine.builds import Build
from pipeline.engine.stage import Inputs
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.csr import Csr, CsrSettings, effective_settings
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.writing import ingested_shape


class UndirectedCsr(Csr):
    """A second CSR, which is built only when the first is directed.

    Its output has the fingerprint that the first would have if it were undirected, so a change of
    direction leaves the partition valid.
    """

    name = "csr_undirected"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = CsrSettings(direction="undirected")

    @property
    def graph_needs(self) -> Sequence[str]:
        return [*self.context.config.needs[Csr.name], Csr.name]


@dataclass(frozen=True)
class GraphSize:
    """What the memory of a pass over the undirected graph depends on."""

    geometry: Geometry
    entries: int
    max_degree: int

    @property
    def nodes(self) -> int:
        return self.geometry.shape.nodes

    @property
    def blocks(self) -> int:
        return self.geometry.expected_csr_blocks(self.entries)

    @property
    def block_bytes(self) -> int:
        """One row block, and a few numbers for each of its rows."""
        geometry = self.geometry
        entries = min(geometry.csr_block_entries + self.max_degree, self.entries)
        return entries * geometry.index_bytes + geometry.csr_block_rows * 48


class UndirectedStage(GraphStage):
    @property
    def graph_needs(self) -> Sequence[str]:
        return [self._csr_name if name == Csr.name else name for name in super().graph_needs]

    def undirected(self, inputs: Inputs) -> Build:
        return inputs[self._csr_name]

    def expected_size(self, done: Inputs) -> GraphSize:
        """Before the CSR exists: every edge distinct, and no hub of over a 16th of a block."""
        if self._is_size_known(done):
            return self.size(done)
        geometry = self.geometry(self.context.shape)
        max_degree = min(geometry.shape.nodes, geometry.csr_block_entries // 16)
        return GraphSize(geometry, 2 * geometry.shape.edges, max_degree)

    def worst_size(self, done: Inputs) -> GraphSize:
        """Before the CSR exists: with the largest hub that the counts allow."""
        size = self.expected_size(done)
        if self._is_size_known(done):
            return size
        return replace(size, max_degree=min(size.nodes, size.entries // 2))

    def size(self, inputs: Inputs) -> GraphSize:
        facts = self.undirected(inputs).outcome.facts
        geometry = self.geometry(ingested_shape(inputs["ingest"]))
        return GraphSize(geometry, facts["entries"], facts["max_degree"])

    def _is_size_known(self, done: Inputs) -> bool:
        return "ingest" in done and self._csr_name in done

    @property
    def _csr_name(self) -> str:
        is_directed = effective_settings(self.context).direction != "undirected"
        return UndirectedCsr.name if is_directed else Csr.name
