"""The rows that a model learns from and is chosen on. No test row is among them."""

from typing import NamedTuple, Self

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from trainer.data.rows import Rows, fixed_sample
from trainer.tasks import task_of


class TrainingSet(NamedTuple):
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
            raise InputError(
                f"{bundle.path} has no labelled training node. Label more nodes, or change the "
                "split."
            )
        if not task.can_train(train_bundle.array("labels"), train_rows):
            raise InputError(
                f"The training nodes in {bundle.path} are all of one class. Note that a label "
                "of -1 means no label."
            )
        if len(valid_rows := scored_rows(bundle, Split.VALID, scored_nodes)):
            return cls(train_bundle, train_rows, bundle, valid_rows)
        if len(scored_rows(bundle, Split.VALID, None)):
            raise InputError(
                "The sample of validation nodes has only one class. Raise scored_nodes."
            )
        raise InputError(
            f"{bundle.path} has no labelled validation nodes, or they are all of one class "
            "out of two. They are needed to choose the model: change the split or, if the "
            "pipeline made it, ingest.seed or ingest.valid_share."
        )


def scored_rows(bundle: Bundle, split: Split, most: int | None) -> Rows:
    """The split's labelled rows, or a fixed sample of them, if they can be scored."""
    return if_scorable(bundle, fixed_sample(bundle.labelled_rows(split), most))


def if_scorable(bundle: Bundle, rows: Rows) -> Rows:
    """These labelled rows, or none if they do not define the task's metrics."""
    return rows if task_of(bundle.manifest).can_score(bundle.array("labels"), rows) else rows[:0]
