"""Fetches a known dataset into its raw/ folder, in which a file appears whole or not at all."""

import os
import shutil
from pathlib import Path

from hopmill import locks
from hopmill.files import allocated_bytes, check_free_disk, rename
from hopmill.layout import DatasetFolder
from hopmill.progress import say
from hopmill.settings import check_known
from hopmill.sizes import format_bytes
from pipeline.catalog import KNOWN_DATASETS
from pipeline.download.fetch import Fetch
from pipeline.download.unpack import unpack
from pipeline.sources import find_source
from pipeline.sources.folders import open_path

MIRROR_VARIABLE = "HOPMILL_MIRROR"
STAGING_NAME = ".download"


def is_downloaded(name: str, root: Path) -> bool:
    source = find_source(open_path(root / name))
    return source is not None and not source.missing


def expected_peak_bytes(name: str, folder: DatasetFolder, stages_bytes: int) -> int:
    """The disk that a download and then the stages need, without asking the server."""
    zip_bytes = KNOWN_DATASETS[name].zip_bytes
    have_bytes = min(allocated_bytes(folder.path / STAGING_NAME), zip_bytes)
    return _peak_bytes(zip_bytes - have_bytes, zip_bytes, stages_bytes)


def _peak_bytes(left_bytes: int, zip_bytes: int, stages_bytes: int) -> int:
    """The rest of the download, and then the larger of unpacking and the stages.

    A zip is deleted between those two. Its unpacked size is not known yet, so its own size is used.
    """
    return left_bytes + max(zip_bytes, stages_bytes)


def download(name: str, root: Path, stages_bytes: int = 0) -> Path:
    """Returns raw/. It refuses to start unless `stages_bytes` of disk would be left afterwards."""
    check_known(name, KNOWN_DATASETS, "dataset")
    raw, staging = DatasetFolder(root / name).raw, root / name / STAGING_NAME
    with locks.writing(staging):
        if is_downloaded(name, root):
            say(f"{name} is already in {raw.parent}.")
            return raw
        mirror = os.environ.get(MIRROR_VARIABLE, "").rstrip("/")
        fetches = [
            Fetch(f"{mirror}/{name}/{file}" if mirror else url, staging / file)
            for file, url in KNOWN_DATASETS[name].files.items()
            if file.endswith(".zip") or not (raw / file).exists()
        ]
        unpacked = staging / "unpacked"
        shutil.rmtree(unpacked, ignore_errors=True)
        left_bytes = sum(fetch.bytes_left() for fetch in fetches)
        zip_bytes = sum(fetch.size_bytes or 0 for fetch in fetches if fetch.path.suffix == ".zip")
        work = f"Downloading {name}{' and running its stages' if stages_bytes else ''}"
        check_free_disk(staging, _peak_bytes(left_bytes, zip_bytes, stages_bytes), work)
        say(f"{name}: downloading {format_bytes(left_bytes)} to {raw}.")
        unpacked.mkdir()
        for fetch in fetches:
            fetch.run()
        for fetch in fetches:
            if fetch.path.suffix == ".zip":
                unpack(fetch.path, unpacked)
            else:
                rename(fetch.path, unpacked / fetch.path.name)
        _publish(unpacked, raw)
        for fetch in fetches:
            fetch.discard()
    return raw


def _publish(unpacked: Path, raw: Path) -> None:
    """Move the files into raw/, keeping any that are already there."""
    if not os.path.lexists(raw):
        rename(unpacked, raw)
        return
    for path in sorted(unpacked.rglob("*")):
        destination = raw / path.relative_to(unpacked)
        if path.is_dir():
            destination.mkdir(exist_ok=True)
        elif not os.path.lexists(destination):
            # raw/ may be a link to another disk, where the move is a copy.
            partial = destination.with_name(f".{destination.name}.partial")
            rename(Path(shutil.move(path, partial)), destination)
    shutil.rmtree(unpacked)
