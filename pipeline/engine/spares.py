"""Scratch that this run has no more use for, and that a later run might reuse."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Build
from pipeline.engine.stage import Builds, Stage

Spare = tuple[str, list[StoredArray]]  # A build's name, and arrays that stay or go together.


@dataclass(frozen=True)
class Spares:
    """The one rule that both the runner and a forecast follow."""

    stages: Sequence[Stage[Any]]
    keep_bytes: int  # A spare up to this size is kept.
    can_rebuild_inputs: bool  # Once the raw files have gone, an input may be the only copy.
    arrays_of: Callable[[Build, str], list[StoredArray]]  # Those that make up an output.

    def among_inputs(self, stage: Stage[Any], builds: Builds) -> Iterator[Spare]:
        """The scratch of earlier builds that no stage after this one reads."""
        later = self.stages[self.stages.index(stage) + 1 :]
        for build, output in stage.outputs_read(builds):
            scratch = [array for array in self.arrays_of(build, output) if array.is_scratch]
            is_wanted = any(each.would_read(build.name, output) for each in later)
            if self.can_rebuild_inputs and scratch and not is_wanted:
                yield build.name, scratch

    def at_end(self, stage: Stage[Any], builds: Builds) -> Iterator[Spare]:
        """Those, and whatever scratch the finished stage has left that is not an output."""
        yield from self.among_inputs(stage, builds)
        build = builds[stage.build_name]
        made = {array.name for output in stage.outputs for array in self.arrays_of(build, output)}
        yield stage.build_name, [array for array in build.scratch_arrays if array.name not in made]
