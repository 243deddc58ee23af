"""Hops of the features, and the mass: the hops of a column of ones."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.phases import Phases
from pipeline.stages.bundling import RowSet
from pipeline.stages.neighbor2seq.columns import Ones, StoredColumns
from pipeline.stages.neighbor2seq.propagation import Propagation
from pipeline.stages.neighbor2seq.reach import Reach
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.slab import Operator


class FeatureHops:
    """Of one row set."""

    def __init__(
        self, build: Build, rows: RowSet, prefix: str, settings: Neighbor2SeqSettings
    ) -> None:
        graph, operator = rows.graph, Operator(settings.operator, settings.self_loops)
        self._mass, self._features = (
            Propagation(build, graph, prefix, columns, operator, settings.hops, rows.targets)
            for columns in (Ones(graph.features.layout), StoredColumns(graph.features))
        )

    def phases(self, budget: Budget) -> Phases[None]:
        mass, features = self._mass, self._features
        reach = Reach(mass.build, mass.graph, mass.prefix, mass.bundle_rows, mass.hops)
        yield from reach.phases(shared_bytes=0)
        # The mass is quick, and under `walk` the likeliest to overflow.
        yield from mass.phases(reach, budget)
        columns = features.lanes_per_slab(budget) * features.lane_columns
        notes = {"slab_columns": min(columns, features.graph.ingested.shape.features)}
        for phase in features.phases(reach, budget):
            yield replace(phase, notes=notes)

    def arrays(self) -> dict[str, BundleArray]:
        graph, targets, hops = self._mass.graph, self._mass.bundle_rows, self._mass.hops
        stored = [self._mass.target_rows(hop).reads[0] for hop in range(1, hops + 1)]
        blocks = targets.cut_at(graph.csr.row_starts)

        def mass(block: int) -> list[NDArray[Any]]:
            ones = np.ones((blocks.sizes.get()[block], 1), np.float32)
            return [np.hstack([ones, *(array.read(block) for array in stored)])]

        return {
            "hop_mass.npy": BundleArray.of("float32", (hops + 1,), blocks, mass, stored),
            "hop_0.npy": targets.rows_of(graph.features),
            **{f"hop_{hop}.npy": self._features.target_rows(hop) for hop in range(1, hops + 1)},
        }
