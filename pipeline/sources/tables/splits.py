"""What the cells of a split column mean."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables.cells import MISSING, Place

WORDS = {
    **dict.fromkeys(("train", "training", "tr"), Split.TRAIN),
    **dict.fromkeys(("valid", "validation", "validate", "val", "va", "dev"), Split.VALID),
    **dict.fromkeys(("test", "testing", "te"), Split.TEST),
    **dict.fromkeys((*MISSING, "unlabelled", "unlabeled", "predict"), Split.NONE),
}


def split_codes(cells: pa.Array, place: Place) -> NDArray[np.int8]:
    coded = cells.dictionary_encode()
    rows, names = coded.indices.to_numpy(), coded.dictionary.to_pylist()
    by_name = np.array([WORDS.get(name.strip().lower(), -1) for name in names], np.int8)
    codes: NDArray[np.int8] = by_name[rows]
    if len(wrong := np.flatnonzero(codes < 0)):
        raise InputError(
            f"{place(int(wrong[0]))}: the split is {show(names[rows[wrong[0]]])}, and must be "
            "train, valid, test or empty."
        )
    return codes
