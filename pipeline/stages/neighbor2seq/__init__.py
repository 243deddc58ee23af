"""neighbor2seq: the hops Z_l = P Z_(l-1) of the target rows, and the hops bundle."""

from pipeline.stages.neighbor2seq.stage import Neighbor2Seq

__all__ = ["Neighbor2Seq"]
