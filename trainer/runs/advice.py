"""The `pipeline run` command that prepares another export as a run's bundle was prepared."""

import shlex
from contextlib import suppress

from hopmill.bundle import Bundle, Manifest
from hopmill.columns import MISSING_FEATURES
from hopmill.layout import BUNDLE_STAGES, DatasetFolder
from hopmill.wording import assigned
from trainer.runs.folder import Run


def like_advice(run: Run, trained_on: Manifest, bundle: Bundle) -> str:
    """The command that prepares the bundle's export for the run, and where its result will be."""
    if not run.preparation_path.exists() and not trained_on.lacks_its_fills:
        # A run from Hopmill 0.1 has none, and the pipeline cannot read its checkpoint.
        with suppress(OSError):
            run.keep_preparation(trained_on.preparation())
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
