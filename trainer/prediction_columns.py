"""The columns of a predictions file, and what the user must know to read them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from hopmill.bundle import NO_LABEL, Bundle, Split
from hopmill.wording import show
from trainer.batches import Rows
from trainer.checkpoint import Checkpoint
from trainer.ids import read_ids
from trainer.inference import Inferred
from trainer.metrics import margins_of, probability_of
from trainer.training_data.seen import SPLIT_NAMES, Uses


class PredictionColumns:
    def __init__(
        self, checkpoint: Checkpoint, bundle: Bundle, uses: Uses | None, with_embeddings: bool
    ) -> None:
        """`uses` is None if it is not known which nodes the run has seen."""
        self._trained_on, self._threshold = checkpoint.trained_on, checkpoint.threshold
        self._ids, self._uses, self._with_embeddings = read_ids(bundle), uses, with_embeddings
        self._splits, self._labels = bundle.array("split"), bundle.array("labels")
        self._classes = pa.array(self._trained_on.classes)
        # A later export may have classes that the model has not, or no labels at all.
        self._label_classes = pa.array(bundle.manifest.classes or self._trained_on.classes)
        if self._classes.type == pa.string():
            self._label_classes = self._label_classes.cast(pa.string())

    def explain(self) -> list[str]:
        lines, least = [], f"{probability_of(self._threshold):.3g}"
        if self._trained_on.task == "binary":
            positive = show(str(self._trained_on.classes[1]))
            lines.append(f"`probability` is that of {positive}, which is predicted above {least}.")
        elif self._trained_on.task == "multilabel":
            lines.append(f"Predicting a class above a probability of {least}.")
        if self._uses is not None and self._uses.any():
            trained, validated = (
                np.count_nonzero(self._uses == s) for s in (Split.TRAIN, Split.VALID)
            )
            lines.append(
                f"The run was trained on {trained:,} of these nodes and validated on "
                f"{validated:,}, as `used_for` shows. Judge the predictions by the others."
            )
        return lines

    def table(self, batch: Inferred) -> pa.Table:
        ids = self._ids.take(batch.rows)
        columns = {"id": ids.cast(pa.string()) if ids.type == pa.large_string() else ids}
        columns |= self._predicted(batch.logits.cpu()) | self._known(batch.rows)
        if self._with_embeddings:
            values = batch.embeddings.cpu().numpy()
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(
                values.ravel(), values.shape[1]
            )
        return pa.table(columns)

    def _predicted(self, logits: Tensor) -> dict[str, Any]:
        task, names = self._trained_on.task, self._trained_on.classes
        if task == "multiclass":
            return {
                "prediction": self._classes.take(logits.argmax(dim=1).numpy()),
                "probability": logits.softmax(dim=1).amax(dim=1).numpy(),
            }
        is_chosen = (margins_of(task, logits) > self._threshold).numpy()
        if task == "binary":
            positive = logits.softmax(dim=1)[:, 1].numpy()
            return {
                "prediction": self._classes.take(is_chosen[:, 0].astype(int)),
                "probability": positive,
                # The same again, so that the file itself says which class it is of.
                f"probability_{names[1]}": positive,
            }
        by_class = zip(names, logits.sigmoid().T.numpy(), strict=True)
        return {"prediction": _lists(self._classes, is_chosen)} | {
            f"probability_{name}": probabilities for name, probabilities in by_class
        }

    def _known(self, rows: Rows) -> dict[str, pa.Array]:
        used_for = pa.repeat("unknown", len(rows))
        if self._uses is not None:
            used_for = SPLIT_NAMES.take(self._uses[rows])
        splits = SPLIT_NAMES.take(self._splits[rows])
        return {"split": splits, "label": self._label(rows), "used_for": used_for}

    def _label(self, rows: Rows) -> pa.Array:
        labels, classes = self._labels[rows], self._label_classes
        if labels.ndim == 2:
            return _lists(classes, labels == 1, is_null=labels[:, 0] == NO_LABEL)
        if self._trained_on.task == "multilabel":
            is_own = labels[:, None] == np.arange(len(classes))
            return _lists(classes, is_own, is_null=labels == NO_LABEL)
        return classes.take(pa.array(labels, mask=labels == NO_LABEL))


def _lists(
    classes: pa.Array, is_chosen: NDArray[np.bool_], is_null: NDArray[np.bool_] | None = None
) -> pa.Array:
    """Each row's chosen classes, from (rows, classes)."""
    offsets = np.concatenate([[0], is_chosen.sum(axis=1).cumsum()])
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(offsets, classes.take(is_chosen.nonzero()[1]), mask=mask)
