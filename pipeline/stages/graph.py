"""One view of the graph, as the earlier stages have left it. This is what a stage plans from."""

from collections.abc import Mapping
from functools import cached_property

from pipeline.dataset import Dataset
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Build
from pipeline.engine.stage import ResultT, Stage
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.stored_edges import EDGES, TIMES, VALUES, WEIGHTS
from pipeline.stages.views import View

NUMBERS_PER_ROW_BYTES = 48
# Any other output has at most the array of its name.
OUTPUT_ARRAYS = {EDGES: (EDGES, WEIGHTS, TIMES, VALUES)}


def arrays_of(build: Build, output: str) -> list[StoredArray]:
    """Those that make up an output. The same units write them, and they are freed together."""
    names = OUTPUT_ARRAYS.get(output, (output,))
    return [build.array(name) for name in names if name in build.record.arrays]


class Graph:
    training: "Graph | None" = None  # In inductive mode, for a stage that reads both views.

    def __init__(
        self, view: View, builds: Mapping[str, Build], dataset: Dataset, min_chunk_bytes: int
    ) -> None:
        """`builds` are those of a stage's needs, by the stages' names."""
        self.view, self._builds = view, builds
        if "ingest" in builds:
            self.ingested = Ingested.of(builds["ingest"])
            self.features = self.ingested.features(dataset)
            self.nodes = self.ingested.shape.nodes
            self.geometry = Geometry(self.ingested.shape, int(min_chunk_bytes))

    @cached_property
    def csr(self) -> StoredCsr:
        assert "csr" in self._builds, "csr must be among the needs in stages.yaml"
        return StoredCsr.of(self._builds["csr"])

    def result(self, stage: type[Stage[ResultT]]) -> ResultT:
        assert stage.name in self._builds, f"{stage.name} must be among the needs in stages.yaml"
        return stage.result_type.of(self._builds[stage.name])

    # These two are never less than a forecast takes them for, or a run could choose a wider slab
    # than `pipeline plan` had said.
    @cached_property
    def block_rows(self) -> int:
        """The most in any of the CSR's blocks."""
        return max(self.geometry.csr_block_rows, self.csr.largest_block[0])

    @cached_property
    def block_entries(self) -> int:
        found = self.csr.largest_block[1]
        hub = max(self.csr.max_degree, self.geometry.usual_max_degree)
        return max(min(self.geometry.csr_block_entries + hub, self.csr.entries), found)

    @property
    def joined_features_bytes(self) -> int:
        return self.geometry.joined_features_bytes + self.features.reader_bytes

    @property
    def block_bytes(self) -> int:
        """The memory of any one of the CSR's blocks, and of a few numbers for each of its rows."""
        entry_bytes = self.block_entries * self.geometry.index_bytes
        return entry_bytes + self.block_rows * NUMBERS_PER_ROW_BYTES
