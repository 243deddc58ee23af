"""The files of the hops bundle. Its rows are each view's targets, in the order of the nodes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.arrays import StoredArray, join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray
from pipeline.stages.neighbor2seq.half import as_half, column_exponents
from pipeline.stages.neighbor2seq.labels import LabelHops
from pipeline.stages.neighbor2seq.propagation import column_lanes, mass_lane
from pipeline.stages.neighbor2seq.view import View


def row_arrays(views: Sequence[View]) -> dict[str, BundleArray]:
    """All but the hops."""
    return _stacked(
        [
            view.in_whole_graph.node_arrays() | {"degree": view.targets.degrees(view.csr)}
            for view in views
        ]
    )


def hop_arrays(build: Build, views: Sequence[View]) -> dict[str, BundleArray]:
    arrays = _stacked([_hop_arrays(build, view) for view in views])
    if (settings := views[0].sizing.settings).dtype == "float16":
        by_column = column_exponents(views[0].features)
        for name in (f"hop_{hop}" for hop in range(settings.hops + 1)):
            arrays[name], arrays[f"{name}_exponent"] = as_half(arrays[name], by_column)
        arrays["column_exponent"] = BundleArray.whole(by_column)
    return arrays


def label_arrays(parts: Sequence[LabelHops]) -> dict[str, BundleArray]:
    arrays = _stacked([part.arrays() for part in parts])
    if (settings := parts[0].sizing.settings).dtype == "float16":
        for name in (f"label_hop_{hop}" for hop in range(1, settings.label_hops + 1)):
            unscaled = np.zeros(arrays[name].row_shape, np.int16)
            arrays[name], arrays[f"{name}_exponent"] = as_half(arrays[name], unscaled)
    return arrays


def _stacked(parts: Sequence[dict[str, BundleArray]]) -> dict[str, BundleArray]:
    return {name: BundleArray.stacked([part[name] for part in parts]) for name in parts[0]}


def _hop_arrays(build: Build, view: View) -> dict[str, BundleArray]:
    features, targets, hops = view.features, view.targets, view.sizing.settings.hops
    columns, lanes = features.layout.columns or 1, column_lanes(view)
    block_rows = targets.count(view.csr.row_starts)

    def later_hop(arrays: list[StoredArray], block: int) -> Iterator[NDArray[Any]]:
        sizes = np.diff(arrays[0].offsets(block))
        buffer = np.empty((sizes.max(), columns), np.float32)
        for segment, size in enumerate(sizes):
            yield join_lanes(
                (array.read(block, segment=segment) for array in arrays), buffer[:size]
            )

    def mass(block: int) -> Iterator[NDArray[Any]]:
        later = [array.read(block) for array in masses]
        yield np.hstack([np.ones((block_rows[block], 1), np.float32), *later])

    masses = [build.array(mass_lane(view).targets(hop)) for hop in range(1, hops + 1)]
    files = {
        "hop_0": targets.rows_of(features, "float32"),
        "hop_mass": BundleArray("float32", (hops + 1,), block_rows, mass, masses),
    }
    for hop in range(1, hops + 1):
        stored = [build.array(lane.targets(hop)) for lane in lanes]
        produce = partial(later_hop, stored)
        files[f"hop_{hop}"] = BundleArray("float32", (columns,), block_rows, produce, stored)
    return files
