"""What lies behind a run's score: by class, by degree and by hop. It is gathered over the seeds."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.batches import Batch, Batches, Inputs, Rows, fixed_sample
from trainer.config import Metric
from trainer.inference import Inferred, batch_size_of
from trainer.metrics import ClassCounts, Scorer
from trainer.models.base import Model
from trainer.models.hop_model import HopModel

DEGREE_GROUPS = 5
WEIGHED_ROWS = 512
LEAST_WEIGHED_BATCH = 8  # A node is given the hop of another in its batch.


class Details:
    """Of the test split or, where that has no labels, of the validation split."""

    def __init__(self, bundle: Bundle, metric: Metric, splits: dict[str, Rows]) -> None:
        self._metric, self.split = metric, "test" if len(splits["test"]) else "valid"
        self._manifest, self._degrees = bundle.manifest, bundle.array("degree")
        self._valid_rows, rows = splits["valid"], splits[self.split]
        # Equal groups, from the lowest degree up. Nodes of one degree may fall in two.
        # Chance decides which: the order of a file that is sorted by label would part the classes.
        rows = np.random.default_rng(0).permutation(rows)
        order = rows[np.argsort(self._degrees[rows], kind="stable")]
        self._groups = [group for group in np.array_split(order, DEGREE_GROUPS) if len(group)]
        self._group_of = np.zeros(len(self._degrees), np.int8)
        for index, group in enumerate(self._groups):
            self._group_of[group] = index
        self._group_scores: list[list[float | None]] = []
        self._counts: list[ClassCounts] = []
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._hops: list[dict[str, dict[str, float]]] = []

    def watch(self, outputs: Iterator[Inferred], whole: Scorer) -> Iterator[Inferred]:
        """Hands on one seed's outputs, which the caller adds to `whole`."""
        scorers = [Scorer(self._manifest, self._metric, whole.threshold) for _ in self._groups]
        for batch in outputs:
            logits, labels = batch.logits.cpu(), batch.labels.cpu()
            for index, scorer in enumerate(scorers):
                chosen = torch.from_numpy(self._group_of[batch.rows] == index)
                scorer.add(logits[chosen], labels[chosen])
            yield batch
        self._group_scores.append([scorer.scores().get(self._metric) for scorer in scorers])
        self._counts.append(whole.class_counts())
        if self._manifest.task != "multilabel":
            self._confusion.update({(true, found): n for true, found, n in whole.confusion()})

    def weigh_hops(self, model: Model, batches: Batches) -> None:
        if isinstance(model, HopModel) and len(self._valid_rows) > 1:
            rows, rng = fixed_sample(self._valid_rows, WEIGHED_ROWS), np.random.default_rng(0)
            shuffled = batches(rows, max(batch_size_of(model), LEAST_WEIGHED_BATCH), rng)
            self._hops.append(_weigh(model, shuffled, self._manifest.task == "multilabel"))

    def summary(self) -> dict[str, Any]:
        seeds = len(self._counts)
        return {
            "split": self.split,
            "classes": self._manifest.classes,
            "bundle_settings": self._manifest.settings,
            "by_class": self._by_class(),
            "by_degree": [
                {
                    "min_degree": int(self._degrees[group[0]]),
                    "max_degree": int(self._degrees[group[-1]]),
                    "nodes": len(group),
                    self.split: None if None in scores else fmean(scores),
                }
                for group, scores in zip(
                    self._groups, zip(*self._group_scores, strict=True), strict=True
                )
            ],
            "confusion": [[*pair, n / seeds] for pair, n in sorted(self._confusion.items())],
            "hops": [
                {"name": name}
                | {key: fmean(seed[name][key] for seed in self._hops) for key in weights}
                for name, weights in (self._hops[0] if self._hops else {}).items()
            ],
        }

    def _by_class(self) -> list[dict[str, float | None]]:
        """From the counts of all the seeds together."""
        if not self._counts:
            return []
        pooled = ClassCounts(*np.sum(self._counts, axis=0))
        return [
            {
                "nodes": true // len(self._counts),
                "predicted": predicted / len(self._counts),
                "correct": correct / len(self._counts),
                "precision": correct / predicted if predicted else None,
                "recall": correct / true if true else None,
                "f1": f1 if true or predicted else None,
            }
            for true, predicted, correct, f1 in zip(
                *(x.tolist() for x in (*pooled, pooled.f1)), strict=True
            )
        ]


@torch.no_grad()
def _weigh(
    model: HopModel, batches: Iterator[Batch], is_multilabel: bool
) -> dict[str, dict[str, float]]:
    """A hop's influence is how far the probabilities move when each node is given another's."""

    def probabilities(inputs: Inputs) -> Tensor:
        logits: Tensor = model(*inputs)
        return logits.sigmoid() if is_multilabel else logits.softmax(dim=1)

    hop_names = [f"hop {n}" for n in model.hops]
    names = hop_names + [f"label hop {n + 1}" for n in range(model.label_hops)]
    moved, attentions = dict.fromkeys(names, 0.0), []
    for rows, inputs, _ in batches:
        others = torch.from_numpy(np.random.default_rng(0).permutation(len(rows))).to(model.device)
        before = probabilities(inputs)
        hops = (hop for values in inputs for hop in values.unbind(dim=1))
        for name, hop in zip(names, hops, strict=True):
            original = hop.clone()
            hop.copy_(original[others])
            moved[name] += (probabilities(inputs) - before).abs().sum().item()
            hop.copy_(original)
        if (attention := model.attention(*inputs)) is not None:
            attentions.append(attention)
    total = sum(moved.values()) or 1
    weights = {name: {"influence": distance / total} for name, distance in moved.items()}
    if attentions:
        for name, mean in zip(hop_names, torch.cat(attentions).mean(dim=0).tolist(), strict=True):
            weights[name]["attention"] = mean
    return weights
