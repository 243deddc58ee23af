"""`--like RUN`: reads how a run's bundle was prepared, and finds where its nodes are kept."""

from pathlib import Path

from pydantic import ValidationError

from hopmill.bundle import MANIFEST_NAME, Bundle
from hopmill.columns import ENCODE, KnownNodes, Preparation
from hopmill.errors import InputError
from hopmill.layout import user_path
from hopmill.runs import (
    KNOWN_NODES_NAME,
    PREPARATION_NAME,
    RECORD_NAME,
    BundleReference,
    find_run_path,
)


def read_preparation(root: Path, name: str) -> Preparation:
    """`name` is a bundle's path, or a run's path or name."""
    path = user_path(name)
    if (path / MANIFEST_NAME).is_file():
        return _of_bundle(Bundle(path))
    try:
        run = find_run_path(root, str(path))
    except InputError as error:
        raise InputError(
            f"{error} --like takes a run, as `trainer runs` lists them, or a bundle's folder."
        ) from error
    try:
        kept = None
        if (run / PREPARATION_NAME).exists():
            kept = Preparation.model_validate_json((run / PREPARATION_NAME).read_bytes())
        reference = BundleReference.model_validate_json((run / RECORD_NAME).read_bytes())
    except ValidationError as error:
        raise InputError(
            f"The run in {run} is damaged, or is from a newer Hopmill. Give --like the bundle "
            "that it trained on."
        ) from error
    if kept is None:
        return _of_bundle(_training_bundle(run, reference))
    if kept.known_nodes and (run / KNOWN_NODES_NAME).exists():
        return _with_nodes(kept, kept.known_nodes, run / KNOWN_NODES_NAME)
    try:
        bundle = _training_bundle(run, reference)
    except InputError:
        return _with_nodes(kept, None, run)
    return _with_nodes(kept, bundle.manifest.known_nodes, bundle.path)


def _of_bundle(bundle: Bundle) -> Preparation:
    return _with_nodes(bundle.preparation(), bundle.manifest.known_nodes, bundle.path)


def _with_nodes(preparation: Preparation, known: KnownNodes | None, path: Path) -> Preparation:
    placed = known and known.model_copy(update={"path": path.resolve()})
    return preparation.model_copy(update={"known_nodes": placed})


def _training_bundle(run: Path, reference: BundleReference) -> Bundle:
    """An older run keeps no nodes of its own, and one from Hopmill 0.1 no preparation."""
    path = reference.bundle_path(run)
    bundle = Bundle(path) if path.is_dir() else None
    if bundle is None or not reference.is_held_by(bundle.manifest.checksums):
        raise InputError(
            f"{run} is from a Hopmill that left the settings and fills with the bundle, and "
            f"{path} has been {'rebuilt' if bundle else 'removed'} since. Give --like a copy of "
            f"that bundle; or give the run's own --set options, with --set {ENCODE}=false; or "
            "train again."
        )
    return bundle
