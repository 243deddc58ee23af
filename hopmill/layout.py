"""Where datasets, bundles and runs live under the root."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from hopmill.errors import InputError
from hopmill.files import write_text

SYNTHETIC_PREFIX = "synthetic:"
DESCRIPTION_NAMES = ("dataset.yaml", "dataset.yml")
BUNDLE_STAGES = {"hops": "neighbor2seq", "subgraphs": "ppr"}  # The stage that writes each kind.
FILE_SUFFIXES = r"(\.(csv|tsv|txt|parquet|npy|gz|bz2|xz|zst|lz4|zip|yaml|yml))+$"


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+:]+://", text))


def user_path(text: str) -> Path:
    # Path.expanduser would raise for an unknown user. This way the path simply does not exist.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def dataset_name(dataset: str) -> str:
    """The folder name for a value of --dataset."""
    if dataset.startswith(SYNTHETIC_PREFIX):
        preset, *keys = dataset.removeprefix(SYNTHETIC_PREFIX).replace(" ", "").split(",")
        return "-".join(["synthetic", preset, *sorted(key.replace("=", "") for key in keys)])
    path = Path(dataset.partition("?")[0]) if is_url(dataset) else user_path(dataset)
    if path.name in DESCRIPTION_NAMES:
        path = path.parent
    if path.name in ("", "..", "raw"):
        path = path.resolve()
    # Every OGB dataset has a raw/ folder, so that name would tell none apart.
    return path.parent.name if path.name == "raw" else re.sub(FILE_SUFFIXES, "", path.name)


def check_name(name: str, option: str) -> str:
    if not re.fullmatch(r"[^./\\][^/\\]{0,119}", name):
        raise InputError(
            f"{name!r} cannot name a folder. Give {option} a name of at most 120 characters, "
            "with no slash and no leading dot."
        )
    return name


def bundle_name(kind: str, variant: str | None) -> str:
    return kind if variant is None else f"{kind}-{check_name(variant, '--variant')}"


def outdated_marker(bundle: Path) -> Path:
    """Exists while the bundle is out of date and its replacement is unfinished."""
    return bundle.with_name(f".{bundle.name}.outdated")


def mark_outdated(bundle: Path) -> None:
    write_text(outdated_marker(bundle), "")


@dataclass(frozen=True)
class DatasetFolder:
    """`<root>/<name>`."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def raw(self) -> Path:
        return self.path / "raw"

    @property
    def store(self) -> Path:
        return self.path / "store"

    @property
    def bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def log(self) -> Path:
        return self.path / "pipeline.log"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def searches(self) -> Path:
        return self.path / "searches"

    def bundle(self, kind: str, variant: str | None) -> Path:
        return self.bundles / bundle_name(kind, variant)

    def mark_finished(self) -> None:
        # The time is the file's content because copying a root resets modification times.
        write_text(self.bundles / ".finished", f"{time.time_ns():020}")


def latest_dataset(root: Path) -> DatasetFolder | None:
    """The dataset whose pipeline most recently ended with a bundle."""
    stamps = root.glob("*/bundles/.finished")
    latest = max(stamps, key=Path.read_bytes, default=None)
    return None if latest is None else DatasetFolder(latest.parent.parent)
