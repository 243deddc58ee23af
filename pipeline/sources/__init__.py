"""Readers that turn raw files into blocks of edges, features and labels."""

from collections.abc import Callable
from pathlib import Path

from pipeline.sources.base import Source
from pipeline.sources.ogb import find_ogb

# Each is shown a folder or a file, and returns a source if it finds its own layout there.
FINDERS: list[Callable[[Path], Source | None]] = [find_ogb]


def find_source(location: Path) -> Source | None:
    return next(filter(None, (find(location) for find in FINDERS)), None)
