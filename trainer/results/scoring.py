"""Scores a trained learner on a bundle's validation and test rows."""

from collections.abc import Iterator
from functools import partial

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from trainer.data.extremes import describe_row, extreme_value_advice
from trainer.data.loaders import Loader
from trainer.data.rows import Rows
from trainer.results.details import Details
from trainer.tasks.thresholds import probability_of
from trainer.training.learner import Learner
from trainer.training.outputs import Outputs, score
from trainer.training.training_set import scored_rows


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
        new_scorer = partial(task.scorer, metric, threshold)
        if details and split == details.split:
            by_metric = details.score(new_scorer, outputs).by_metric
        else:
            by_metric = score(new_scorer(), outputs).by_metric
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
