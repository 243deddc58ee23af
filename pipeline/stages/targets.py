"""The nodes that get a row in a bundle, and what every kind of bundle says about them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, StoredArray, join_lanes
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray, BundleTable
from pipeline.stages.ingest.writing import ingested_shape
from pipeline.stages.stored_csr import StoredCsr


class Targets:
    def __init__(self, ingest: Build, mask: NDArray[np.bool_]) -> None:
        self.ingest, self.mask, self.total = ingest, mask, int(np.count_nonzero(mask))

    @classmethod
    def every_node(cls, ingest: Build) -> "Targets":
        return cls(ingest, np.broadcast_to(True, ingested_shape(ingest).nodes))

    @classmethod
    def training(cls, ingest: Build) -> "Targets":
        return cls(ingest, ingest.array("split").read(0) == Split.TRAIN)

    @classmethod
    def chosen(cls, ingest: Build, stage: str, rows: Literal["split", "all"]) -> "Targets":
        if rows == "all":
            return cls.every_node(ingest)
        if not (targets := cls(ingest, ingest.array("split").read(0) != Split.NONE)).total:
            raise InputError(
                f"No node is in a split, so the bundle would be empty. Add --set {stage}.rows=all."
            )
        return targets

    def count(self, row_starts: Sequence[int]) -> list[int]:
        """The number of targets in each block of rows."""
        return [int(np.count_nonzero(self.mask[a:b])) for a, b in pairwise(row_starts)]

    def count_by_block(self, layout: ArrayLayout) -> list[int]:
        return self.count([*range(0, layout.rows, layout.block_rows), layout.rows])

    def rows_of(self, array: StoredArray, dtype: str) -> BundleArray:
        """The targets' rows of an array that has a row for each node."""
        layout = array.layout

        def produce(block: int) -> Iterator[NDArray[Any]]:
            mask = self.mask[slice(*layout.bounds(block))]
            lanes = (array.read(block, lane).compress(mask, axis=0) for lane in range(layout.lanes))
            out = np.empty((np.count_nonzero(mask), layout.columns or 1), dtype)
            yield join_lanes((lane.reshape(len(out), -1) for lane in lanes), out)

        row_shape = () if layout.columns is None else (layout.columns,)
        return BundleArray(dtype, row_shape, self.count_by_block(layout), produce)

    def node_arrays(self) -> dict[str, BundleArray]:
        stored, values = self.ingest.array("labels"), self.ingest.outcome.facts["label_values"]
        labels = self.rows_of(stored, stored.layout.dtype)

        def nodes(block: int) -> Iterator[NDArray[Any]]:
            start, stop = stored.layout.bounds(block)
            yield np.flatnonzero(self.mask[start:stop]) + start

        def class_numbers(block: int) -> Iterator[NDArray[Any]]:
            for raw in labels.produce(block):
                yield np.where(raw == NO_LABEL, NO_LABEL, np.searchsorted(values, raw))

        return {
            "node_index": BundleArray("int64", (), labels.block_rows, nodes),
            "labels": labels if labels.row_shape else replace(labels, produce=class_numbers),
            "split": self.rows_of(self.ingest.array("split"), "int8"),
        }

    def degrees(self, csr: StoredCsr) -> BundleArray:
        def produce(block: int) -> Iterator[NDArray[Any]]:
            yield csr.degrees(block)[self.mask[csr.rows(block)]]

        return BundleArray("int64", (), self.count(csr.row_starts), produce)


def target_fingerprints(ingest: Build) -> dict[str, str]:
    outputs, names = ingest.outcome.outputs, ("ids", "labels", "split", "columns")
    return {f"the {name}": outputs[name] for name in names if name in outputs}


def id_table(groups: Sequence[Targets]) -> dict[str, BundleTable]:
    """The ids of each group's targets in turn, if the input has ids."""
    if (id_type := groups[0].ingest.outcome.facts["id_type"]) is None:
        return {}
    rows = sum(targets.total for targets in groups)
    return {IDS_NAME: BundleTable(id_type, rows, partial(_write_ids, groups, id_type))}


def _write_ids(groups: Sequence[Targets], id_type: str, file: BinaryIO) -> None:
    import pyarrow as pa  # Only a graph with ids pays for Arrow.
    import pyarrow.parquet

    from pipeline.stages.ingest.nodes import IDS
    from pipeline.stages.ingest.stored_text import StoredText

    schema = pa.schema([("id", id_type)])
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for targets in groups:
            for first, ids in StoredText.of(targets.ingest, IDS).read_rows(0, len(targets.mask)):
                if len(own := ids.filter(np.array(targets.mask[first : first + len(ids)]))):
                    writer.write_table(pa.table([own.cast(id_type)], schema=schema))


def describe_task(ingest: Build, trained_on: Build) -> dict[str, Any]:
    """The manifest's fields that come from the raw graph."""
    shape, facts = ingested_shape(ingest), ingest.outcome.facts
    single_label = "binary" if len(facts["classes"]) == 2 else "multiclass"
    return {
        "task": "multilabel" if shape.label_columns > 1 else single_label,
        "classes": facts["classes"],
        "feature_names": facts["feature_names"],
        "columns": facts.get("columns"),
        "filled_features": facts.get(
            "filled_features", facts["feature_names"] if facts["filled_values"] else []
        ),
        "binary_features": trained_on.outcome.facts["binary_features"],
        "num_nodes": shape.nodes,
    }
