"""partition: splits the nodes into parts of about equal size that few edges cross."""

from pipeline.stages.partition.stage import Partition

__all__ = ["Partition"]
