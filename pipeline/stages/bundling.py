"""What every stage that writes a bundle has in common: its rows, and what it says about them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, BinaryIO, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.bundle import IDS_NAME, NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import BundleArray, BundleTable
from pipeline.engine.bundle_plan import BundlePlan
from pipeline.engine.phases import BundleFile, Phases
from pipeline.engine.stage import Builds, ResultT
from pipeline.stages.base import LIKE, Context, GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.ingested import Ingested
from pipeline.stages.targets import Targets
from pipeline.stages.views import TRAINING, WHOLE, View

WhichRows = Annotated[
    Literal["split", "all"],
    Field(
        description="Which nodes get a row in the bundle, and so can be scored: the training, "
        "validation and test nodes (`split`), or `all`, the default for your own data."
    ),
]
ROW_OUTPUTS = ("ids", "labels", "split", "columns")  # Of ingest. Every bundle reads them.


@dataclass(frozen=True)
class RowSet:
    """The rows of a bundle that come from one view."""

    graph: Graph
    targets: Targets  # Among that view's nodes.
    whole: Ingested  # Labels and ids always come from the whole graph.
    in_whole: Targets  # The same nodes, in the same order, as that numbers them.
    splits: frozenset[Split]  # Those that they are in.

    def node_numbers(self, in_view: bool = False) -> BundleArray:
        targets = self.targets if in_view else self.in_whole
        layout = (self.graph.ingested if in_view else self.whole).labels.layout

        def produce(block: int) -> Iterator[NDArray[Any]]:
            start, stop = layout.bounds(block)
            yield np.flatnonzero(targets.mask.get()[start:stop]) + start

        return BundleArray.of("int64", (), targets.cut_as(layout), produce)

    def arrays(self) -> dict[str, BundleArray]:
        """Those that every kind of bundle has."""
        labels, values = self.in_whole.rows_of(self.whole.labels), self.whole.label_values
        csr, targets = self.graph.csr, self.targets
        is_as_stored = bool(labels.shape[1:]) or self.whole.is_regression

        def class_numbers(block: int) -> Iterator[NDArray[Any]]:
            for raw in labels.produce(block):
                yield np.where(raw == NO_LABEL, NO_LABEL, np.searchsorted(values, raw))

        def degrees(block: int) -> Iterator[NDArray[Any]]:
            yield csr.degrees(block)[targets.mask.get()[csr.rows(block)]]

        return {
            "node_index.npy": self.node_numbers(),
            "labels.npy": labels if is_as_stored else replace(labels, produce=class_numbers),
            "split.npy": self.in_whole.rows_of(self.whole.split),
            "degree.npy": BundleArray.of("int64", (), targets.cut_at(csr.row_starts), degrees),
        }


class BundleStage(GraphStage[ResultT]):
    """In inductive mode it reads two views, and its training rows come from the training graph."""

    bundle_kind: ClassVar[Literal["hops", "subgraphs"]]
    # Whether, in inductive mode, the training nodes also have rows from the whole graph.
    repeats_training_rows: ClassVar[bool]

    def __init__(self, view: View, context: Context) -> None:
        self.views = [TRAINING, WHOLE] if context.config.inductive else [WHOLE]
        super().__init__(view, context)
        self.bundle_path = context.dataset.folder.bundle(self.bundle_kind, context.variant)

    @classmethod
    def view_for(cls, wanted: View) -> View:
        return WHOLE

    @abstractmethod
    def plan_bundle(
        self, build: Build, bundle: BundlePlan, row_sets: Sequence[RowSet]
    ) -> Phases[ResultT]:
        """As `plan`. The whole graph's rows are the last."""

    @property
    def inputs(self) -> list[tuple[str, View]]:
        return [need for view in self.views for need in self.needs_on(view).items()]

    def identity_settings(self) -> dict[str, Any]:
        return super().identity_settings() | {"inductive": TRAINING in self.views}

    def graph(self, view: View, builds: Builds) -> Graph:
        graph = super().graph(view, builds)
        graph.training = super().graph(TRAINING, builds) if TRAINING in self.views else None
        return graph

    def plan(self, build: Build, graph: Graph) -> Phases[ResultT]:
        whole, splits = graph.ingested, frozenset(Split)
        if self.context.config.values[f"{self.name}.rows"] == "split":
            splits -= {Split.NONE}
            if not whole.shape.targets:
                raise InputError(
                    "No node is in a split, so the bundle would be empty. Add "
                    f"--set {self.name}.rows=all."
                )
        row_sets, train = [], frozenset([Split.TRAIN])
        if graph.training:
            everyone, in_whole = (
                Targets.of(each, train) for each in (graph.training.ingested, whole)
            )
            row_sets.append(RowSet(graph.training, everyone, whole, in_whole, train))
            splits = splits if self.repeats_training_rows else splits - train
        targets = Targets.of(whole, splits)
        assert self.bundle_path is not None
        bundle = BundlePlan(self.bundle_path, build, self.context.unusable_files)
        row_sets.append(RowSet(graph, targets, whole, targets, splits))
        return self.plan_bundle(build, bundle, row_sets)

    def manifest_fields(self, build: Build, builds: Builds) -> dict[str, Any]:
        graph = self.graph(WHOLE, builds)
        whole, name = graph.ingested, self.context.dataset.settings_name
        makers = [*(builds[need] for need in self.parents), build]
        settings = {k: v for each in makers for k, v in each.record.identity.settings.items()}
        settings.pop(LIKE, None)
        single_label = "binary" if len(whole.classes) == 2 else "multiclass"
        of_classes = "multilabel" if whole.shape.label_columns > 1 else single_label
        perhaps_filled = whole.feature_names if whole.filled_values else []
        return {
            "kind": self.bundle_kind,
            "settings": settings,
            "given_settings": [key for key in self.context.config.given if key in settings],
            "known_dataset": name if name in KNOWN_DATASETS else None,
            "own_tables": self.context.dataset.is_own_tables,
            "numbering": whole.numbering,
            "task": "regression" if whole.is_regression else of_classes,
            "node_types": list(whole.node_types),
            "weights": {
                each.name: each.weighted_by for each in whole.relations if each.weighted_by
            },
            "classes": whole.classes,
            "feature_names": whole.feature_names,
            "columns": whole.columns,
            "filled_features": whole.filled_features or perhaps_filled,
            "binary_features": (graph.training or graph).ingested.binary_features,
            "num_nodes": whole.shape.nodes,
        }


def id_table(row_sets: Sequence[RowSet]) -> dict[str, BundleFile]:
    """The ids of these rows, if the input has ids."""
    if (id_type := row_sets[0].whole.id_type) is None:
        return {}
    shape, write = (sum(each.targets.total for each in row_sets),), partial(_write_ids, row_sets)
    return {IDS_NAME: BundleTable(dtype=id_type, shape=shape, write=write)}


def _write_ids(row_sets: Sequence[RowSet], file: BinaryIO) -> None:
    import pyarrow as pa  # Only a graph with ids pays for Arrow.
    import pyarrow.parquet

    from pipeline.stages.ingest.stored_text import IDS, StoredText

    whole = row_sets[0].whole
    schema = pa.schema([("id", whole.id_type)])
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for mask in (each.in_whole.mask.get() for each in row_sets):
            for first, ids in StoredText.of(whole.build, IDS).read_rows(0, len(mask)):
                if len(chosen := ids.filter(np.array(mask[first : first + len(ids)]))):
                    writer.write_table(pa.table([chosen.cast(whole.id_type)], schema=schema))
