"""Which rows each hop needs: hop l of L, only the nodes within L - l steps of a target."""

from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import ArrayLayout, StoredArray, ceil_div
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.stage import Phase, Task
from pipeline.engine.workspace import Workspace
from pipeline.kernels.csr import mark_neighbours
from pipeline.stages.neighbor2seq.view import View
from pipeline.stages.stored_csr import StoredCsr

UNREACHED = np.iinfo(np.uint8).max

Depths = NDArray[np.uint8]


def reach_steps(hops: int, targets: int, nodes: int) -> range:
    """Hop 1 reads the features of every node, so the farthest step is not needed."""
    return range(1, hops if targets < nodes else 0)


def find_depths(build: Build, view: View) -> Generator[Phase, None, Depths]:
    """Each node's distance from a target, by breadth-first search."""
    csr, groups = view.csr, view.csr.block_groups()
    depths = np.where(view.targets.mask, np.uint8(0), np.uint8(UNREACHED))
    steps = reach_steps(view.sizing.settings.hops, view.targets.total, len(depths))
    layout = ArrayLayout.ragged("uint8", len(groups), ceil_div(len(depths), 8))
    build.declare({f"{view.prefix}reach{step}": layout for step in steps})
    for step in steps:
        marks = build.array(name := f"{view.prefix}reach{step}")
        tasks = [
            Task.single(f"{name}-{index}", _mark, csr, blocks, depths, step, marks, index)
            for index, blocks in enumerate(groups)
        ]
        yield Phase(f"finding the rows {step} from a target", tasks, view.sizing.reach_memory)
        _deepen(depths, step, marks)
    return depths


def _mark(
    unit: str,
    csr: StoredCsr,
    blocks: range,
    depths: Depths,
    step: int,
    out: StoredArray,
    index: int,
) -> Receipt:
    marks, space = np.zeros(ceil_div(len(depths), 8), np.uint8), Workspace()
    for block in blocks:
        if len(frontier := np.flatnonzero(depths[csr.rows(block)] == step - 1)):
            mark_neighbours(*csr.read(block, space), frontier, marks)
    return Receipt(unit=unit, chunks=out.write(index, marks))


def _deepen(depths: Depths, step: int, marks: StoredArray) -> None:
    reached = np.unpackbits(marks.read_union(), count=len(depths), bitorder="little").view(bool)
    np.minimum(depths, step, out=depths, where=reached)
