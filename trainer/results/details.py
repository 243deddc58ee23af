"""What lies behind a run's score: by class, by degree and by hop. It is gathered over the seeds."""

from collections import Counter
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.loaders import Batch, Loader, Tensors
from trainer.data.rows import Rows, fixed_sample
from trainer.tasks.scoring import ClassCounts, Scorer, Scores
from trainer.training.learner import Learner
from trainer.training.outputs import Outputs

DEGREE_GROUPS = 5
WEIGHED_ROWS = 512
LEAST_WEIGHED_BATCH = 8  # A node is given the hop of another in its batch.


class Details:
    """Of the test split or, where that has no labels, of the validation split."""

    def __init__(self, bundle: Bundle, metric: str, splits: dict[str, Rows]) -> None:
        self._metric, self.split = metric, "test" if len(splits["test"]) else "valid"
        self._manifest, self._degrees = bundle.manifest, bundle.array("degree")
        self._valid_rows = splits["valid"]
        # Equal groups, from the lowest degree up. Nodes of one degree may fall in two.
        # Chance decides which: the order of a file that is sorted by label would part the classes.
        rows = np.random.default_rng(0).permutation(splits[self.split])
        order = rows[np.argsort(self._degrees[rows], kind="stable")]
        self._groups = [group for group in np.array_split(order, DEGREE_GROUPS) if len(group)]
        self._group_of = np.zeros(len(self._degrees), np.int8)
        for index, group in enumerate(self._groups):
            self._group_of[group] = index
        self._group_scores: list[list[Any]] = [[] for _ in self._groups]  # A score a seed.
        self._scores: list[Scores] = []
        self._hops: list[dict[str, dict[str, float]]] = []

    def score(self, new_scorer: Callable[[], Scorer], outputs: Iterable[Outputs]) -> Scores:
        """One seed's scores on the whole split. Those of each degree group are kept."""
        whole, by_group = new_scorer(), [new_scorer() for _ in self._groups]
        for batch in outputs:
            whole.add(batch.values, batch.labels)
            values, labels = batch.values.cpu(), batch.labels.cpu()
            for index, scorer in enumerate(by_group):
                chosen = torch.from_numpy(self._group_of[batch.rows] == index)
                scorer.add(values[chosen], labels[chosen])
        for by_seed, scorer in zip(self._group_scores, by_group, strict=True):
            by_seed.append(scorer.scores().by_metric.get(self._metric))
        self._scores.append(whole.scores())
        return self._scores[-1]

    def weigh_hops(self, learner: Learner, loader: Loader) -> None:
        if learner.inputs.hop_names and len(self._valid_rows) > 1:
            rows, rng = fixed_sample(self._valid_rows, WEIGHED_ROWS), np.random.default_rng(0)
            batches = loader(rows, max(learner.scoring_batch_size, LEAST_WEIGHED_BATCH), rng)
            self._hops.append(_hop_weights(learner, batches))

    def summary(self) -> dict[str, Any]:
        confusion = Counter[tuple[int, int]]()
        for scores in self._scores:
            confusion.update({(true, found): rows for true, found, rows in scores.confusion})
        return {
            "split": self.split,
            "classes": self._manifest.classes,
            "bundle_settings": self._manifest.settings,
            "by_class": _by_class([s.class_counts for s in self._scores if s.class_counts]),
            "by_degree": [
                {
                    "min_degree": int(self._degrees[group[0]]),
                    "max_degree": int(self._degrees[group[-1]]),
                    "nodes": len(group),
                    self.split: None if None in by_seed else fmean(by_seed),
                }
                for group, by_seed in zip(self._groups, self._group_scores, strict=True)
            ],
            "confusion": [[*pair, n / len(self._scores)] for pair, n in sorted(confusion.items())],
            "hops": [
                {"name": name}
                | {key: fmean(seed[name][key] for seed in self._hops) for key in weights}
                for name, weights in (self._hops[0] if self._hops else {}).items()
            ],
        }


def _by_class(by_seed: list[ClassCounts]) -> list[dict[str, float | None]]:
    """From the counts of all the seeds together."""
    if not by_seed:
        return []
    pooled, seeds = ClassCounts(*np.sum(by_seed, axis=0)), len(by_seed)
    return [
        {
            "nodes": true // seeds,
            "predicted": predicted / seeds,
            "correct": correct / seeds,
            "precision": correct / predicted if predicted else None,
            "recall": correct / true if true else None,
            "f1": f1 if true or predicted else None,
        }
        for true, predicted, correct, f1 in zip(
            *(x.tolist() for x in (*pooled, pooled.f1)), strict=True
        )
    ]


@torch.no_grad()
def _hop_weights(learner: Learner, batches: Iterable[Batch]) -> dict[str, dict[str, float]]:
    """A hop's influence is how far the probabilities move when each node is given another's."""

    def probabilities(tensors: Tensors) -> Tensor:
        return learner.task.probabilities(learner.infer(*tensors)[0])

    names = learner.inputs.hop_names
    moved, attentions = dict.fromkeys(names, 0.0), []
    for rows, tensors, labels in batches:
        others = torch.from_numpy(np.random.default_rng(0).permutation(len(rows))).to(labels.device)
        before = probabilities(tensors)
        hops = (hop for tensor in tensors for hop in tensor.unbind(dim=1))
        for name, hop in zip(names, hops, strict=True):
            original = hop.clone()
            hop.copy_(original[others])
            moved[name] += (probabilities(tensors) - before).abs().sum().item()
            hop.copy_(original)
        if (attention := learner.attention(*tensors)) is not None:
            attentions.append(attention)
    total = sum(moved.values()) or 1
    weights = {name: {"influence": distance / total} for name, distance in moved.items()}
    if attentions:  # The label hops come last, and have none.
        for name, mean in zip(names, torch.cat(attentions).mean(dim=0).tolist(), strict=False):
            weights[name]["attention"] = mean
    return weights
