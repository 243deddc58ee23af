"""Cells as categories or as words, and the vocabularies that make 0/1 features of those."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.columns import MISSING_WORD, Vocabulary
from pipeline.kernels.ids import hash_ids
from pipeline.kernels.text import set_bits
from pipeline.sources.tables.cells import (
    MISSING,
    are_missing,
    as_text,
    is_list,
    matches,
    may_hold,
    text_buffers,
)
from pipeline.sources.tables.pieces import Piece

Kind = Literal["categorical", "text"]
KINDS: tuple[Kind, ...] = ("categorical", "text")

MOST_WORD_CHARACTERS = 100
# These two may be real categories, such as a level of education and North America.
NO_CATEGORY = pa.array([word for word in MISSING if word not in ("none", "na")])
# In these scripts no space parts the words, so each character counts as one.
UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
# For each byte: itself in lower case, or a space if it is ASCII and no letter or digit.
PLAIN_BYTES = np.array(
    [ord(c.lower() if c.isalnum() else " ") for c in map(chr, range(128))] + [*range(128, 256)],
    np.uint8,
)
SLICE_BYTES = 1 << 19  # Of text that is cut into words at a time.
WORKING_BYTES = 48 * SLICE_BYTES
BITS = 32  # Features are packed into numbers of so many bits, which float64 holds exactly.

# A word gets a feature of its own if it is in so many cells or, among few, in such a share of them.
ENOUGH_CELLS, ENOUGH_SHARE = 30, 0.01
COMMON_SHARE = 0.5  # A word in more of the cells than this gives way to others.
SHARED_SHARE = 0.25  # Of a column's features, for the words that have none of their own.
NEGLIGIBLE_SHARE = 0.02  # If those words are no more of all than this, they share one feature.


def word_cells(piece: Piece, cells: pa.Array) -> pa.Array:
    """As text, with a list's items joined. A null becomes empty."""
    if is_list(cells.type):
        items = cells.cast(pa.large_list(pa.string()))
        offsets = pc.subtract(items.offsets, items.offsets[0])
        filled = pa.LargeListArray.from_arrays(offsets, items.flatten().fill_null(""))
        cells = pc.binary_join(filled, ";")
    elif pa.types.is_floating(cells.type):  # Codes that had a gap, which must keep their digits.
        with suppress(pa.ArrowInvalid):
            cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
    return as_text(piece, cells)


def words_in(cells: pa.Array, kind: Kind) -> Iterator[tuple[NDArray[np.int64], pa.Array]]:
    """A few at a time: each word's row, and the words. A category is one word."""
    offsets, _ = text_buffers(cells)
    cuts = np.searchsorted(offsets[:-1], np.arange(offsets[0], offsets[-1] + 1, SLICE_BYTES))
    for start, stop in pairwise(np.unique([0, *cuts, len(cells)]).tolist()):
        if kind == "categorical":
            yield np.arange(start, stop), _categories(cells[start:stop])
        else:
            rows, words = _split(cells[start:stop])
            yield start + rows, words


def _categories(cells: pa.Array) -> pa.Array:
    coded = cells.dictionary_encode()
    names = pc.utf8_normalize(pc.utf8_trim_whitespace(coded.dictionary), "NFC")
    if may_hold(names, b".,"):  # A data frame turns codes into floats once one is missing.
        names = pc.replace_substring_regex(names, r"^(-?\d+)(\.0+|,0)$", r"\1")
    names = pc.if_else(pc.is_in(pc.ascii_lower(names), NO_CATEGORY), MISSING_WORD, names)
    return names.take(coded.indices)


def _split(cells: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """Runs of letters and digits, in lower case."""
    cells = pc.if_else(are_missing(cells), "", cells)
    if not pc.all(is_ascii := pc.string_is_ascii(cells)).as_py():
        others = pc.utf8_lower(pc.utf8_normalize(cells.filter(pc.invert(is_ascii)), "NFKC"))
        others = pc.replace_substring_regex(others, r"[^\pL\pN\pM\x00-\x7f]+", " ")
        others = pc.replace_substring_regex(others, UNSPACED, r" \1 ")
        cells = pc.replace_with_mask(cells, pc.invert(is_ascii), others)
    offsets, text = text_buffers(cells)
    plain = offsets - offsets[0], PLAIN_BYTES.take(text[offsets[0] : offsets[-1]])
    lists = pc.ascii_split_whitespace(
        pa.StringArray.from_buffers(len(cells), *map(pa.py_buffer, plain))
    )
    words = lists.flatten()
    is_word = np.diff(text_buffers(words)[0]) > 0
    return pc.list_parent_indices(lists).to_numpy()[is_word], words.filter(is_word)


def fit_vocabulary(name: str, kind: Kind, cells: pa.Array, most_features: int) -> Vocabulary:
    """The words that are in most of these cells get features of their own."""
    found = [pa.array([], pa.string())]
    for rows, words in words_in(cells, kind):
        coded = words.dictionary_encode()
        distinct = max(len(coded.dictionary), 1)
        found.append(coded.dictionary.take(np.unique(rows * distinct + coded.indices) % distinct))
    words, counts = pc.value_counts(pa.chunked_array(found)).flatten()
    least_count = max(min(ENOUGH_CELLS, ENOUGH_SHARE * len(cells)), 2)
    is_usable = (np.asarray(counts) >= least_count) & ~matches(words, r"\(other")
    is_usable &= np.asarray(pc.utf8_length(words)) <= MOST_WORD_CHARACTERS
    if kind == "text" and is_usable.sum() >= most_features:
        is_usable &= np.asarray(counts) <= COMMON_SHARE * len(cells)

    usable = pa.table({"word": words, "count": counts}).filter(is_usable)
    usable = usable.sort_by([("count", "descending"), ("word", "ascending")])
    total, covered = np.asarray(counts).sum(), usable["count"][: most_features - 1].to_numpy().sum()
    is_covered = total - covered <= max(NEGLIGIBLE_SHARE * total, most_features)
    shared = 1 if is_covered else max(int(SHARED_SHARE * most_features), 1)
    kept = usable["word"][: most_features - shared].to_pylist()
    return Vocabulary(column=name, kind=kind, words=sorted(kept), shared=shared)


class WordReader:
    """Gives some columns' features as bits."""

    def __init__(self, indices: Sequence[int], vocabularies: Sequence[Vocabulary]) -> None:
        self.indices, self._vocabularies = indices, vocabularies
        self._known = [pa.array(each.words, pa.string()) for each in vocabularies]
        self._starts = np.cumsum([0, *(len(each.names) for each in vocabularies)])
        self.packed_columns = -(-int(self._starts[-1]) // BITS)

    def read_piece(self, piece: Piece, out: NDArray[Any]) -> None:
        packed = np.zeros(len(piece) * self.packed_columns, np.uint32)
        for at, cells in enumerate(piece.columns(self.indices)):
            for rows, words in words_in(word_cells(piece, cells), self._vocabularies[at].kind):
                places = self._starts[at] + self._places(at, words)
                set_bits(packed, rows * self.packed_columns * BITS + places)
        out[:] = packed.reshape(out.shape)

    def _places(self, at: int, words: pa.Array) -> NDArray[np.int64]:
        known, shared = self._known[at], self._vocabularies[at].shared
        places = pc.index_in(words, known).fill_null(len(known)).to_numpy().astype(np.int64)
        if shared > 1:
            hashes = np.empty((len(words), 2), np.uint64)
            hash_ids(*text_buffers(words), False, hashes)
            places += (places == len(known)) * (hashes[:, 0] % np.uint64(shared)).astype(np.int64)
        return np.asarray(places)
