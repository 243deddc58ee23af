"""One module a stage. stages.yaml says what each needs, and gives its settings' defaults."""

from pipeline.stages.base import GraphStage
from pipeline.stages.csr import Csr
from pipeline.stages.ingest import Ingest
from pipeline.stages.neighbor2seq import Neighbor2Seq

STAGES: dict[str, type[GraphStage]] = {
    "ingest": Ingest,
    "csr": Csr,
    "neighbor2seq": Neighbor2Seq,
}
