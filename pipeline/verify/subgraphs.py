"""Recomputes some PPR lists of a subgraphs bundle, from the bundle's own graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Bundle

MAX_EDGES_PUSHED = 500_000  # For one list. What is then left unpushed widens the bound.
ROUNDING = 1e-6


class _Graph:
    """With its coarse nodes."""

    def __init__(self, bundle: Bundle) -> None:
        self._indptr, self._indices = bundle.array("indptr"), bundle.array("indices")
        self._part, self._pairs = bundle.array("part"), bundle.array("coarse_edges")
        self._coarse_degrees = np.zeros(len(bundle.array("coarse_features")), np.int64)
        if len(self._coarse_degrees):
            for ends in (self._part, self._pairs.ravel()):
                np.add.at(self._coarse_degrees, ends, 1)

    def degree(self, node: int) -> int:
        if node >= len(self._part):
            return int(self._coarse_degrees[node - len(self._part)])
        return int(self._indptr[node + 1] - self._indptr[node]) + bool(len(self._coarse_degrees))

    def neighbours(self, node: int) -> list[int]:
        nodes = len(self._part)
        if node >= nodes:
            joined = self._pairs[:, ::-1][self._pairs == node - nodes].astype(np.int64)
            members = np.flatnonzero(self._part == node - nodes)
            return [*members.tolist(), *(nodes + joined).tolist()]
        coarse = [nodes + int(self._part[node])] if len(self._coarse_degrees) else []
        return [*self._indices[self._indptr[node] : self._indptr[node + 1]].tolist(), *coarse]


def wrong_lists(bundle: Bundle, rows: NDArray[Any]) -> Iterator[int]:
    """Each score is a lower bound that is short by at most epsilon times its node's degree."""
    graph, settings = _Graph(bundle), bundle.manifest.settings
    for row in rows.tolist():
        target = int(bundle.array("node_index")[row])
        least, left_epsilon = _push(graph, target, settings["ppr.alpha"], settings["ppr.epsilon"])
        nodes, listed = (bundle.array(name)[row].tolist() for name in ("ppr_nodes", "ppr_scores"))
        scores = {node: score for node, score in zip(nodes, listed, strict=True) if node >= 0}
        for node in least.keys() | scores.keys():
            degree = graph.degree(node)
            too_high = scores.get(node, 0) - least[node] - left_epsilon * degree
            too_low = least[node] - scores.get(node, listed[-1]) - settings["ppr.epsilon"] * degree
            if max(too_high, too_low) > ROUNDING:
                yield row
                break


def _push(
    graph: _Graph, target: int, alpha: float, epsilon: float
) -> tuple[defaultdict[int, float], float]:
    """In sweeps. Returns lower bounds, and the largest residual left for each unit of degree."""
    scores: defaultdict[int, float] = defaultdict(float)
    residuals: defaultdict[int, float] = defaultdict(float, {target: 1.0})
    if not graph.degree(target):
        return residuals, 0.0
    due, pushed = [target], 0
    while due and pushed < MAX_EDGES_PUSHED:
        for node in due:
            residual, neighbours = residuals.pop(node), graph.neighbours(node)
            scores[node] += alpha * residual
            for neighbour in neighbours:
                residuals[neighbour] += (1 - alpha) * residual / len(neighbours)
            pushed += len(neighbours)
        large = (node for node, residual in residuals.items() if residual >= epsilon)
        due = [node for node in large if residuals[node] >= epsilon * graph.degree(node)]
    return scores, max((r / graph.degree(node) for node, r in residuals.items()), default=0.0)
