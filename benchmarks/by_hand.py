"""What an expert would try first on a folder of tables, with pandas, SciPy and LightGBM.

python -m benchmarks.by_hand FOLDER SEED

It is the better, on validation, of two models. One is label propagation. The other is LightGBM on a
node's columns, the statistics of its edges, and its neighbours' mean, least and largest values.
"""

import json
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import yaml
from scipy import sparse
from sklearn import metrics
from sklearn.feature_extraction.text import CountVectorizer

WORDS = 1000
STEPS = 50
MOST_TREES = 4000  # A round has one for each class.
ALPHAS = (0.5, 0.8, 0.9, 0.99)
SPLITS = ("train", "valid", "test")


class Graph:
    """The nodes of the first type, which have the labels, come first."""

    def __init__(self, folder: Path) -> None:
        described = yaml.safe_load((folder / "dataset.yaml").read_text())
        types = described.get("node_types") or {"node": described["nodes"]}
        relations = described.get("relations") or {"edges": described["edges"]}
        first, keys = next(iter(types.items()))
        self.nodes = pd.read_csv(folder / keys["files"], dtype={"id": str})
        self.text, self.is_regression = keys.get("text", []), "task" in described

        tables = []
        for keys in relations.values():
            table = pd.read_csv(folder / keys["files"], dtype={"source": str, "target": str})
            for end, kind in zip(
                ("source", "target"), keys.get("between", [first] * 2), strict=True
            ):
                table[end] = f"{kind}:" + table[end]
            tables.append(
                (table, table[keys["weight"]] if "weight" in keys else np.ones(len(table)))
            )
        ends = [table[end] for table, _ in tables for end in ("source", "target")]
        ids = pd.Index(pd.concat([f"{first}:" + self.nodes["id"], *ends]).unique())

        self.adjacency, statistics = sparse.csr_array((len(ids), len(ids))), []
        for table, weights in tables:
            places = [ids.get_indexer(table.pop(end)) for end in ("source", "target")]
            self.adjacency += sparse.csr_array((weights, places), self.adjacency.shape)
            for end in places:
                groups = table.groupby(end)
                statistics.append(groups.size().reindex(range(len(ids)), fill_value=0))
                statistics += [groups[c].agg(["sum", "mean", "min", "max"]) for c in table]
        self.adjacency += self.adjacency.T
        self.statistics = pd.concat(statistics, axis=1).sort_index().to_numpy(np.float32)

        labels = self.nodes.pop("label")
        split = self.nodes.pop("split").where(labels.notna())
        self.rows = {name: np.flatnonzero(split == name) for name in SPLITS}
        self.labels = labels.to_numpy() if self.is_regression else pd.factorize(labels, True)[0]
        self.classes = 1 if self.is_regression else self.labels.max() + 1

    def scores(self, predicted: np.ndarray) -> dict[str, float]:
        def score(true: np.ndarray, found: np.ndarray) -> float:
            if self.is_regression:
                return metrics.r2_score(true, found)
            if self.classes == 2:
                return metrics.roc_auc_score(true, found[:, 1])
            return metrics.accuracy_score(true, found.argmax(axis=1))

        return {k: score(self.labels[self.rows[k]], predicted[self.rows[k]]) for k in SPLITS[1:]}


def propagated(graph: Graph, alpha: float) -> np.ndarray:
    scale = sparse.diags_array(graph.adjacency.sum(axis=1).clip(min=1e-12) ** -0.5)
    step = (scale @ graph.adjacency @ scale).astype(np.float32)
    train, labels = graph.rows["train"], graph.labels[graph.rows["train"]]
    known = labels[:, None] if graph.is_regression else np.eye(graph.classes)[labels]
    start = np.zeros((step.shape[0], known.shape[1] + 1), np.float32)
    start[train, :-1], start[train, -1] = known, 1
    spread = start
    for _ in range(STEPS):
        spread = alpha * (step @ spread) + (1 - alpha) * start
    return (spread[:, :-1] + 1e-9 * known.mean(axis=0)) / (spread[:, -1:] + 1e-9)


def features(graph: Graph) -> np.ndarray:
    table, adjacency = graph.nodes.drop(columns="id"), graph.adjacency
    words = [
        CountVectorizer(binary=True, max_features=WORDS).fit_transform(table.pop(name).fillna(""))
        for name in graph.text
    ]
    numbers = table.select_dtypes("number")
    others = table.drop(columns=numbers.columns)
    flags = [pd.get_dummies(others).to_numpy()] if len(others.columns) else []
    own = np.hstack([numbers.to_numpy(), *flags, *(each.toarray() for each in words)])
    values = np.full((adjacency.shape[0], own.shape[1]), np.nan, np.float32)
    values[: len(own)] = own
    values = np.hstack([graph.statistics, values])

    with np.errstate(invalid="ignore"):
        mean = (adjacency @ np.nan_to_num(values)) / (adjacency @ ~np.isnan(values))
    # The least and the largest of a 0/1 column add nothing to its mean.
    around = values[:, : graph.statistics.shape[1] + numbers.shape[1]][adjacency.indices]
    starts, is_alone = (
        adjacency.indptr[:-1].clip(max=len(around) - 1),
        np.diff(adjacency.indptr) == 0,
    )
    ends = [
        np.where(is_alone[:, None], np.nan, f.reduceat(around, starts)) for f in (np.fmin, np.fmax)
    ]
    return np.hstack([values, mean, *ends])[: len(own)].astype(np.float32)


def boosted(graph: Graph, seed: int) -> np.ndarray:
    inputs, (train, valid, _) = features(graph), graph.rows.values()
    kind = lightgbm.LGBMRegressor if graph.is_regression else lightgbm.LGBMClassifier
    model = kind(
        n_estimators=min(2000, MOST_TREES // graph.classes),
        learning_rate=0.05,
        colsample_bytree=0.5,
        subsample=0.8,
        subsample_freq=1,
        min_child_samples=min(len(train) // 20, 20),
        reg_lambda=1,
        random_state=seed,
        verbose=-1,
    )
    model.fit(
        inputs[train],
        graph.labels[train],
        eval_X=inputs[valid],
        eval_y=graph.labels[valid],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return model.predict(inputs) if graph.is_regression else model.predict_proba(inputs)


def main() -> None:
    graph = Graph(Path(sys.argv[1]))
    tried = [{"model": "propagation"} | graph.scores(propagated(graph, a)) for a in ALPHAS]
    tried.append({"model": "LightGBM"} | graph.scores(boosted(graph, int(sys.argv[2]))))
    print(json.dumps(max(tried, key=lambda scores: scores["valid"])))


if __name__ == "__main__":
    main()
