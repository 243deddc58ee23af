"""Whether a bundle's columns were prepared as a model's were, and the command to make them so."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from hopmill.bundle import Bundle, Manifest
from hopmill.columns import MISSING_FEATURES, Column
from hopmill.errors import InputError
from hopmill.layout import BUNDLE_STAGES, DatasetFolder
from hopmill.wording import assigned, show, some
from trainer.runs import Run


class UnsuitableBundleError(InputError):
    def __init__(self, path: Path, differences: Sequence[str]) -> None:
        self.problem = f"{path} does not suit this model: {'; '.join(differences)}."
        super().__init__(
            f"{self.problem} Build it with `pipeline run --like` and the model's own bundle, or "
            "train on it."
        )


def column_differences(trained_on: Manifest, offered: Manifest) -> list[str]:
    """Where one number in the export would give the two bundles different features.

    A column's limits are no part of that: they move only values far from any that the model knows.
    """
    own = {column.name: column for column in trained_on.preparation().columns}
    pairs = [(own[each.name], each) for each in offered.preparation().columns if each.name in own]
    differences = []
    if names := [show(new.name) for old, new in pairs if old.curve != new.curve]:
        differences.append(f"it has other scales for {some(names)}")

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


def like_advice(run: Run, trained_on: Manifest, bundle: Bundle) -> str:
    """The command that prepares the bundle's export for the run, and where its result will be."""
    if not run.preparation_path.exists() and not trained_on.lacks_its_fills:
        # A run from Hopmill 0.1 has none, and the pipeline cannot read its checkpoint.
        with suppress(OSError):
            run.keep(trained_on.preparation())
    options = ["--like", str(run.path.absolute())]
    for assignment in assigned(_settings_to_keep(trained_on, bundle.manifest)):
        options += ["--set", assignment]

    path = bundle.path.absolute()
    folder = DatasetFolder(path.parent.parent)
    if path.parent != folder.bundles or not folder.store.is_dir():
        command = shlex.join(["pipeline", "run", "--dataset", "EXPORT", *options])
        return f"To prepare it for this run, put the path of its raw files for EXPORT:\n  {command}"
    variant = path.name.partition("-")[2] or None
    where = ["--dataset", folder.name, "--root", str(folder.path.parent)]
    where += ["--variant", variant] if variant else []
    return (
        f"To prepare it for this run, as {folder.bundle(trained_on.kind, variant)}:\n"
        f"  {shlex.join(['pipeline', 'run', *where, *options])}"
    )


def _settings_to_keep(trained_on: Manifest, offered: Manifest) -> dict[str, object]:
    """Those that this export needed, or its user chose, and that change no row's meaning."""
    old, new = trained_on.settings, offered.settings
    strict_values = {
        "ingest.unknown_endpoints": "error",
        MISSING_FEATURES: "error",
        f"{BUNDLE_STAGES[trained_on.kind]}.rows": "split",
    }
    return {
        key: new[key]
        for key, strict in strict_values.items()
        if old.get(key) == strict and new.get(key, strict) != strict
    }
