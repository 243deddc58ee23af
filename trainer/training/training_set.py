"""The rows that a model learns from, and those that it is chosen and scored on."""

from typing import NamedTuple, Self

import numpy as np

from hopmill.bundle import Bundle, Split, has_label
from hopmill.errors import InputError
from trainer.data.rows import Rows, fixed_sample
from trainer.tasks import task_of

POOL_PER_LABEL = 30  # Unlabelled rows. So memory follows the training set, and not the graph.


class TrainingSet(NamedTuple):
    """The rows that a model learns from and is chosen on. No test row is among them."""

    train_bundle: Bundle  # In inductive mode, it may be a graph of the training nodes alone.
    train_rows: Rows
    valid_bundle: Bundle
    valid_rows: Rows

    @classmethod
    def of(cls, bundle: Bundle, scored_nodes: int | None) -> Self:
        """Refuses a bundle that a model could not be trained or chosen on."""
        task, train_bundle = task_of(bundle.manifest), bundle.for_training()
        if not task.num_outputs:
            raise InputError(
                f"{bundle.path} has no labels. Name their column `label`, or give its name in "
                "dataset.yaml, and repeat `pipeline run`."
            )
        if not len(train_rows := train_bundle.labelled_rows(Split.TRAIN)):
            labelled = np.count_nonzero(has_label(bundle.array("labels")))
            raise InputError(
                f"{bundle.path} has no labelled training node, and {labelled:,} labelled in all. "
                "Label more nodes, or change the split."
            )
        if not task.can_train(train_bundle.array("labels"), train_rows):
            note = " Note that a label of -1 means no label." if task.has_classes else ""
            raise InputError(
                f"The training nodes in {bundle.path} are all of one {task.label_noun}.{note}"
            )
        if len(valid_rows := scored_rows(bundle, Split.VALID, scored_nodes)):
            return cls(train_bundle, train_rows, bundle, valid_rows)
        if len(scored_rows(bundle, Split.VALID, None)):
            raise InputError(
                f"The sample of validation nodes has only one {task.label_noun}. "
                "Raise scored_nodes."
            )
        alike = "class out of two" if task.has_classes else task.label_noun
        raise InputError(
            f"{bundle.path} has no labelled validation nodes, or they are all of one {alike}. "
            "They are needed to choose the model: change the split or, if the "
            "pipeline made it, ingest.seed or ingest.valid_share."
        )

    def with_every_label(self) -> Self:
        """For a refit, which has no validation rows."""
        rows = np.flatnonzero(has_label(self.valid_bundle.array("labels")))
        return type(self)(self.valid_bundle, rows, self.valid_bundle, rows[:0])

    def valid_sample(self, most: int) -> Rows:
        """All of them, if so few would not define the metrics."""
        rows = if_scorable(self.valid_bundle, fixed_sample(self.valid_rows, most))
        return rows if len(rows) else self.valid_rows

    def unlabelled_rows(self) -> Rows:
        """For self-training. Never validation or test rows, which must say how new nodes fare."""
        bundle = self.train_bundle
        is_inductive = bundle.manifest.settings["inductive"]
        splits = [Split.TRAIN] if is_inductive else [Split.TRAIN, Split.NONE]
        is_free = np.isin(bundle.array("split"), splits)
        is_free[self.train_rows] = False
        if len(rows := np.flatnonzero(is_free)):
            return fixed_sample(rows, POOL_PER_LABEL * len(self.train_rows))
        advice = "Put some unlabelled nodes in the training split."
        if is_inductive:
            advice += " In inductive mode, no others may be used."
        elif bundle.manifest.settings["neighbor2seq.rows"] != "all":
            advice += " For those in no split, run the pipeline with --set neighbor2seq.rows=all."
        raise InputError(f"{bundle.path} has no node for self_training. {advice}")


def scored_rows(bundle: Bundle, split: Split, most: int | None) -> Rows:
    """The split's labelled rows, or a fixed sample of them, if they can be scored."""
    return if_scorable(bundle, fixed_sample(bundle.labelled_rows(split), most))


def if_scorable(bundle: Bundle, rows: Rows) -> Rows:
    """These labelled rows, or none if they do not define the task's metrics."""
    return rows if task_of(bundle.manifest).can_score(bundle.array("labels"), rows) else rows[:0]
