"""What the writers of a graph all start from: its arrays, and the columns that become features."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import (
    COUNT_NAMES,
    Column,
    Preparation,
    random_feature_names,
    type_mask,
)
from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.engine.builds import Build
from pipeline.kernels.csr import MAX_NODES
from pipeline.sources.base import RawGraph, Table
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.blocks import ConvertedTable
from pipeline.stages.ingest.hashed import RandomFeatures
from pipeline.stages.ingest.parts import Draft, Ones, Part
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.stored_edges import StoredEdges

ARRAYS = ("edges", "features", "labels", "split")
LIMITS = {"nodes": MAX_NODES, "features": 100_000, "label_columns": 100_000}


@dataclass
class Storing:
    build: Build
    graph: RawGraph
    settings: IngestSettings
    min_chunk_bytes: int
    like: Preparation | None = None
    # Whether fitting keeps the values that it reads, so that no text is parsed twice.
    keeps_values: bool = False

    def __post_init__(self) -> None:
        graph, settings, like = self.graph, self.settings, self.like
        self.columns_of_run = {c.name: c for c in like.columns if not c.history} if like else {}
        offered = list(graph.feature_names or numbered_names(graph.shape.features))
        check_distinct(offered)
        self.left_out = [name for name in offered if not self.is_wanted(name)]

        # The columns of numbers: all that the source has or, with --like, those that the run had.
        self.numbers = list(self._numbers(offered))
        self.masks = [
            Part(Ones(len(nodes)), [mask], nodes)
            for place, nodes in enumerate(graph.type_ranges)
            if (mask := self.mask_of(place)) and self.is_wanted(mask)
        ]
        self.random: list[Part] = []
        # Timed rows have their edges' statistics, and a mask even if there is only one type.
        if not self.numbers and not graph.words and not settings.timed_rows:
            table = RandomFeatures(graph, settings.random_features, settings.seed)
            names = random_feature_names(settings.seed, table.columns)
            self.random = [Part(table, names, range(graph.shape.nodes))]
        names = [name for part in (*self.numbers, *self.masks, *self.random) for name in part.names]
        names += [name for table in graph.words for name in table.names]
        names += [name for relation in graph.relations for name in relation.statistic_names]
        names += COUNT_NAMES if settings.adds_plain_counts else ()
        check_distinct(names)
        check_has_the_runs(self.columns_of_run.values(), set(names))

        # Fitting may yet add flags. They change nothing but the layout of the features.
        self.geometry = self.geometry_with(len(names))
        relations = [each.stored() for each in graph.relations]
        if settings.undirected_edges:
            relations = [replace(each, has_direction=False) for each in relations]
        self.edges = StoredEdges(self.build, self.geometry.edges, relations, graph.is_weighted)
        labels = self.geometry.labels
        if graph.is_regression:
            labels = labels.model_copy(update={"dtype": "float64"})
        self.labels = self.build.new_array("labels", labels, row="node")
        self.split = self.build.new_array("split", self.geometry.split, row="node")

    def geometry_with(self, features: int) -> Geometry:
        shape = replace(self.graph.shape, features=features)
        for name, limit in LIMITS.items():
            if not 1 <= (count := getattr(shape, name)) <= limit:
                raise InputError(
                    f"The graph has {count:,} {name.replace('_', ' ')}; it may have 1 to {limit:,}."
                )
        if self.graph.features and not self.graph.shape.features:
            raise InputError(f"{self.graph.features[0].name} has 0 features.")
        return Geometry(shape, self.min_chunk_bytes)

    def is_wanted(self, name: str) -> bool:
        return self.like is None or name in self.columns_of_run

    def mask_of(self, node_type: int) -> str | None:
        """The feature that marks this type's nodes, if there are others or the rows are timed."""
        names = list(self.graph.node_types) or [""]
        return type_mask(names[node_type]) if len(names) > 1 or self.settings.timed_rows else None

    def new_column(self, name: str, nodes: range, **fields: Any) -> Column:
        """Of these nodes. With --like, the run's."""
        ranges = self.graph.type_ranges
        mask = self.mask_of(ranges.index(nodes)) if nodes in ranges else None
        return self.columns_of_run.get(name) or Column(name=name, mask=mask, **fields)

    def draft(self, name: str, nodes: range, columns: int, dtype: str) -> Draft:
        return Draft(self.build, name, nodes, self.geometry.features.block_rows, columns, dtype)

    def fitted_nodes(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these nodes anything may be fitted to: those of the training graph."""
        # A graph that is only to be predicted may have no training node.
        has_none = not self.build.found("split")["train"]
        is_fitted: NDArray[np.bool_] = (self.split.read(0)[start:stop] == Split.TRAIN) | has_none
        is_fitted[max(self.graph.shape.predicted_nodes - start, 0) :] = True
        return is_fitted

    def _numbers(self, offered: list[str]) -> Iterator[Part]:
        graph, first = self.graph, 0
        ranges = [graph.type_ranges[node_type] for node_type in graph.feature_types]
        for table, nodes in zip(
            graph.features, ranges or repeat(range(graph.shape.nodes)), strict=False
        ):
            names, first = offered[first : first + table.columns], first + table.columns
            if taken := [column for column, name in enumerate(names) if self.is_wanted(name)]:
                narrowed = table if len(taken) == table.columns else _SomeColumns(table, taken)
                yield Part(narrowed, [names[column] for column in taken], nodes)


def check_has_the_runs(of_run: Iterable[Column], names: set[str]) -> None:
    lacking = [c for c in of_run if (c.flag_of or c.name) not in names]
    words = [c.vocabulary for c in lacking if c.vocabulary]
    made = {name for each in words for name in each.names}
    shown = [each.column for each in words]
    shown += [c.name for c in lacking if c.name not in made and not c.flag_of]
    if shown:
        listed = some([*map(show, sorted(shown))])
        raise InputError(
            f"--like needs columns that this export lacks: {listed}. "
            "Export them under those names, or train on this export."
        )


def numbered_names(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


def check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two features are named {repeated[0]!r}. Rename one, or leave it out.")


class _SomeColumns(ConvertedTable):
    def __init__(self, table: Table, taken: list[int]) -> None:
        super().__init__(table, len(taken), "float64")
        self._taken = taken

    def convert(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[:, self._taken]

    def step(self, rows: int) -> int:
        """Blocks are sized by the columns that are taken. A step holds a quarter of the values."""
        return max(rows * self.columns // (4 * self.table.columns), 1)

    def read_bytes(self, rows: int) -> int:
        step = self.step(rows)
        return self.table.read_bytes(step) + 8 * (rows + step) * self.columns
