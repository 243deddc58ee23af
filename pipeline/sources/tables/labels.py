"""What the cells of a label or a split column mean: the class or the split that each one names."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables.cells import LIST_MARK, MISSING, Place
from pipeline.sources.tables.description import NONE, Description
from pipeline.sources.tables.numbers import looks_numeric

REGRESSION_ADVICE = "To predict a number, say `task: regression`"
SEPARATORS = ";|"
# Among numbers these mean no label. Among words they might be classes.
DOUBTFUL = {*MISSING, "unknown", "unlabelled", "unlabeled"}
WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,14})(?:[.,]0{1,2}|\.0+)?")
# As numpy.savetxt writes them. With fewer digits, only a small number is sure not to be rounded.
SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]{15,}e\+[0-9]{2}|(\.[0-9]+)?[eE]\+0?[01])")
STRAY_SHARE = 0.25  # Among numbers, fewer words than this are taken for mistakes.

Finder = Callable[[str], str]  # Says where a cell with this text is.

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "tr"), Split.TRAIN),
    **dict.fromkeys(("valid", "validation", "validate", "val", "va", "dev"), Split.VALID),
    **dict.fromkeys(("test", "testing", "te"), Split.TEST),
    **dict.fromkeys((*MISSING, "unlabelled", "unlabeled", "predict"), Split.NONE),
}


class LabelScheme(BaseModel, frozen=True):
    classes: list[int] | list[str]
    separator: str | None = None
    has_lists: bool = False
    is_multilabel: bool = False
    unlabelled: list[str] = []

    @property
    def columns(self) -> int:
        return len(self.classes) if self.is_multilabel else 1

    def encode(self, cells: pa.Array) -> NDArray[Any]:
        """(cells, columns): each one's place in `classes`, or a 0/1 column for each class."""
        coded = cells.dictionary_encode()
        places: dict[object, int] = {name: at for at, name in enumerate(self.classes)}
        is_numeric = bool(self.classes) and isinstance(self.classes[0], int)
        dtype = np.int8 if self.is_multilabel else np.int32
        table = np.full((len(coded.dictionary), self.columns), NO_LABEL, dtype)
        for row, cell in zip(table, coded.dictionary.to_pylist(), strict=True):
            names = [name for name in self.names_in(cell) if name not in self.unlabelled]
            found = [places[_whole_number(name) if is_numeric else name] for name in names]
            if found and self.is_multilabel:
                row[:], row[found] = 0, 1
            elif found:
                row[0] = found[0]
        return np.asarray(table.take(coded.indices.to_numpy(), axis=0))

    def names_in(self, cell: str) -> list[str]:
        if cell.startswith(LIST_MARK):
            names = cell.split(LIST_MARK)
        elif self.has_lists and (items := _list_items(cell)) is not None:
            names = items
        else:
            names = list(map(str.strip, cell.split(self.separator))) if self.separator else [cell]
        return [unicodedata.normalize("NFC", name) for name in names if name]


def find_scheme(cells: Mapping[str, int], description: Description, place: Finder) -> LabelScheme:
    """`cells` counts the rows that have each text."""
    filled = [cell for cell in cells if cell and cell.lower() not in MISSING]
    separator = description.label_separator or _find_separator(filled)
    if description.task == "multiclass":
        separator = NONE
    reader = LabelScheme(
        classes=[],
        separator=None if separator == NONE else separator,
        has_lists=separator != NONE and all(_list_items(cell) is not None for cell in filled),
    )
    counts: Counter[str] = Counter()
    example: dict[str, str] = {}
    is_multilabel = description.task == "multilabel"
    lengths = {len(reader.names_in(cell)) for cell in filled}
    for cell, count in cells.items():
        names = reader.names_in(cell)
        is_marks = len(names) > 1 and {_whole_number(name) for name in names} <= {0, 1}
        if is_marks and (len(names) > 2 or lengths == {2}):
            raise InputError(
                f"{place(cell)}: the label is a list of zeros and ones. Give a list of the node's "
                "classes, or a 0/1 column for each class."
            )
        is_multilabel |= len(set(names)) > 1
        counts.update(dict.fromkeys(names, count))
        example |= dict.fromkeys(names, cell)

    unlabelled = [unicodedata.normalize("NFC", name) for name in description.unlabelled or []]
    if description.unlabelled is None:
        unlabelled = _find_unlabelled(counts, lambda name: place(example[name]))
    # -1 stands for -1.0 too.
    numbers = {_whole_number(name) for name in unlabelled} - {None}
    unlabelled = [name for name in counts if name in unlabelled or _whole_number(name) in numbers]
    names = [name for name in counts if name not in unlabelled]
    is_numeric = None not in map(_whole_number, names)
    if not is_numeric and not description.labels_as_written:
        _check_spelling({name: counts[name] for name in names}, lambda name: place(example[name]))
    classes: Any = sorted({_whole_number(name) or 0 for name in names} if is_numeric else names)
    labelled = sum(counts[name] for name in names)
    if len(classes) >= 4 + labelled / 2 and not (description.labels_as_written or is_multilabel):
        raise InputError(
            f"{place(example[names[0]])}: {labelled:,} nodes have {len(classes):,} different "
            f"labels, such as {show(names[0])}, so those look like names or measurements. In "
            "dataset.yaml, give the column of classes as `label`, or say `label: none`. If each is "
            f"a class, say `labels_as_written: true`. {REGRESSION_ADVICE}."
        )
    update = {"classes": classes, "is_multilabel": is_multilabel, "unlabelled": sorted(unlabelled)}
    return reader.model_copy(update=update)


def _whole_number(name: str) -> int | None:
    if match := WHOLE_NUMBER.fullmatch(name):
        return int(match[1])
    return int(float(name)) if SCIENTIFIC.fullmatch(name) and float(name).is_integer() else None


def _list_items(cell: str) -> list[str] | None:
    """The names in ['a', 'b'], as pandas writes a list, or in ['a' 'b'], as it writes an array."""
    item = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,'"\[\]]+"""
    inner = cell[1:-1]
    if cell[:1] + cell[-1:] != "[]" or re.sub(item, "", inner).strip(", \n"):
        return None
    try:
        return [ast.literal_eval(t) if t[0] in "'\"" else t for t in re.findall(item, inner)]
    except (SyntaxError, ValueError):
        return None


def _find_separator(cells: Collection[str]) -> str | None:
    """A character separates labels only if a name that it splits off is in another cell too."""
    for separator in SEPARATORS:
        if any(separator in cell for cell in cells):
            names = Counter(n for cell in cells for n in set(map(str.strip, cell.split(separator))))
            if any(count > 1 for name, count in names.items() if name):
                return separator
    return None


def _find_unlabelled(names: Collection[str], place: Finder) -> list[str]:
    """The names that mean that there is no label. Raises if one of them could be a class."""
    doubtful = [name for name in names if name.lower() in DOUBTFUL]
    numbers = {name: _whole_number(name) for name in names if name not in doubtful}
    values = set(numbers.values())
    if all(name.lower() in ("true", "false") for name in numbers):
        return doubtful
    if None in values:
        ambiguous = [name for name in doubtful if name != "\\N"]
    else:
        minus_one = [name for name, number in numbers.items() if number == NO_LABEL]
        ambiguous = minus_one if values == {-1, 0, 1} else []
        if len(values) > 2 and all(value is not None and value >= -1 for value in values):
            doubtful += minus_one
    if ambiguous:
        name = ambiguous[0]
        raise InputError(
            f"{place(name)}: the label {show(name)} could be a class, or mean that there is none. "
            f"In dataset.yaml, say `unlabelled: [{name!r}]`, or `unlabelled: []` if it is a class."
        )
    return doubtful


def _check_spelling(sizes: Mapping[str, int], place: Finder) -> None:
    """Refuse names that are more likely typing mistakes than classes."""

    def refuse(name: str, problem: str) -> InputError:
        return InputError(
            f"{place(name)}: the label {show(name)} {problem}. If each label is a class just as "
            "it is written, say `labels_as_written: true` in dataset.yaml."
        )

    spellings: dict[str, str] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". ")
        if spellings.setdefault(plain, name) != name:
            raise refuse(name, f"looks like another spelling of {show(spellings[plain])}")
        if "," in name and all(part.strip() in sizes for part in name.split(",")):
            raise refuse(name, "looks like several. If so, say `label_separator: ','`")
    words = [name for name in sizes if not looks_numeric(name)]
    if not words:
        for name in sizes:
            if _whole_number(name) is None and re.search("[.,]", name):
                raise refuse(name, f"looks like a measurement. {REGRESSION_ADVICE}")
    elif sum(sizes[name] for name in words) < STRAY_SHARE * sum(sizes.values()):
        raise refuse(words[0], "is a word among numbers. Mend it, or list it under `unlabelled`")


def split_codes(cells: pa.Array, place: Place) -> NDArray[np.int8]:
    coded = cells.dictionary_encode()
    rows, names = coded.indices.to_numpy(), coded.dictionary.to_pylist()
    by_name = np.array([SPLIT_WORDS.get(name.strip().lower(), -1) for name in names], np.int8)
    codes: NDArray[np.int8] = by_name[rows]
    if len(wrong := np.flatnonzero(codes < 0)):
        raise InputError(
            f"{place(int(wrong[0]))}: the split is {show(names[rows[wrong[0]]])}, and must be "
            "train, valid, test or empty."
        )
    return codes
