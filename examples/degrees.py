"""degrees: each node's number of neighbours. docs/design.md shows how to add this stage."""

from pipeline.engine.arrays import ArrayLayout
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, units
from pipeline.engine.stage import Result
from pipeline.stages.base import GraphStage
from pipeline.stages.graph import Graph


class NodeDegrees(Result, frozen=True):
    isolated_nodes: int


class Degrees(GraphStage[NodeDegrees]):
    name = "degrees"
    result_type = NodeDegrees
    depends_on = ("graph",)

    def plan(self, build: Build, graph: Graph) -> Phases[NodeDegrees]:
        csr = graph.csr
        layout = ArrayLayout.ragged("int64", len(csr.blocks), graph.block_rows)
        degrees = build.new_array("degrees", layout, expected_rows=graph.nodes)

        def count(block: int) -> Receipt:
            values = csr.degrees(block)
            found = {"isolated": (values == 0).sum()}
            return Receipt(chunks=degrees.write(block, values), found=found)

        memory = Memory(work_bytes=graph.block_bytes)
        yield Phase("counting", units("count", csr.blocks, count), memory, writes=[degrees])
        return NodeDegrees(build=build, isolated_nodes=build.total("isolated"))
