"""What only the labels can tell: whether they are one-hot, and which class is positive."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.sources.base import Classes, RawGraph, Table
from pipeline.sources.tables.description import Description
from pipeline.stages.ingest.blocks import ConvertedTable, multiple_labels
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.split import read_split, split_bytes

BLOCK_VALUES = 1 << 16
# What people look for, and what they call the rest. Each stands for the words that start with it.
SOUGHT = (
    "true|yes|y$|t$|pos$|positive|fraud|spam|scam|phish|illicit|illegal|launder|malicious|malware|malignant|"
    "anomal|abnormal|outlier|suspicious|attack|abus|fake|bots?$|sybil|bad$|toxic|churn|default|"
    "banned|blocked|flagged|risky|sick|diseas|infected|defect|faulty|chargeback"
)
USUAL = (
    "false|no$|n$|f$|neg$|negative|ok$|okay|ham$|good|normal|benign|legit|licit|legal|genuine|clean|safe|"
    "fair|honest|human|real$|healthy|retained|stay|regular|inlier|other$|none$"
)
NEGATION = re.compile(r"(?:no[nt]?|un)[\s_-]*(.+)")


def positive_by_name(classes: Classes, given: str | None) -> int | None:
    """The place of the positive one of two classes, if their names say."""
    names = [str(name) for name in classes]
    if given is not None:
        if (given := unicodedata.normalize("NFC", given)) not in names:
            listed = " and ".join(map(show, names))
            raise InputError(f"positive is {show(given)}, and the classes are {listed}.")
        return names.index(given)
    if isinstance(classes[0], int):
        return 1  # The larger.
    words = [re.sub(r"^(is|label|class)[ _-]", "", name.casefold().strip()) for name in names]
    if {*words} == {"f", "m"}:
        return None
    first, second = map(_leaning, words, reversed(words))
    return None if first == second else int(second > first)


def _leaning(word: str, other: str) -> int:
    """1 for a class that is sought, -1 for the usual one, and 0 if the word does not say."""
    if re.match(USUAL, word) or re.match(SOUGHT, word):
        return -1 if re.match(USUAL, word) else 1
    if negated := NEGATION.fullmatch(word):
        return -_leaning(negated[1], "") or (-1 if negated[1] == other else 0)
    return 0


class _Renumbered(ConvertedTable):
    """Labels as one column, with each class moved to its place in `places`."""

    def __init__(self, labels: Table, places: list[int]) -> None:
        super().__init__(labels, 1, "int32")
        self._places = np.array([*places, NO_LABEL], np.int32)  # As an index, NO_LABEL is the last.

    def convert(self, values: NDArray[Any]) -> NDArray[Any]:
        values = np.nan_to_num(values, nan=NO_LABEL)
        if self.table.columns > 1:
            values = np.where(values.max(axis=1) == 1, values.argmax(axis=1), NO_LABEL)[:, None]
        return self._places.take(values.astype(int))

    def step(self, rows: int) -> int:
        return label_block_rows(self.table)

    def read_bytes(self, rows: int) -> int:
        return self.table.read_bytes(min(rows, self.step(rows))) + 8 * rows


@dataclass
class ClassFinder:
    build: Build
    settings: IngestSettings
    description: Description | None  # Of a user's own tables.

    def phases(self, graph: RawGraph) -> Phases[RawGraph]:
        """The graph with one-hot labels as classes and, of two classes, the positive one second."""
        if graph.carried:
            return graph
        stated = self.description or Description()
        if graph.labels and graph.labels.columns > 1:
            if stated.task == "multilabel":
                return graph
            if not (yield from self._ask("one-hot", graph, self._is_one_hot)):
                return graph
            classes = graph.classes or list(range(graph.labels.columns))
            graph = _with_classes(graph, classes, list(range(len(classes))))
        if graph.classes is None or len(graph.classes) != 2:
            return graph
        if (positive := positive_by_name(graph.classes, stated.positive)) is None:
            positive = yield from self._ask("rarer", graph, self._rarer_in_training)
        return graph if positive else _with_classes(graph, graph.classes[::-1], [1, 0])

    def _ask(self, name: str, graph: RawGraph, question: Callable[[RawGraph], int]) -> Phases[int]:
        assert graph.labels is not None
        rows = min(label_block_rows(graph.labels), graph.shape.predicted_nodes)
        work = unit(name, lambda: Receipt(found={"answer": question(graph)}))
        work_bytes = max(graph.labels.read_bytes(rows), split_bytes(graph, graph.shape.nodes))
        yield Phase("looking at the labels", [work], Memory(graph.held_bytes, work_bytes))
        return int(self.build.found(name)["answer"])

    def _is_one_hot(self, graph: RawGraph) -> bool:
        assert graph.labels is not None
        task = self.description and self.description.task
        has_any, has_none = False, np.zeros(graph.shape.nodes, bool)
        for start, values in label_blocks(graph.labels, graph.shape.predicted_nodes):
            counts = multiple_labels(graph.labels, start, values).sum(axis=1)
            if (counts > 1).any():
                if task is None:
                    return False
                place = graph.labels.place(start + int((counts > 1).argmax()))
                raise InputError(f"{place}: the node has several labels, and task is {task}.")
            has_any |= bool((counts == 1).any())
            has_none[start : start + len(counts)] = counts == 0
        if task or not has_any:
            return bool(task)
        has_none &= read_split(graph, self.settings)[0] != Split.NONE
        if has_none.any() and self.description:
            raise InputError(
                f"{graph.labels.place(int(has_none.argmax()))}: the labels are all 0, and no node "
                "has two. In dataset.yaml, say `task: multiclass` if they are one-hot and such a "
                "node is unlabelled, or `task: multilabel` if it has none of the classes."
            )
        return not has_none.any()

    def _rarer_in_training(self, graph: RawGraph) -> int:
        assert graph.labels is not None
        codes, sizes = read_split(graph, self.settings)[0], np.zeros(2, int)
        for start, values in label_blocks(graph.labels, graph.shape.predicted_nodes):
            training = values[codes[start : start + len(values)] == Split.TRAIN]
            sizes += (training == [0, 1]).sum(axis=0)
        return int(sizes[1] <= sizes[0])


def label_block_rows(labels: Table) -> int:
    return max(BLOCK_VALUES // labels.columns, 1)


def label_blocks(labels: Table, nodes: int) -> Iterator[tuple[int, NDArray[Any]]]:
    starts = range(0, nodes, rows := label_block_rows(labels))
    return ((start, labels.read(start, min(start + rows, nodes))) for start in starts)


def _with_classes(graph: RawGraph, classes: Classes, places: list[int]) -> RawGraph:
    assert graph.labels is not None
    shape, labels = replace(graph.shape, label_columns=1), _Renumbered(graph.labels, places)
    return replace(graph, shape=shape, labels=labels, classes=classes)
