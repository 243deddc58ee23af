"""The files of a bundle whose hops are float16. hopmill/half.py has the coding."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill import half
from pipeline.engine.arrays import StoredArray
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.shared import Shared

PIECE_VALUES = 1 << 16
TYPICAL_ROWS = 1 << 14
VALUES, ROW_EXPONENTS = range(2)


def in_half_precision(
    arrays: dict[str, BundleArray], features: StoredArray, type_counts: Collection[int]
) -> dict[str, BundleArray]:
    """The files, with each hop among them as float16. Label hops have no columns' exponents."""
    starts = pairwise(accumulate(type_counts, initial=0))
    first_nodes = [start for start, stop in starts if start < stop] or [0]
    files, by_column = dict(arrays), Shared(_column_exponents, features, first_nodes)
    for name, hop in arrays.items():
        if re.fullmatch(r"(label_)?hop_\d+\.npy", name):
            exponents = by_column if name.startswith("hop") else Shared(np.zeros, 1, np.int16)
            encoded = partial(_encoded, hop, exponents)
            files[name] = replace(hop, dtype="float16", produce=partial(encoded, VALUES))
            files[exponents_name(name)] = replace(
                hop, dtype="int16", shape=hop.shape[:1], produce=partial(encoded, ROW_EXPONENTS)
            )
    if first := arrays.get("hop_0.npy"):
        files["column_exponent.npy"] = BundleArray.whole("int16", first.shape[1:], by_column.get)
    return files


def exponents_name(name: str) -> str:
    return name.replace(".", "_exponent.")


def _encoded(
    hop: BundleArray, by_column: Shared[half.Exponents], which: int, block: int
) -> Iterator[NDArray[Any]]:
    for rows in hop.produce(block):
        for piece in np.array_split(rows, min(rows.size // PIECE_VALUES + 1, len(rows))):
            yield half.encode(piece, by_column.get())[which]


def _column_exponents(features: StoredArray, first_nodes: Sequence[int]) -> half.Exponents:
    """Of each column's median size, which an outlier does not move, in its type's first block."""
    sizes = np.zeros(features.layout.columns or 1)
    for block, row in (divmod(node, features.layout.block_rows) for node in first_nodes):
        columns = map(abs, features.read_joined(block)[row:][:TYPICAL_ROWS].T)
        found = [float(np.median(each[each > 0])) if each.any() else 0.0 for each in columns]
        sizes = np.where(sizes, sizes, found)
    return half.exponents(sizes)
