"""The nodes that get a row in a bundle, and what every kind of bundle says about them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import StoredArray, join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray
from pipeline.stages.ingest import ingested_shape
from pipeline.stages.stored_csr import StoredCsr
from trainer.bundle import NO_LABEL, Split


class Targets:
    def __init__(self, ingest: Build, stage: str, rows: Literal["split", "all"]) -> None:
        self._ingest = ingest
        split = ingest.array("split").read(0)
        self.mask: NDArray[np.bool_] = (
            split != Split.NONE if rows == "split" else np.broadcast_to(True, split.shape)
        )
        self.total = int(np.count_nonzero(self.mask))
        if not self.total:
            raise InputError(
                f"No node is in a split, so the bundle would be empty. Add --set {stage}.rows=all."
            )

    def count(self, row_starts: Sequence[int]) -> list[int]:
        """The number of targets in each block of rows."""
        return [int(np.count_nonzero(self.mask[a:b])) for a, b in pairwise(row_starts)]

    def rows_of(self, array: StoredArray, dtype: str) -> BundleArray:
        """The targets' rows of an array that has a row for each node."""
        layout = array.layout

        def produce(block: int) -> Iterator[NDArray[Any]]:
            mask = self.mask[slice(*layout.bounds(block))]
            lanes = (array.read(block, lane).compress(mask, axis=0) for lane in range(layout.lanes))
            out = np.empty((np.count_nonzero(mask), layout.columns or 1), dtype)
            yield join_lanes((lane.reshape(len(out), -1) for lane in lanes), out)

        starts = [*range(0, layout.rows, layout.block_rows), layout.rows]
        row_shape = () if layout.columns is None else (layout.columns,)
        return BundleArray(dtype, row_shape, self.count(starts), produce)

    def node_arrays(self, csr: StoredCsr) -> dict[str, BundleArray]:
        def nodes(block: int) -> Iterator[NDArray[Any]]:
            yield np.flatnonzero(self.mask[csr.rows(block)]) + csr.row_starts[block]

        def degrees(block: int) -> Iterator[NDArray[Any]]:
            yield csr.degrees(block)[self.mask[csr.rows(block)]]

        def class_numbers(block: int) -> Iterator[NDArray[Any]]:
            for raw in labels.produce(block):
                yield np.where(raw == NO_LABEL, NO_LABEL, np.searchsorted(classes, raw))

        block_rows, stored = self.count(csr.row_starts), self._ingest.array("labels")
        labels, classes = (
            self.rows_of(stored, stored.layout.dtype),
            self._ingest.outcome.facts["classes"],
        )
        return {
            "node_index": BundleArray("int64", (), block_rows, nodes),
            "labels": labels if labels.row_shape else replace(labels, produce=class_numbers),
            "split": self.rows_of(self._ingest.array("split"), "int8"),
            "degree": BundleArray("int64", (), block_rows, degrees),
        }

    def describe_task(self) -> dict[str, Any]:
        """The manifest's fields that come from the raw graph."""
        shape, facts = ingested_shape(self._ingest), self._ingest.outcome.facts
        single_label = "binary" if len(facts["classes"]) == 2 else "multiclass"
        return {
            "task": "multilabel" if shape.label_columns > 1 else single_label,
            "classes": facts["classes"],
            "feature_names": [f"x{column}" for column in range(shape.features)],
            "binary_features": facts["binary_features"],
            "num_nodes": shape.nodes,
        }
