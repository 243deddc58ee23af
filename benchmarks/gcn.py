"""PyG's GCN on a whole graph in memory, tuned by the search that `trainer tune` uses.

python -m benchmarks.gcn GRAPH STATE.json --trials N --seeds N

It has what Hopmill's models have: the graph made undirected, features standardised unless they are
0/1, dropout on those that are, class weights, and the epoch and the threshold chosen on validation.
"""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch_geometric.nn import GCN, GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import remove_self_loops, sort_edge_index, to_undirected

from hopmill.files import write_json
from trainer.experiments.tune import next_settings
from trainer.models.adjacency import Adjacency, spread
from trainer.models.base import Dropout
from trainer.settings import Range
from trainer.tasks import task_of
from trainer.tasks.classification import WEIGHT_POWERS
from trainer.training.learner import History
from trainer.training.state import on_cpu

EPOCHS, PATIENCE = 500, 60  # The most that Hopmill's models get, though theirs have several steps.
# The first trial is Kipf and Welling's model, made wider.
FIRST = {
    "num_layers": 2,
    "hidden": 128,
    "dropout": 0.5,
    "learning_rate": 0.01,
    "weight_decay": 5e-4,
    "norm": "none",
    "jk": "none",
    "class_weights": "none",
}
SPACE = {
    "num_layers": Range(2, 4),
    "hidden": (64, 128, 256),
    "dropout": Range(0.0, 0.9),
    "learning_rate": Range(2e-3, 3e-2, is_log=True),
    "weight_decay": Range(1e-6, 1e-2, is_log=True),
    "norm": ("none", "layer_norm"),
    "jk": ("none", "cat"),
}


class QuickConv(GCNConv):
    """PyG's layer, computed sooner. Its own sparse product transposes the matrix in every step."""

    def forward(
        self, x: torch.Tensor, edge_index: SimpleNamespace, edge_weight: None
    ) -> torch.Tensor:
        if x is edge_index.features:  # S X never changes.
            return self.lin(edge_index.spread_features) + self.bias
        return spread(edge_index, self.lin(x)) + self.bias


class QuickGCN(GCN):
    def init_conv(self, in_channels: int, out_channels: int, **_: Any) -> GCNConv:
        return QuickConv(in_channels, out_channels)


class Graph:
    def __init__(self, folder: Path) -> None:
        def read(pattern: str) -> np.ndarray:
            return pd.read_csv(next(folder.glob(pattern)), header=None).to_numpy(copy=True)

        x, labels = torch.tensor(read("raw/node-feat.*")).float(), read("raw/node-label.*")
        self.rows = {name: read(f"split/*/{name}.*")[:, 0] for name in ("train", "valid", "test")}
        self.is_binary = bool(((x == 0) | (x == 1)).all())
        self._ones, self._dropped = x.ravel().nonzero()[:, 0], torch.zeros(x.shape)
        if not self.is_binary:
            deviation, mean = torch.std_mean(x[self.rows["train"]], dim=0)
            x = (x - mean) / deviation.clamp(min=1e-12)
        self.x, self.labels = x, torch.tensor(np.nan_to_num(labels, nan=-1)).long().squeeze(1)
        count = labels.shape[1] if labels.shape[1] > 1 else int(self.labels.max()) + 1
        task = "multilabel" if labels.shape[1] > 1 else "binary" if count == 2 else "multiclass"
        self.task = task_of(SimpleNamespace(task=task, classes=range(count)))
        self.metric = self.task.metrics[0]
        self.edges = to_undirected(remove_self_loops(torch.tensor(read("raw/edge.*").T))[0])
        (rows, columns), values = sort_edge_index(*gcn_norm(self.edges, num_nodes=len(x)))
        matrix = Adjacency(torch.searchsorted(rows, torch.arange(len(x) + 1)), columns, values)
        self.adjacency = SimpleNamespace(
            **matrix._asdict(), features=x, spread_features=spread(matrix, x)
        )

    def model(self, settings: dict[str, Any], kind: type[GCN] = QuickGCN) -> GCN:
        optional = {key: settings[key] for key in ("norm", "jk") if settings[key] != "none"}
        sizes = self.x.shape[1], settings["hidden"], settings["num_layers"], len(self.task.classes)
        model = kind(*sizes, norm_kwargs={"mode": "node"}, **optional)
        model.dropout = Dropout(settings["dropout"])
        return model

    def dropped(self, share: float) -> torch.Tensor:
        """Dropout on 0/1 features, which need draw only for the ones."""
        if not share:
            return self.x
        self._dropped.view(-1)[self._ones] = Dropout(share)(torch.ones(len(self._ones)))
        return self._dropped

    def weights(self, kind: str) -> torch.Tensor | None:
        if kind == "none":
            return None
        labels = self.labels[self.rows["train"]]
        counts = labels.sum(0) if labels.ndim == 2 else labels.bincount()
        others = len(labels) - counts if labels.ndim == 2 else len(labels) / len(counts)
        return (others / counts.clamp(min=1)) ** WEIGHT_POWERS[kind]

    @torch.no_grad()
    def score(self, model: GCN, split: str, threshold: float | None) -> dict[str, float]:
        scorer, rows = self.task.scorer(self.metric, threshold), self.rows[split]
        scorer.add(model.eval()(self.x, self.adjacency)[rows], self.labels[rows])
        scores = scorer.scores()
        found = {split: scores.by_metric[self.metric], f"{split}_loss": scores.by_metric["loss"]}
        return found | {"threshold": scores.threshold}


def train(graph: Graph, settings: dict[str, Any], seed: int) -> tuple[GCN, dict[str, float]]:
    torch.manual_seed(seed)
    model, history, rows = graph.model(settings), History(), graph.rows["train"]
    rate, decay = settings["learning_rate"], settings["weight_decay"]
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, weight_decay=decay, fused=True)
    weights = graph.weights(settings["class_weights"])
    while history.epochs_left(EPOCHS, PATIENCE):
        optimizer.zero_grad()
        logits = model.train()(graph.dropped(settings.get("input_dropout", 0)), graph.adjacency)
        graph.task.loss(logits[rows], graph.labels[rows], weights).backward()
        optimizer.step()
        if history.add(graph.score(model, "valid", None)):
            best_weights = on_cpu(model.state_dict())
    model.load_state_dict(best_weights)
    return model, history.best | {"best_epoch": history.best_epoch + 1}


def check_against_the_stock_model(graph: Graph) -> None:
    settings = FIRST | {"hidden": 8, "norm": "layer_norm", "jk": "cat"}
    quick, stock = graph.model(settings).eval(), graph.model(settings, GCN).eval()
    stock.load_state_dict(quick.state_dict())
    outputs = quick(graph.x, graph.adjacency), stock(graph.x, graph.edges)
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    for output in outputs:
        output.square().mean().backward()
    gradients = ([weight.grad for weight in model.parameters()] for model in (quick, stock))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("state", type=Path, help="Holds the results. Give it again to resume.")
    parser.add_argument("--trials", type=int, required=True)
    parser.add_argument("--seeds", type=int, required=True)
    options = parser.parse_args()
    graph, path = Graph(options.graph), options.state
    check_against_the_stock_model(graph)
    state = json.loads(path.read_text()) if path.exists() else {"trials": [], "seeds": []}
    trials, space = state["trials"], dict(SPACE)
    first = FIRST | ({"input_dropout": 0.5} if graph.is_binary else {})
    if graph.is_binary:
        space["input_dropout"] = Range(0.0, 0.9)
    if graph.metric != "accuracy":
        space["class_weights"] = ("none", *WEIGHT_POWERS)
    while len(trials) < options.trials:
        finished = [(trial["settings"], trial["valid"]) for trial in trials]
        settings = first | (next_settings(space, finished, seed=0) if trials else {})
        trials.append({"settings": settings} | train(graph, settings, seed=0)[1])
        write_json(path, state)
    settings = max(trials, key=lambda trial: (trial["valid"], -trial["valid_loss"]))["settings"]
    if state.get("settings") != settings:
        state |= {"settings": settings, "seeds": []}
    for seed in range(len(state["seeds"]), options.seeds):
        model, best = train(graph, settings, seed)
        state["seeds"].append(best | graph.score(model, "test", best["threshold"]))
        write_json(path, state)


if __name__ == "__main__":
    main()
