"""Scratch that this run has no more use for, and that a later run might reuse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.engine.arrays import StoredArray
from pipeline.engine.stage import Builds, Stage

Spare = tuple[str, list[StoredArray]]  # A build's name, and arrays that stay or go together.


@dataclass(frozen=True)
class Spares:
    """The one rule that both the runner and a forecast follow."""

    stages: Sequence[Stage[Any]]
    keep_bytes: int  # A spare up to this size is kept.
    can_rebuild_inputs: bool  # Once the raw files have gone, an input may be the only copy.

    def among_inputs(self, stage: Stage[Any], builds: Builds) -> Iterator[Spare]:
        """The scratch of earlier builds that no stage after this one reads."""
        later = self.stages[self.stages.index(stage) + 1 :]
        for build, output in stage.outputs_read(builds):
            is_scratch = output in build.record.arrays and build.array(output).is_scratch
            is_wanted = any(each.would_read(build.name, output) for each in later)
            if self.can_rebuild_inputs and is_scratch and not is_wanted:
                yield build.name, [build.array(output)]

    def at_end(self, stage: Stage[Any], builds: Builds) -> Iterator[Spare]:
        """Those, and whatever scratch the finished stage has left that is not an output."""
        yield from self.among_inputs(stage, builds)
        left = builds[stage.build_name].scratch_arrays
        yield stage.build_name, [array for array in left if array.name not in stage.outputs]
