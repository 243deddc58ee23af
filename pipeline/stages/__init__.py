"""One module a stage. stages.yaml says what each needs, and gives its settings' defaults."""

from collections.abc import Callable

from pipeline.engine.stage import Stage
from pipeline.stages.base import Context, GraphStage
from pipeline.stages.coarsen import Coarsen
from pipeline.stages.csr import Csr
from pipeline.stages.ingest.stage import Ingest
from pipeline.stages.ingest.training import TrainingIngest
from pipeline.stages.neighbor2seq import Neighbor2Seq
from pipeline.stages.on_training_graph import OnTrainingGraph
from pipeline.stages.partition import Partition
from pipeline.stages.ppr import Ppr
from pipeline.stages.undirected import UndirectedCsr


def _on_training_graph(stage: Callable[[Context], GraphStage]) -> Callable[[Context], Stage]:
    return lambda context: OnTrainingGraph(stage(context))


# Each comes after those it needs.
STAGES: dict[str, Callable[[Context], Stage]] = {
    "ingest": Ingest,
    "ingest_train": TrainingIngest,
    "csr": Csr,
    "csr_train": _on_training_graph(Csr),
    "neighbor2seq": Neighbor2Seq,
    "csr_undirected": UndirectedCsr,
    "csr_undirected_train": _on_training_graph(UndirectedCsr),
    "partition": Partition,
    "partition_train": _on_training_graph(Partition),
    "coarsen": Coarsen,
    "coarsen_train": _on_training_graph(Coarsen),
    "ppr": Ppr,
}
