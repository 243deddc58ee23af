"""Gathers a bundle's files beside its final place, and then swaps it in whole."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hopmill.bundle import MANIFEST_NAME, Manifest
from hopmill.files import TEMPORARY_SUFFIX, rename, write_text
from hopmill.progress import progress
from pipeline.engine.builds import WritableBuild
from pipeline.engine.bundle_plan import (
    REPLACED_PREFIX,
    STAGING_PREFIX,
    Files,
    link_or_copy,
    staging_path,
)
from pipeline.engine.phases import BundleFile
from pipeline.engine.published import note_intact


class BundleWriter:
    def __init__(self, path: Path, build: WritableBuild) -> None:
        self._path, self._build = path, build
        self._staging = staging_path(path, build.fingerprint)
        self._files: dict[str, BundleFile] = {}

    def add(self, files: Files) -> None:
        """Make them ready for their work, or for what an earlier run has left of it."""
        with progress("checking the bundle's files", len(files), "files") as advance:
            for name, file in files.items():
                self._prepare(self._staging / name, file)
                advance(1)
        self._files |= files

    def publish(self, manifest_fields: Mapping[str, Any]) -> None:
        files = {
            name: self._files[name].record(self._staging / name, self._build.receipts)
            for name in sorted(self._files)
        }
        manifest = Manifest(fingerprint=self._build.fingerprint, files=files, **manifest_fields)
        for stray in self._staging.iterdir():
            if stray.name not in files:
                stray.unlink()
        write_text(self._staging / MANIFEST_NAME, manifest.sealed())
        replaced = self._path.with_name(REPLACED_PREFIX + self._path.name)
        if os.path.lexists(self._path):
            remove_bundle(replaced)
            rename(self._path, replaced)
        rename(self._staging, self._path)
        note_intact(self._path, manifest)

    def _prepare(self, path: Path, file: BundleFile) -> None:
        units = {unit for work in file.work(path) for unit in work.units}
        was_written = bool(units) and units <= self._build.receipts.keys()
        # If only a published bundle's manifest is damaged, the receipts can vouch for its files.
        if was_written and not path.exists() and (self._path / path.name).is_file():
            link_or_copy(self._path / path.name, path)
        if not (path.exists() and file.is_intact(path, self._build.receipts)):
            self._build.revoke(units)
            file.create(path)


def sweep(bundles: Path, live_fingerprints: Collection[str]) -> None:
    """Delete replaced bundles, and unfinished ones whose build has gone."""
    for path in bundles.glob(".*"):
        abandoned = path.name.removeprefix(STAGING_PREFIX) not in (path.name, *live_fingerprints)
        if path.name.endswith(TEMPORARY_SUFFIX) and path.is_file():
            path.unlink()
        elif abandoned or (path.name.startswith(REPLACED_PREFIX) and not path.is_file()):
            remove_bundle(path)


def remove_bundle(path: Path) -> None:
    if path.is_symlink():  # A bundle that was moved to another disk is left as it is.
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
