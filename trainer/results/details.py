"""What lies behind a run's scores, for its report."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from trainer.data.batches import Loader, Tensors
from trainer.data.rows import Rows, fixed_sample, read_times
from trainer.metrics import metric_named
from trainer.results.quality import interval_offsets, quality
from trainer.results.reasons import Reasons, added_by_place, numbered, typical_rows
from trainer.runs.folder import Run
from trainer.tasks.base import Task
from trainer.tasks.scoring import ClassCounts, PredictionGroup, Scores
from trainer.training.learner import HELD_OUTPUTS, Outputs, Predictor

DEGREE_GROUPS = 5
WEIGHED_ROWS = 512
MOST_COLUMNS = 15
MOST_PERIODS, LEAST_PERIOD_ROWS = 12, 100
LEAST_WEIGHED_BATCH = 8  # A node is given the hop of another in its batch.


class Details:
    """Scores by class, degree and hop, over the seeds: of the test split, or else of validation."""

    def __init__(
        self, bundle: Bundle, task: Task, metric: str, threshold: float, splits: dict[str, Rows]
    ) -> None:
        """The threshold is that of the seeds' mean."""
        self._threshold = threshold
        self._metric, self.split = metric, "test" if len(splits["test"]) else "valid"
        self._manifest, self._degrees = bundle.manifest, bundle.array("degree")
        self._bundle, self._task, self._valid_rows = bundle, task, splits["valid"]
        self._rows = splits[self.split]
        self._held_rows = fixed_sample(self._rows, HELD_OUTPUTS // task.num_outputs)
        self._held: list[Tensor] = []  # Each seed's outputs for those.
        self._columns = Counter[tuple[str, int, bool]]()  # By name and hops.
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
        # By hop and by measure, a value a seed.
        self._hops: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def score(self, learner: Predictor, outputs: Iterable[Outputs], threshold: float) -> Scores:
        """One seed's scores on the whole split. Those of each degree group are kept."""
        whole = learner.task.scorer(self._metric, threshold)
        by_group = [learner.task.scorer(self._metric, threshold) for _ in self._groups]
        held = torch.empty(len(self._held_rows), self._task.num_outputs)
        for batch in outputs:
            whole.add(batch.values, batch.labels)
            values, labels = batch.values.cpu(), batch.labels.cpu()
            some = Outputs(batch.rows, values, values, labels).only(self._held_rows)
            held[self._held_rows.searchsorted(some.rows)] = some.values
            for index, scorer in enumerate(by_group):
                chosen = torch.from_numpy(self._group_of[batch.rows] == index)
                scorer.add(values[chosen], labels[chosen])
        for by_seed, scorer in zip(self._group_scores, by_group, strict=True):
            by_seed.append(scorer.scores().by_metric.get(self._metric))
        self._held.append(held)
        self._scores.append(whole.scores())
        return self._scores[-1]

    @torch.no_grad()
    def weigh_hops(self, learner: Predictor, loader: Loader) -> None:
        """A hop's influence is how far the predictions move when each node is given another's."""
        if not (names := learner.inputs.hop_names) or len(self._valid_rows) < 2:
            return

        def probabilities(tensors: Tensors) -> Tensor:
            return learner.task.probabilities(learner.infer(*tensors)[0])

        sample, rng = fixed_sample(self._valid_rows, WEIGHED_ROWS), np.random.default_rng(0)
        size = max(learner.scoring_batch_size, LEAST_WEIGHED_BATCH)
        moved, attentions = dict.fromkeys(names, 0.0), []
        for rows, tensors, labels in loader(sample, size, rng):
            others = torch.from_numpy(np.random.default_rng(0).permutation(len(rows)))
            before, others = probabilities(tensors), others.to(labels.device)
            hops = (hop for tensor in tensors for hop in tensor.unbind(dim=1))
            for name, hop in zip(names, hops, strict=True):
                original = hop.clone()
                hop.copy_(original[others])
                moved[name] += (probabilities(tensors) - before).abs().sum().item()
                hop.copy_(original)
            if (attention := learner.attention(*tensors)) is not None:
                attentions.append(attention)
        for name, distance in moved.items():
            self._hops[name]["influence"].append(distance / (sum(moved.values()) or 1))
        if attentions:  # The label hops come last, and have none.
            for name, mean in zip(names, torch.cat(attentions).mean(dim=0).tolist(), strict=False):
                self._hops[name]["attention"].append(mean)

    def weigh_columns(self, learner: Predictor, run: Run) -> None:
        """A column's importance at a hop is the mean size of its part in the rows' reasons."""
        if not learner.can_explain or not len(self._valid_rows):
            return
        reasons = Reasons(learner, self._bundle, typical_rows(run, learner, self._bundle))
        columns, column_of = numbered((c.column, c.hop, c.is_up_to_hop) for c in reasons.causes)
        loader = learner.inputs.loader(self._bundle)
        for batch in learner.outputs(loader, fixed_sample(self._valid_rows, WEIGHED_ROWS)):
            sizes = added_by_place(reasons.effects(batch), column_of, len(columns)).abs().sum(dim=0)
            self._columns.update(dict(zip(columns, sizes.tolist(), strict=True)))

    def headline(self, score: float | None) -> dict[str, Any]:
        """The keys of a result that say how much its score means."""
        if score is None:
            return {}
        task, metric, (outputs, labels) = self._task, metric_named(self._metric), self._averaged
        offsets = interval_offsets(
            task, self._metric, self._threshold, outputs, labels, len(self._rows)
        )
        low, high = (0, math.inf) if metric.kind == "error" else (-math.inf, metric.perfect)
        interval = offsets and [min(max(score + offset, low), high) for offset in offsets]
        return {f"{self.split}_interval": interval, "base_rate": task.base_rate(labels)}

    @cached_property
    def _averaged(self) -> tuple[Tensor, Tensor]:
        """The outputs that `predict` would give, and their labels, once every seed is scored."""
        labels = torch.from_numpy(self._bundle.array("labels")[self._held_rows])
        return self._task.average(torch.stack(self._held)), labels

    def _by_time(self) -> list[dict[str, Any]]:
        """Periods with about equal counts of rows. Rows of one time stay together."""
        if not (self._manifest.is_timed and self._held):
            return []
        times, (outputs, labels) = read_times(self._bundle).take(self._held_rows), self._averaged
        earlier_rows = pc.rank(times, tiebreaker="min").to_numpy().astype(np.int64) - 1
        count = min(max(len(times) // LEAST_PERIOD_ROWS, 2), MOST_PERIODS)
        period_of, periods = earlier_rows * count // len(times), []
        for rows in (np.flatnonzero(period_of == period) for period in np.unique(period_of)):
            score = self._task.score(self._metric, self._threshold, outputs[rows], labels[rows])
            ends = (_show_time(end.as_py()) for end in pc.min_max(times.take(rows)).values())
            periods.append(
                dict(zip(("first", "last"), ends, strict=True))
                | {"nodes": len(rows), "base_rate": self._task.base_rate(labels[rows])}
                | {"score": score}
            )
        return periods

    def summary(self) -> dict[str, Any]:
        confusion, total = Counter[tuple[int, int]](), self._columns.total()
        for scores in self._scores:
            confusion.update({(true, found): rows for true, found, rows in scores.confusion})
        return {
            "split": self.split,
            "classes": self._manifest.classes,
            "bundle_settings": self._manifest.settings,
            "by_class": _by_class([s.class_counts for s in self._scores if s.class_counts]),
            "by_prediction": [
                PredictionGroup(*np.mean(by_seed, axis=0).tolist())._asdict()
                for by_seed in zip(*(s.by_prediction for s in self._scores), strict=True)
            ],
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
                {"name": name} | {key: fmean(by_seed) for key, by_seed in measures.items()}
                for name, measures in self._hops.items()
            ],
            "columns": [
                {"name": name, "hop": hop, "is_up_to_hop": is_up_to, "share": size / total}
                for (name, hop, is_up_to), size in self._columns.most_common(MOST_COLUMNS)
                if size
            ],
            "by_time": self._by_time(),
            "ranked_nodes": len(self._held_rows),
        } | (quality(self._task, *self._averaged) if self._held else {})


def _show_time(time: datetime | float) -> str:
    if isinstance(time, datetime):
        return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
    return np.format_float_positional(time, trim="-")


def _by_class(by_seed: list[ClassCounts]) -> list[dict[str, float | None]]:
    """From the counts of all the seeds together."""
    if not by_seed:
        return []
    pooled, seeds = ClassCounts(*np.sum(by_seed, axis=0)), len(by_seed)
    columns = (counts.tolist() for counts in (*pooled, pooled.f1))
    return [
        {
            "nodes": true // seeds,
            "predicted": predicted / seeds,
            "correct": correct / seeds,
            "precision": correct / predicted if predicted else None,
            "recall": correct / true if true else None,
            "f1": f1 if true or predicted else None,
        }
        for true, predicted, correct, f1 in zip(*columns, strict=True)
    ]
