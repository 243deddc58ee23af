"""A report's tables of classes. Of very many classes they show the largest."""

from collections import Counter
from typing import Any, NamedTuple

MOST_ROWS = 500
MOST_IN_MATRIX = 40
MOST_WITH_NUMBERS = 16
OTHERS = -1


class Matrix(NamedTuple):
    names: list[str | None]  # None stands for all the classes that are not shown.
    rows: list[list[tuple[float, float]]]  # Nodes, and their share of the true class.

    @property
    def has_numbers(self) -> bool:
        return len(self.names) <= MOST_WITH_NUMBERS


def class_rows(details: dict[str, Any], nodes: int) -> list[dict[str, Any]]:
    rows = []
    for index in _largest(details, MOST_ROWS):
        row = details["by_class"][index]
        missed, false = row["nodes"] - row["correct"], row["predicted"] - row["correct"]
        counts = {"missed": missed, "false": false, "rejected": nodes - row["nodes"] - false}
        rows.append(row | counts | {"name": str(details["classes"][index])})
    return rows


def confusion_matrix(details: dict[str, Any]) -> Matrix | None:
    """None when a node can have several classes."""
    if not details["confusion"]:
        return None
    shown, cells = _largest(details, MOST_IN_MATRIX), Counter[tuple[int, int]]()
    for *pair, nodes in details["confusion"]:
        true, predicted = (index if index in shown else OTHERS for index in pair)
        cells[true, predicted] += nodes
    if any(OTHERS in pair for pair in cells):
        shown.append(OTHERS)
    rows = [[cells[true, predicted] for predicted in shown] for true in shown]
    return Matrix(
        [None if index == OTHERS else str(details["classes"][index]) for index in shown],
        [[(nodes, nodes / (sum(row) or 1)) for nodes in row] for row in rows],
    )


def _largest(details: dict[str, Any], most: int) -> list[int]:
    """In the classes' own order."""
    by_class = details["by_class"]
    return sorted(sorted(range(len(by_class)), key=lambda index: -by_class[index]["nodes"])[:most])
