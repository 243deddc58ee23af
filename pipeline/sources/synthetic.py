"""`synthetic:NAME[,KEY=VALUE]...`: graphs made from a seed, a block at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hopmill.bundle import Split
from hopmill.errors import InputError
from hopmill.layout import SYNTHETIC_PREFIX
from hopmill.settings import Settings, check_known, parse_assignments, validate
from pipeline.catalog import KNOWN_DATASETS, Counts
from pipeline.engine.shared import Workspace
from pipeline.kernels import synthetic as kernels
from pipeline.sources.base import (
    PIECE_BYTES_PER_VALUE,
    PIECE_VALUES,
    Access,
    ArraySource,
    GraphShape,
    RawGraph,
    Table,
)

# Raise it with any change to the graph that a seed gives.
GENERATOR_VERSION = 1
VALUE_SECONDS = 1e-9

PRESETS = {
    "demo": Counts(20_000, 160_000, 32, 8, (4_000, 2_000, 14_000)),
    **{name: KNOWN_DATASETS[f"ogbn-{name}"].counts for name in ("arxiv", "products", "papers100M")},
}


class SyntheticSpec(Settings):
    nodes: int = Field(ge=1, description="The number of nodes.")
    edges: int = Field(ge=0, description="The number of edges, before repeats are merged.")
    features: int = Field(ge=1, description="The number of feature columns.")
    classes: int = Field(ge=2, description="The number of classes.")
    targets: int = Field(
        ge=0, description="The number of labelled nodes, which are divided among the splits."
    )
    seed: int = Field(
        default=0, ge=0, lt=2**62, description="The random seed from which the graph is generated."
    )


@dataclass
class _GeneratedTable(Table):
    name: str
    rows: int
    columns: int
    itemsize: int
    generate: Callable[[int, int], NDArray[Any]]  # Takes the first row and the number of rows.
    working_bytes: int = 0  # Temporary memory for each row.

    def read_bytes(self, rows: int) -> int:
        return rows * (self.columns * self.itemsize + self.working_bytes)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        count = max(min(stop, self.rows) - start, 0)
        return self.generate(start, count).reshape(count, self.columns)


@dataclass
class _GeneratedFeatures(Table):
    """Any columns can be made alone, so they need never be stored."""

    name: str
    spec: SyntheticSpec
    classes: Callable[[int, int], NDArray[np.int64]]

    def __post_init__(self) -> None:
        self.rows, self.columns = self.spec.nodes, self.spec.features

    def read_bytes(self, rows: int) -> int:
        return rows * (4 * self.columns + 8)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_columns(start, stop, slice(None), Workspace())

    def access(self, block_rows: int, lane_columns: int) -> Access:
        rows = max(PIECE_VALUES // self.columns, 1)
        return Access(PIECE_BYTES_PER_VALUE * rows * self.columns, VALUE_SECONDS, rows)

    def read_columns(self, start: int, stop: int, columns: slice, space: Workspace) -> NDArray[Any]:
        count, wanted = max(min(stop, self.rows) - start, 0), range(self.columns)[columns]
        out = space.empty("generated", (count, len(wanted)), np.float32, 0)
        classes = self.classes(start, count)
        kernels.fill_features(start, classes, self.spec.seed, wanted.start, self.columns, out)
        return out


class SyntheticSource(ArraySource):
    def __init__(self, dataset: str) -> None:
        name, *assignments = dataset.removeprefix(SYNTHETIC_PREFIX).split(",")
        check_known(name, PRESETS, "synthetic graph")
        self._preset = preset = PRESETS[name]
        given, counts = parse_assignments(assignments), vars(preset) | {"targets": preset.targets}
        del counts["split_sizes"], counts["is_multilabel"]
        # If `nodes` is given, scale the preset so as to keep its mean degree and share of targets.
        nodes = validate(SyntheticSpec, counts | given).nodes
        scaled = {key: -(-counts[key] * nodes // preset.nodes) for key in ("edges", "targets")}
        self.spec = spec = validate(SyntheticSpec, counts | scaled | given)
        if spec.targets > spec.nodes:
            raise InputError(f"{dataset} has {spec.targets:,} targets but {spec.nodes:,} nodes.")
        self.name = dataset
        self.contents = {"the generator": [f"{GENERATOR_VERSION} {name} {spec}"]}
        # Communities grow with the graph, so that a hub seldom draws the same neighbour twice.
        self._communities = spec.classes * max(round(math.sqrt(nodes) / 8 / spec.classes), 1)

    @cached_property
    def graph(self) -> RawGraph:
        spec, table = self.spec, partial(_GeneratedTable, self.name)
        ends = accumulate(self._preset.split_sizes, initial=0)
        bounds = pairwise(-(-end * spec.targets // self._preset.targets) for end in ends)
        return RawGraph(
            GraphShape(spec.nodes, spec.edges, spec.features, spec.targets),
            edges=table(spec.edges, 2, 8, self._edges),
            features=[_GeneratedFeatures(self.name, spec, self._classes)],
            labels=table(spec.nodes, 1, 8, self._labels, 17),
            split={
                split: table(stop - start, 1, 8, partial(self._split_nodes, start))
                for split, (start, stop) in zip(list(Split)[1:], bounds, strict=True)
            },
            counts_from=self.name,
        )

    def _edges(self, start: int, count: int) -> NDArray[np.int64]:
        spec, edges = self.spec, np.empty((count, 2), np.int64)
        # Rounded, so that no difference between machines' cube roots can change an edge.
        floor = round(min((64 / spec.nodes) ** (1 / 3), 0.15), 4)
        kernels.fill_edges(start, spec.nodes, self._communities, floor, spec.seed, edges)
        return edges

    def _classes(self, start: int, count: int) -> NDArray[np.int64]:
        spec, classes = self.spec, np.empty(count, np.int64)
        kernels.fill_classes(start, spec.nodes, self._communities, spec.classes, spec.seed, classes)
        return classes

    def _labels(self, start: int, count: int) -> NDArray[np.float64]:
        """As in ogbn-papers100M, only the nodes in a split have a label."""
        is_target = self._split_order(start, count, inverse=True) < self.spec.targets
        return np.where(is_target, self._classes(start, count), np.nan)

    def _split_nodes(self, first_place: int, start: int, count: int) -> NDArray[np.int64]:
        return self._split_order(first_place + start, count, inverse=False)

    def _split_order(self, start: int, count: int, inverse: bool) -> NDArray[np.int64]:
        order = np.empty(count, np.int64)
        kernels.fill_split_order(start, self.spec.nodes, self.spec.seed, inverse, order)
        return order
