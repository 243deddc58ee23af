"""`trainer evaluate`: a run's scores on the validation and test rows, and what lies behind them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.progress import say
from trainer.data.batches import Loader, Tensors
from trainer.data.rows import Rows, describe_row, extreme_value_advice, fixed_sample
from trainer.devices import INFERENCE_ADVICE, Loading, explaining_memory
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run
from trainer.runs.training_data import compare_with_training, held_out, is_split_anew
from trainer.tasks.scoring import ClassCounts, PredictionGroup, Scores, probability_of
from trainer.training.learner import Learner, Outputs, if_scorable, scored_rows

DEGREE_GROUPS = 5
WEIGHED_ROWS = 512
LEAST_WEIGHED_BATCH = 8  # A node is given the hop of another in its batch.


class Details:
    """Scores by class, degree and hop, over the seeds: of the test split, or else of validation."""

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
        # By hop and by measure, a value a seed.
        self._hops: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def score(self, learner: Learner, outputs: Iterable[Outputs], threshold: float) -> Scores:
        """One seed's scores on the whole split. Those of each degree group are kept."""
        whole = learner.task.scorer(self._metric, threshold)
        by_group = [learner.task.scorer(self._metric, threshold) for _ in self._groups]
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

    @torch.no_grad()
    def weigh_hops(self, learner: Learner, loader: Loader) -> None:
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

    def summary(self) -> dict[str, Any]:
        confusion = Counter[tuple[int, int]]()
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
        }


def evaluate(
    run: Run, bundle: Bundle, device: torch.device, loading: Loading = "auto"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each seed's scores, with their means; and the details for a report.

    A split that cannot be scored gets None.
    """
    record, best = run.record(), Checkpoint.best_of(run)
    metric, seeds = record.settings["metric"], dict[int, dict[str, float]]()
    with explaining_memory(device, INFERENCE_ADVICE):
        # First, since a bundle that does not suit the model cannot be compared with training's.
        learner = best.restore(run, bundle)
        relabelled = learner.task.relabelled(bundle)
        splits, findings = _rows_to_score(run, relabelled)
        details = Details(relabelled, metric, splits)
        for seed in record.seeds:
            saved = Checkpoint.load(run, seed)
            learner = saved.restore(run, bundle, loading).to(device)
            seeds[seed] = {"seed": seed, "best_epoch": saved.best_epoch, "epochs": saved.epochs}
            seeds[seed] |= score_splits(learner, relabelled, splits, saved.threshold, details)

    result: dict[str, Any] = {"metric": metric, "valid": None, "test": None}
    for key in seeds[best.seed]:
        if key.startswith(tuple(splits)):
            result[key] = fmean(entry[key] for entry in seeds.values())
        if key in splits:
            result[f"{key}_deviation"] = pstdev(entry[key] for entry in seeds.values())
    result |= node_counts(splits) | findings
    if learner.task.has_threshold:  # That of the seed that `predict` takes.
        result["threshold"] = seeds[best.seed]["threshold"]
    result |= learner.task.summary() | {
        "model": record.model,
        "parameters": learner.num_parameters(),
        "seeds": list(seeds.values()),
        "run": str(run.path),
    }
    return result, details.summary()


def _rows_to_score(run: Run, bundle: Bundle) -> tuple[dict[str, Rows], dict[str, Any]]:
    """Each split's rows, less those that the run has seen; and the result's keys about that.

    A key is None where the run cannot tell.
    """
    labelled = splits = scored_splits(bundle, run.record().settings["scored_nodes"])
    uses, moved, notes = compare_with_training(run, bundle)
    if uses is None and is_split_anew(run, bundle):
        raise InputError(
            f"{bundle.path} has this run's nodes with another split, and neither the run's own "
            "bundle nor a record of it is left to say which nodes it was trained on. A score "
            "could include them. Put its bundle back, or train again."
        )
    for note in notes:
        say(note)
    if uses is not None:
        splits = held_out(labelled, uses, bundle, say)
    findings: dict[str, Any] = {
        f"{split}_nodes_left_out": None if uses is None else len(labelled[split]) - len(rows)
        for split, rows in splits.items()
    }
    findings["moved"] = None if moved is None else [move._asdict() for move in moved]
    return {split: if_scorable(bundle, rows) for split, rows in splits.items()}, findings


def scored_splits(bundle: Bundle, most: int | None) -> dict[str, Rows]:
    return {s.name.lower(): scored_rows(bundle, s, most) for s in (Split.VALID, Split.TEST)}


def node_counts(splits: dict[str, Rows]) -> dict[str, int]:
    return {f"{split}_nodes": len(rows) for split, rows in splits.items()}


def score_splits(
    learner: Learner,
    bundle: Bundle,
    splits: dict[str, Rows],
    threshold: float,
    details: Details | None = None,
) -> dict[str, float]:
    """One seed's entry in a result. Each split is read once, and that pass feeds the details."""
    task, metric, loader = learner.task, learner.settings.metric, learner.inputs.loader(bundle)
    groups = learner.inputs.batched_together(bundle)
    entry = {"threshold": probability_of(threshold)} if task.has_threshold else {}
    for split, rows in splits.items():
        if not len(rows):
            continue
        outputs = finite_outputs(learner, loader, groups.get(split, rows), bundle)
        if groups:
            outputs = map(partial(Outputs.only, rows=rows), outputs)
        if details and split == details.split:
            by_metric = details.score(learner, outputs, threshold).by_metric
        else:
            by_metric = learner.score(outputs, threshold).by_metric
        entry[split] = by_metric[metric]
        entry |= {f"{split}_{name}": value for name, value in by_metric.items() if name != metric}
    if details:
        details.weigh_hops(learner, loader)
    return entry


def finite_outputs(
    learner: Learner, loader: Loader, rows: Rows, bundle: Bundle
) -> Iterator[Outputs]:
    """Its outputs, with an error at the first that is not a finite number."""
    for batch in learner.outputs(loader, rows):
        is_finite = batch.values.isfinite().all(dim=1).cpu().numpy()
        if not is_finite.all():
            advice = extreme_value_advice(bundle) or (
                "Look for an extreme value in the columns of that node and of its neighbours, "
                "or train again with a lower learning_rate."
            )
            raise InputError(
                f"The model's output for {describe_row(bundle, batch.rows[is_finite.argmin()])} of "
                f"{bundle.path} is not a finite number, so nothing is scored or written. {advice}"
            )
        yield batch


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
