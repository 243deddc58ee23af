"""Plans a bundle's files. One that a bundle of the dataset has already is not made again.

Files are found as builds are, by fingerprint. So a variant, a repair, fewer hops and other labels
are all one case, in which some of the files exist and some do not.
"""

import os
import shutil
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from hopmill.bundle import MANIFEST_NAME, FileRecord, read_manifest
from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import measure, npy_header
from pipeline.engine.phases import BundleFile, Phase, Receipts, Work
from pipeline.engine.published import known_damaged

STAGING_PREFIX = ".partial-"
REPLACED_PREFIX = ".replaced-"
COPIED_VALUES = 1 << 20

Files = Mapping[str, BundleFile]  # By name.


def staging_path(bundle: Path, fingerprint: str) -> Path:
    return bundle.with_name(STAGING_PREFIX + fingerprint)


@dataclass(frozen=True, kw_only=True)
class ExistingFile(BundleFile):
    """A link to another bundle's file or, if that has more columns, a copy of the first ones."""

    original: Path
    stated: FileRecord
    unusable: set[Path]

    def work(self, path: Path) -> list[Work]:
        return []

    def is_intact(self, path: Path, receipts: Receipts) -> bool:
        return False

    def create(self, path: Path) -> None:
        # The link comes before the check, as another run may replace that bundle at any time.
        with suppress(FileNotFoundError):
            link_or_copy(self.original, path)
        if not path.exists() or not measure(path).items() <= self.stated.model_dump().items():
            say(f"{self.original} is missing or damaged, so it is not reused.")
            self.unusable.add(self.original)
            raise UnreadableChunksError([])  # The plan is made again, without that file.
        if self.shape != self.stated.shape:
            self._keep_first_columns(path)

    def record(self, path: Path, receipts: Receipts) -> FileRecord:
        if self.shape == self.stated.shape:
            return self.stated
        return FileRecord(shape=self.shape, dtype=self.dtype, **measure(path))

    def _keep_first_columns(self, path: Path) -> None:
        width = self.stated.shape[1]
        with path.open("rb") as wide, replacing(path) as narrow:
            np.lib.format.read_magic(wide)
            np.lib.format.read_array_header_1_0(wide)
            narrow.write(npy_header(self))
            while len(values := np.fromfile(wide, self.dtype, COPIED_VALUES // width * width)):
                narrow.write(values.reshape(-1, width)[:, : self.shape[1]].tobytes())


class BundlePlan:
    def __init__(self, path: Path, build: Build, unusable: set[Path]) -> None:
        """`unusable` gathers the existing files that prove damaged during this command."""
        self._build, self._unusable = build, unusable
        self.staging = staging_path(path, build.fingerprint)
        self._existing: dict[tuple[str, str], list[tuple[Path, FileRecord]]] = {}
        # One that was replaced by a run that has not ended counts too, as that may be a mistake.
        for bundle in (*path.parent.glob(f"{REPLACED_PREFIX}*"), *path.parent.glob("[!.]*")):
            with suppress(InputError):
                self._add(bundle)

    def needs_computing(self, files: Files) -> bool:
        """Whether any is lacking, or has scratch that was begun, and may need to be repaired."""
        begun = self._build.record.arrays.keys() - set(self._build.record.freed)
        return any(
            self._resolved(name, file) is file or any(array.name in begun for array in file.reads)
            for name, file in files.items()
        )

    def phase(self, files: Files, memory: Memory) -> Phase:
        files = {name: self._resolved(name, file) for name, file in files.items()}
        work = [work for name, file in files.items() for work in file.work(self.staging / name)]
        return Phase("bundle", work, memory, files=files)

    def opening(
        self, files: Files, memory: Memory
    ) -> Generator[Phase, None, dict[str, list[Work]]]:
        """For files that are written as their rows are computed. Returns the work of each."""
        phase = self.phase(files, memory)
        yield replace(phase, work=[])
        return {name: file.work(self.staging / name) for name, file in phase.files.items()}

    def _add(self, bundle: Path) -> None:
        manifest = read_manifest(bundle / MANIFEST_NAME)
        intact = manifest.files.keys() - known_damaged(bundle, manifest)
        for key in product(manifest.fingerprints, intact):
            self._existing.setdefault(key, []).append((bundle / key[1], manifest.files[key[1]]))

    def _resolved(self, name: str, file: BundleFile) -> BundleFile:
        found = self._existing.get((file.fingerprint or self._build.fingerprint, name), [])
        for original, stated in sorted(found, key=lambda each: each[1].shape):
            if original not in self._unusable and stated.shape >= file.shape:
                return ExistingFile(
                    dtype=file.dtype,
                    shape=file.shape,
                    original=original,
                    stated=stated,
                    unusable=self._unusable,
                )
        return file


def link_or_copy(original: Path, path: Path) -> None:
    """A hard link takes no room. Where there can be none, a copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        os.link(original, path)
    except OSError:
        with original.open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)
