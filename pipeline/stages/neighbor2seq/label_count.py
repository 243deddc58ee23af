"""How many label hops a bundle gets. Only the graph's counts decide it, and never the machine."""

from typing import NamedTuple

from hopmill.columns import Preparation
from hopmill.errors import InputError
from pipeline.engine.arrays import ceil_div
from pipeline.kernels.prefetch import LINE_COLUMNS
from pipeline.stages.graph import Graph
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings

LEAST_HOPS, MOST_HOPS = 2, 10  # Sparse labels reach few nodes in the first hops.
# Label hops may take the larger of a fixed allowance and a multiple of what the features' take.
ALLOWED_ADDITIONS = 6e10  # About a minute of two cores.
ALLOWED_BYTES = 1e9
TIMES_THE_FEATURES = 2


class LabelHopCount(NamedTuple):
    hops: int
    reason: str | None = None  # Why there are no more, unless the setting asked for so many.


def count_label_hops(
    settings: Neighbor2SeqSettings, graph: Graph, like: Preparation | None
) -> LabelHopCount:
    wanted, reason = settings.label_hops, None
    if wanted == "auto" and like and like.label_hops is not None:
        wanted, reason = like.label_hops, "that is how many the run's bundle had"
    if wanted and not graph.ingested.has_training_labels:
        if settings.label_hops == "auto" or like:
            return LabelHopCount(0, "no training node has a label")
        raise InputError(
            "neighbor2seq.label_hops needs training nodes with labels, and this dataset has "
            "none. Give them their labels, or leave the setting at 0."
        )
    return _affordable(settings, graph) if wanted == "auto" else LabelHopCount(wanted, reason)


def _affordable(settings: Neighbor2SeqSettings, graph: Graph) -> LabelHopCount:
    whole, shape = graph.ingested, graph.ingested.shape

    def hop_additions(columns: int) -> int:
        """A row is fetched in whole cache lines, however few its columns."""
        return (graph.csr.entries + graph.nodes) * ceil_div(columns, LINE_COLUMNS) * LINE_COLUMNS

    def file_bytes(columns: int) -> int:
        return 4 * columns * (shape.predicted_nodes if settings.rows == "all" else shape.targets)

    feature_additions = settings.hops * hop_additions(shape.features)
    feature_bytes = (settings.hops + 1) * file_bytes(shape.features)
    additions = max(ALLOWED_ADDITIONS, TIMES_THE_FEATURES * feature_additions)
    size_bytes = max(ALLOWED_BYTES, TIMES_THE_FEATURES * feature_bytes)
    propagations = settings.label_folds + 1
    in_time = int(additions // (propagations * hop_additions(whole.label_hop_columns)))
    in_room = int(size_bytes // max(file_bytes(whole.label_hop_columns), 1))
    if (hops := min(in_time, in_room)) >= MOST_HOPS:
        return LabelHopCount(MOST_HOPS)
    which = "more" if hops >= LEAST_HOPS else "they"
    cost = "long" if in_time <= in_room else "much disk"
    return LabelHopCount(
        hops if hops >= LEAST_HOPS else 0,
        f"{which} would take too {cost} on this graph. Set neighbor2seq.label_hops to a number to "
        "have them even so",
    )
