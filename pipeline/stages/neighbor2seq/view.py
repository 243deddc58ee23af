"""One graph whose hops are computed. In inductive mode there are two."""

from dataclasses import dataclass

from pipeline.engine.arrays import StoredArray
from pipeline.stages.neighbor2seq.sizing import Sizing
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.targets import Targets


@dataclass(frozen=True)
class View:
    prefix: str  # Of its arrays' and its units' names.
    csr: StoredCsr
    features: StoredArray
    targets: Targets  # Among its own nodes.
    in_whole_graph: Targets  # The same nodes, in the same order.
    sizing: Sizing
