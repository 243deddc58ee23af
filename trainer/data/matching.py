"""Matches a bundle's classes and columns with those that a model was trained on.

They are matched by name. One export's 7 is another's "7".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Manifest
from hopmill.columns import MISSING_FEATURES, Column
from hopmill.wording import show, some

Names = Sequence[int | str]
# The fields of a `Column` that give its feature its meaning.
COLUMN_DIFFERENCES = {
    "curve": "it has other scales for",
    "vocabulary": "it has other categories or words for",
    "mask": "other nodes have the columns",
    "flag_of": "other missing values are flagged by",
    "of_both_ends": "it counts other edges in",
}


def places_of(wanted: Names, among: Names) -> list[int]:
    """Where each wanted name is, or -1 if it is absent."""
    places = {str(name): place for place, name in enumerate(among)}
    return [places.get(str(name), -1) for name in wanted]


def missing_from(known: Names, wanted: Names) -> list[str]:
    return [str(n) for n, place in zip(wanted, places_of(wanted, known), strict=True) if place < 0]


def class_columns(labels: NDArray[Any], classes: Names, wanted: Names) -> NDArray[np.int8]:
    """Labels of these classes, as a 0/1 column for each wanted one. Unlabelled rows stay so."""
    places = np.array(places_of(wanted, classes))
    if labels.ndim == 1:
        first, has_class = labels, labels[:, None] == places
    else:
        first, has_class = labels[:, 0], (labels[:, places] == 1) & (places >= 0)
    return np.where(first[:, None] == NO_LABEL, np.int8(NO_LABEL), has_class)


def as_numbers(labels: NDArray[Any]) -> NDArray[np.float64]:
    """A regression's labels as they are. An export with no labels has NO_LABEL, and gets NaN."""
    return labels if labels.dtype.kind == "f" else np.broadcast_to(np.nan, len(labels))


def task_difference(trained_on: Manifest, offered: Manifest) -> str | None:
    """Numbers and classes cannot stand for each other. A bundle with no labels suits either."""
    if trained_on.is_regression and offered.classes:
        return (
            "its labels are classes, and the model predicts a number. If they are numbers, put "
            "`task: regression` in its dataset.yaml, and repeat `pipeline run`"
        )
    if offered.is_regression and not trained_on.is_regression:
        return (
            "its labels are numbers, and the model predicts classes. If they are classes, take "
            "`task: regression` out of its dataset.yaml, and repeat `pipeline run`"
        )
    return None


def column_differences(trained_on: Manifest, offered: Manifest) -> list[str]:
    """Features that only one has, or where one number in the export gives them different values.

    A column's limits are no part of that: they move only values far from any that the model knows.
    """
    differences = []
    if names := missing_from(offered.feature_names, trained_on.feature_names):
        differences.append(f"it lacks the features {some([*map(repr, names)])}")
    if names := missing_from(trained_on.feature_names, offered.feature_names):
        differences.append(f"the model does not know the features {some([*map(repr, names)])}")
    if trained_on.weights != offered.weights and trained_on.kind == "hops":
        then, now = (
            some([*map(show, m.weights.values())]) or "nothing" for m in (trained_on, offered)
        )
        differences.append(f"its edges are weighted by {now}, and the model's by {then}")

    known = {column.name: column for column in trained_on.preparation().columns}
    pairs = [(known[new.name], new) for new in offered.preparation().columns if new.name in known]
    for key, difference in COLUMN_DIFFERENCES.items():
        changed = [new for old, new in pairs if getattr(old, key) != getattr(new, key)]
        if names := [show(c.vocabulary.column if c.vocabulary else c.name) for c in changed]:
            differences.append(f"{difference} {some(names)}")

    # A fill matters only where a value was missing, and only if the model knows a fill at all.
    filled = set(
        offered.feature_names if offered.filled_features is None else offered.filled_features
    )
    both_fill = all(
        m.settings.get(MISSING_FEATURES, "error") != "error" for m in (trained_on, offered)
    )
    file = trained_on.features_file
    is_same_data = offered.files.get(file) == trained_on.files.get(file)
    if both_fill and not is_same_data:
        names = [
            show(new.name)
            for old, new in pairs
            if new.name in filled and not _is_same_fill(old, new, trained_on)
        ]
        if names:
            differences.append(f"it fills missing values with other numbers in {some(names)}")
    return differences


def _is_same_fill(old: Column, new: Column, trained_on: Manifest) -> bool:
    if trained_on.lacks_its_fills:
        return new.mean_of_bundle == trained_on.fingerprint and new.fill == new.mean
    if old.fill is None or new.fill is None:
        return False
    # The same rows in another order can give a mean that differs in its last digits.
    return bool(np.isclose(old.fill, new.fill, rtol=1e-13, atol=0))
