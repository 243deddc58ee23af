"""What the driver tells a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from pipeline.dataset import Dataset
from pipeline.engine.budget import Budget
from pipeline.engine.records import fingerprint
from pipeline.job import Request


@dataclass(frozen=True)
class PhaseOrder:
    attempt: str  # New whenever the driver plans again from the top.
    request: Request  # With full paths, and every setting spelt out.
    budget: Budget
    stamp: str
    stage: str
    builds: Mapping[str, Path]  # The stage's own, and those it reads.
    pending: Sequence[str]  # The phase's units that had no receipt when it was planned.


def stamp_of(dataset: Dataset) -> str:
    """The same only where the same Hopmill sees the same raw files."""
    statuses = (file.stat() for file in dataset.raw_files)
    files = [(status.st_size, status.st_mtime_ns) for status in statuses]
    contents = dataset.source.contents.values() if dataset.source else ()
    texts = [part for content in contents for part in content if isinstance(part, str)]
    return fingerprint([version("hopmill"), files, texts])
