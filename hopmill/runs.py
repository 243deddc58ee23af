"""Finds a run's folder, and names the files in it that both programs read."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from hopmill.errors import InputError

RECORD_NAME = "settings.json"
PREPARATION_NAME = "preparation.json"
KNOWN_NODES_NAME = "known-nodes.parquet"
LATEST_RUN_NAME = ".latest-run"
ELSEWHERE_NAME = ".runs-elsewhere"  # A file for each run that --out put in another place.
RUNS_PATTERN = "*/runs/*"


class BundleReference(BaseModel):
    """The part of a run's record that says which bundle it trained on."""

    bundle_checksums: dict[str, int]
    bundle: str

    def bundle_path(self, run: Path) -> Path:
        return Path(os.path.normpath(run.resolve() / self.bundle))

    def is_held_by(self, checksums: Mapping[str, int]) -> bool:
        """A bundle that has only gained files, such as label hops, still holds all that it read."""
        return self.bundle_checksums.items() <= checksums.items()


def is_run(path: Path) -> bool:
    return (path / RECORD_NAME).is_file()


def known_runs(root: Path) -> list[Path]:
    elsewhere = (root / note.read_text() for note in root.glob(f"{ELSEWHERE_NAME}/[!.]*"))
    every = (*root.glob(RUNS_PATTERN), *elsewhere)
    return sorted({path.resolve(): path for path in every if is_run(path)}.values())


def find_run_path(root: Path, name: str | None) -> Path:
    """The run at a path, or with a name under the root, or else the latest."""
    if name is None:
        if not (root / LATEST_RUN_NAME).is_file():
            raise InputError(f"No run has finished under {root}. Start with `trainer fit`.")
        name = str(root.resolve() / (root / LATEST_RUN_NAME).read_text())
    if is_run(Path(name)):
        return Path(name)
    matches = [path for path in known_runs(root) if path.name == name]
    if len(matches) > 1:
        raise InputError(f"Several runs are named {name}: {', '.join(map(str, matches))}.")
    if not matches:
        raise InputError(f"{name} is neither a run's folder nor a run's name under {root}.")
    return matches[0]
