"""One module a stage. stages.yaml says what each needs, and gives its settings' defaults."""

from pipeline.stages.base import GraphStage
from pipeline.stages.coarsen import Coarsen
from pipeline.stages.csr import Csr
from pipeline.stages.ingest import Ingest
from pipeline.stages.neighbor2seq import Neighbor2Seq
from pipeline.stages.partition import Partition
from pipeline.stages.ppr import Ppr
from pipeline.stages.undirected import UndirectedCsr

# Each comes after those it needs.
STAGES: dict[str, type[GraphStage]] = {
    "ingest": Ingest,
    "csr": Csr,
    "neighbor2seq": Neighbor2Seq,
    "csr_undirected": UndirectedCsr,
    "partition": Partition,
    "coarsen": Coarsen,
    "ppr": Ppr,
}
