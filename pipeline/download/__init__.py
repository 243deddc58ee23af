"""Fetches a known dataset into its raw/ folder, in which a file appears whole or not at all."""

import os
import shutil
from pathlib import Path

from hopmill import locks
from hopmill.files import check_free_disk, rename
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


def is_downloaded(name: str, root: Path) -> bool:
    source = find_source(open_path(root / name))
    return source is not None and not source.missing


def download(name: str, root: Path) -> Path:
    check_known(name, KNOWN_DATASETS, "dataset")
    raw, staging = DatasetFolder(root / name).raw, root / name / ".download"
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
        left_bytes = sum(fetch.bytes_left() for fetch in fetches)
        # What a zip unpacks to is known only at its end, and is at least its own size.
        zip_bytes = sum(fetch.size_bytes or 0 for fetch in fetches if fetch.path.suffix == ".zip")
        check_free_disk(staging, left_bytes + zip_bytes, f"Downloading {name}")
        say(f"{name}: downloading {format_bytes(left_bytes)} to {raw}.")
        unpacked = staging / "unpacked"
        shutil.rmtree(unpacked, ignore_errors=True)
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
    """Never over a file that is already there."""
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
