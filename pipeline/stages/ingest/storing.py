"""What the writers of a graph all start from: its arrays, and the columns that become features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import COUNT_NAMES, Preparation, random_feature_names
from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.engine.builds import Build
from pipeline.kernels.csr import MAX_NODES
from pipeline.sources.base import RawGraph, Table
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.blocks import ConvertedTable
from pipeline.stages.ingest.hashed import RandomFeatures
from pipeline.stages.ingest.settings import IngestSettings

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
        self.geometry = Geometry(settings.stored_shape(graph.shape, like), self.min_chunk_bytes)
        self._check_limits()
        self.arrays = {"edges": self.build.new_scratch("edges", self.geometry.edges)} | {
            name: self.build.new_array(name, getattr(self.geometry, name), row="node")
            for name in ARRAYS[1:]
        }

        offered = list(graph.feature_names or numbered_names(graph.shape.features))
        _check_distinct(offered)
        # All the columns that the source has or, with --like, those that the run had.
        self.given_names = [column.name for column in like.columns] if like else offered
        taken = set(self.given_names)
        if lacking := sorted(taken - set(offered)):
            raise InputError(
                f"--like needs columns of numbers that this export lacks: "
                f"{some(list(map(show, lacking)))}. Export them under those names, or train on "
                "this export."
            )
        self.left_out = [name for name in offered if name not in taken]

        # Each table of features, with the place of each of its columns among the stored ones.
        self.tables, names = list(self._given_tables(offered)), self.given_names
        if not self.tables:
            random = RandomFeatures(graph, settings.random_features, settings.seed)
            self.tables = [(random, np.arange(random.columns))]
            names = random_feature_names(settings.seed, random.columns)
        self.feature_names = [*names, *(COUNT_NAMES if settings.edge_counts else ())]
        _check_distinct(self.feature_names)

    def _check_limits(self) -> None:
        for name, limit in LIMITS.items():
            if not 1 <= (count := getattr(self.geometry.shape, name)) <= limit:
                raise InputError(
                    f"The graph has {count:,} {name.replace('_', ' ')}; it may have 1 to {limit:,}."
                )
        if self.graph.features and not self.graph.shape.features:
            raise InputError(f"{self.graph.features[0].name} has 0 features.")

    def _given_tables(self, offered: list[str]) -> Iterator[tuple[Table, NDArray[np.int64]]]:
        places, first = {name: place for place, name in enumerate(self.given_names)}, 0
        for table in self.graph.features:
            names, first = offered[first : first + table.columns], first + table.columns
            if taken := [column for column, name in enumerate(names) if name in places]:
                narrowed = table if len(taken) == table.columns else _SomeColumns(table, taken)
                yield narrowed, np.array([places[names[column]] for column in taken])


def numbered_names(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


def _check_distinct(names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InputError(f"Two features are named {name!r}. Rename one, or leave it out.")
        seen.add(name)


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
