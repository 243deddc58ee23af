"""Ingest's builds from Hopmill 0.1, which have format version 1 and were never encoded.

A finished one is built on as it is. None is ever worked on again, since its receipts mean other
things now. A build of the present format takes its place, and inherits that it is not encoded.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from hopmill.columns import ENCODE
from hopmill.errors import InputError
from pipeline.dataset import Dataset
from pipeline.engine.builds import Build, BuildRecord

RELEASED_VERSION = 1
INHERITED = "keeps_released_settings"  # A fact of a build that has taken the place of one.


def has_released_settings(dataset: Dataset) -> bool:
    """Whether these very raw files were first ingested by that Hopmill."""
    return any(
        _is_of_raw_files(record, dataset)
        for record in _ingest_records(dataset)
        if record.identity.format_version == RELEASED_VERSION
        or (record.outcome and record.outcome.facts.get(INHERITED))
    )


def finished_release(dataset: Dataset, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The settings as a finished build of that version has them, if one serves for these."""
    as_released = {key: value for key, value in settings.items() if key != ENCODE}
    is_there = not settings[ENCODE] and any(
        _is_of_raw_files(record, dataset)
        for record in _ingest_records(dataset)
        if record.finished
        and record.identity.format_version == RELEASED_VERSION
        and record.identity.settings == as_released
    )
    return as_released if is_there else None


def _ingest_records(dataset: Dataset) -> Iterator[BuildRecord]:
    """Read anew each time, as a repair makes a finished build an unfinished one during a run."""
    builds = filter(None, map(Build.open, dataset.folder.store.glob("ingest*/")))
    return (build.record for build in builds if build.record.identity.stage == "ingest")


def _is_of_raw_files(record: BuildRecord, dataset: Dataset) -> bool:
    with suppress(InputError):  # The command that needs the raw files says what is wrong.
        return record.identity.inputs == dataset.contents
    return False
