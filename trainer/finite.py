"""The last guard: an output that is not a finite number is never scored or written."""

from collections.abc import Iterator

import numpy as np

from hopmill.bundle import FLOAT32_MAX, Bundle
from hopmill.errors import InputError
from hopmill.wording import show
from trainer.batches import even_batches
from trainer.ids import read_ids
from trainer.inference import Inferred
from trainer.own_columns import PIECE_BYTES, read_columns, row_bytes

WILD_SIZE = float(FLOAT32_MAX) ** 0.5 / 1000  # A sum of such values' squares can overflow.


def checked(outputs: Iterator[Inferred], bundle: Bundle) -> Iterator[Inferred]:
    for batch in outputs:
        is_finite = batch.logits.isfinite().all(dim=1).cpu().numpy()
        if not is_finite.all():
            advice = wild_value_advice(bundle) or (
                "Look for an extreme value in the columns of that node and of its neighbours, "
                "or train again with a lower learning_rate."
            )
            raise InputError(
                f"The model's output for {_describe(bundle, batch.rows[is_finite.argmin()])} of "
                f"{bundle.path} is not a finite number, so nothing is scored or written. {advice}"
            )
        yield batch


def wild_value_advice(bundle: Bundle) -> str | None:
    """Names the bundle's largest feature value, if it is large enough to explain an overflow.

    Every row is searched, as the hops carry one node's value into its neighbours' outputs.
    """
    largest, every_row = (0.0, 0, 0), np.arange(len(bundle.array("split")))
    for rows in even_batches(every_row, max(PIECE_BYTES // row_bytes(bundle), 1)):
        sizes = np.abs(read_columns(bundle, rows))
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        largest = max(largest, (float(sizes[row, column]), int(rows[row]), int(column)))
    size, wild_row, wild_column = largest
    if size < WILD_SIZE:
        return None
    return (
        f"The column {show(bundle.manifest.feature_names[wild_column])} has a value of size "
        f"{size:.3g} at {_describe(bundle, wild_row)}. Correct it, and repeat `pipeline run`."
    )


def _describe(bundle: Bundle, row: int) -> str:
    return f"node {show(str(read_ids(bundle)[row].as_py()))} (row {row:,})"
