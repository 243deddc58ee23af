"""Hops of the features, and the mass: the hops of a column of ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import BundleArray
from pipeline.stages.bundling import RowSet
from pipeline.stages.in_place import InPlaceFeatures
from pipeline.stages.neighbor2seq.chains import BundleWork, Demand
from pipeline.stages.neighbor2seq.columns import InPlaceColumns, Ones, StoredColumns
from pipeline.stages.neighbor2seq.propagation import TARGETS, Propagation
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.slab import Operator

MASS_NAME = "hop_mass.npy"


class FeatureHops:
    """Of one row set."""

    def __init__(
        self,
        build: Build,
        rows: RowSet,
        prefix: str,
        settings: Neighbor2SeqSettings,
        budget: Budget,
    ) -> None:
        graph, operator = rows.graph, Operator(settings.operator, settings.self_loops)
        features = StoredColumns(graph.features)
        if isinstance(graph.features, InPlaceFeatures):
            features = InPlaceColumns(graph.features, budget.workers)
        self._mass, self._features = (
            Propagation(build, graph, prefix, columns, operator, settings.hops, rows.targets)
            for columns in (Ones(graph.features.layout), features)
        )

    def demands(self, lacking: Mapping[str, BundleWork]) -> list[Demand]:
        hops = range(self._mass.hops + 1)
        # The mass is quick, and under `walk` the likeliest to overflow.
        return [
            Demand(self._mass, {hop: {} for hop in hops[1:] if MASS_NAME in lacking}),
            Demand(self._features, {h: lacking[_name(h)] for h in hops if _name(h) in lacking}),
        ]

    def arrays(self) -> dict[str, BundleArray]:
        graph, targets, hops = self._mass.graph, self._mass.bundle_rows, self._mass.hops
        stored = [self._mass.stored(0, hop, TARGETS) for hop in range(1, hops + 1)]
        blocks = targets.cut_at(graph.csr.row_starts)

        def mass(block: int) -> list[NDArray[Any]]:
            ones = np.ones((blocks.sizes.get()[block], 1), np.float32)
            return [np.hstack([ones, *(array.read(block) for array in stored)])]

        arrays = {MASS_NAME: BundleArray.of("float32", (hops + 1,), blocks, mass, stored)}
        for hop in range(hops + 1):
            rows = self._features.target_rows(hop, None if hop else targets.rows_of(graph.features))
            arrays[_name(hop)] = replace(rows, blocks_per_unit=1)  # As the blocks are computed.
        return arrays


def _name(hop: int) -> str:
    return f"hop_{hop}.npy"
