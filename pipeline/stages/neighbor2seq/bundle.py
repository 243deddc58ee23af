"""The files of the hops bundle. Its rows are each view's targets, in the order of the nodes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray
from pipeline.stages.neighbor2seq.propagation import feature_lanes, mass_lane
from pipeline.stages.neighbor2seq.view import View


def bundle_arrays(build: Build, views: Sequence[View]) -> dict[str, BundleArray]:
    parts = [view.in_whole_graph.node_arrays() | _hop_arrays(build, view) for view in views]
    return {name: BundleArray.stacked([part[name] for part in parts]) for name in parts[0]}


def _hop_arrays(build: Build, view: View) -> dict[str, BundleArray]:
    features, targets, hops = view.features, view.targets, view.sizing.settings.hops
    columns, lanes = features.layout.columns or 1, feature_lanes(view)
    block_rows = targets.count(view.csr.row_starts)

    def later_hop(hop: int, block: int) -> Iterator[NDArray[Any]]:
        arrays = [build.array(lane.targets(hop)) for lane in lanes]
        sizes = np.diff(arrays[0].offsets(block))
        buffer = np.empty((sizes.max(), columns), np.float32)
        for segment, size in enumerate(sizes):
            yield join_lanes(
                (array.read(block, segment=segment) for array in arrays), buffer[:size]
            )

    def mass(block: int) -> Iterator[NDArray[Any]]:
        names = (mass_lane(view).targets(hop) for hop in range(1, hops + 1))
        later = [build.array(name).read(block) for name in names]
        yield np.hstack([np.ones((block_rows[block], 1), np.float32), *later])

    return {
        "degree": targets.degrees(view.csr),
        "hop_0": targets.rows_of(features, "float32"),
        **{
            f"hop_{hop}": BundleArray("float32", (columns,), block_rows, partial(later_hop, hop))
            for hop in range(1, hops + 1)
        },
        "hop_mass": BundleArray("float32", (hops + 1,), block_rows, mass),
    }
