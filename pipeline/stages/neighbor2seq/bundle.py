"""The files of the hops bundle. Its rows are the targets, in the order of the nodes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray, join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray
from pipeline.stages.neighbor2seq.propagation import MASS, feature_lanes
from pipeline.stages.stored_csr import StoredCsr
from pipeline.stages.targets import Targets


def hop_arrays(
    build: Build, csr: StoredCsr, features: StoredArray, targets: Targets, hops: int
) -> dict[str, BundleArray]:
    columns = features.layout.columns or 1
    lanes = feature_lanes(features.layout)
    block_rows = targets.count(csr.row_starts)

    def later_hop(hop: int, block: int) -> Iterator[NDArray[Any]]:
        arrays = [build.array(lane.targets(hop)) for lane in lanes]
        sizes = np.diff(arrays[0].offsets(block))
        buffer = np.empty((sizes.max(), columns), np.float32)
        for segment, size in enumerate(sizes):
            yield join_lanes(
                (array.read(block, segment=segment) for array in arrays), buffer[:size]
            )

    def mass(block: int) -> Iterator[NDArray[Any]]:
        later = [build.array(MASS.targets(hop)).read(block) for hop in range(1, hops + 1)]
        yield np.hstack([np.ones((block_rows[block], 1), np.float32), *later])

    return {
        "hop_0": targets.rows_of(features, "float32"),
        **{
            f"hop_{hop}": BundleArray("float32", (columns,), block_rows, partial(later_hop, hop))
            for hop in range(1, hops + 1)
        },
        "hop_mass": BundleArray("float32", (hops + 1,), block_rows, mass),
    }
