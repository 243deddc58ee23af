"""Finds the bundle that `trainer fit` is meant to train on."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from hopmill.bundle import MANIFEST_NAME, Manifest, read_manifest
from hopmill.errors import InputError
from hopmill.layout import (
    BUNDLE_STAGES,
    DatasetFolder,
    dataset_name,
    latest_dataset,
    outdated_marker,
)
from hopmill.progress import say


def find_dataset(root: Path, dataset: str | None) -> DatasetFolder:
    if dataset is None:
        latest = latest_dataset(root)
        if latest is None:
            raise InputError(
                f"No finished dataset is under {root}. Give --root or --bundle, or make one:\n"
                "  pipeline run --dataset synthetic:demo"
            )
        say(f"Using {latest.name}, the dataset most recently finished under {root}.")
        return latest
    folder = DatasetFolder(root / dataset_name(dataset))
    if not folder.path.is_dir():
        names = sorted(bundles.parent.name for bundles in root.glob("*/bundles"))
        raise InputError(
            f"No dataset named {folder.name} is under {root}, which has "
            f"{', '.join(names) or 'none'}. To make it:\n"
            f"  pipeline run --dataset {shlex.quote(dataset)}"
        )
    return folder


def find_bundle(folder: DatasetFolder, kinds: Sequence[str], variant: str | None) -> Path:
    """The first of these kinds that the dataset has."""
    kind = next((kind for kind in kinds if folder.bundle(kind, variant).is_dir()), kinds[0])
    path = folder.bundle(kind, variant)
    if outdated_marker(path).exists():
        raise InputError(
            f"{path} is out of date: a rebuild was started and not finished. Finish `pipeline run` "
            "for it, with the new settings or the old. Or, to train on it as it is, give "
            f"--bundle {shlex.quote(str(path))}."
        )
    if not path.is_dir():
        if (hops := folder.bundle("hops", variant)).is_dir():
            check_untimed(read_manifest(hops / MANIFEST_NAME))
        variants = sorted(
            other.name.removeprefix(f"{kind}-") for other in folder.bundles.glob(f"{kind}-*")
        )
        advice = f"Give one of its variants: {', '.join(variants)}. Or" if variants else "To"
        command = ["pipeline", "run", "--dataset", folder.name, "--root", str(folder.path.parent)]
        command += ["--stage", BUNDLE_STAGES[kind], *(["--variant", variant] if variant else [])]
        raise InputError(
            f"{path} does not exist. {advice} make it, with any --set that it needs:\n"
            f"  {shlex.join(command)}"
        )
    return path


def check_untimed(manifest: Manifest) -> None:
    """For a model that reads subgraphs."""
    if manifest.is_timed:
        raise InputError(
            "SEIGNN needs one graph for all the rows, and each timed row may see only the edges "
            "before its own time. Use a model of the hops, such as auto; or give the labels no "
            "times, and run the pipeline with --set ingest.as_of."
        )


def owner_of(root: Path, bundle: Path) -> DatasetFolder:
    """The dataset that keeps the runs on a bundle that was named by its path."""
    bundle = bundle.resolve()
    in_dataset = bundle.parent.name == "bundles"
    return DatasetFolder(root / (bundle.parent.parent.name if in_dataset else bundle.name))
