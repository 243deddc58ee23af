"""Ingest's builds from Hopmill 0.1, which have format version 1 and were never encoded.

A finished one is built on as it is. None is ever worked on again, since its receipts mean other
things now. A build of the present format takes its place, and inherits its classes, and that it is
not encoded.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from hopmill.columns import ENCODE
from hopmill.errors import InputError
from pipeline.dataset import Dataset
from pipeline.engine.builds import Build, BuildRecord
from pipeline.stages.ingested import Ingested

RELEASED_VERSION = 1


def has_released_settings(dataset: Dataset) -> bool:
    """Whether these very raw files were first ingested by that Hopmill."""
    return any(_ancestors(dataset))


def released_classes(dataset: Dataset) -> dict[str, str]:
    """The keys of a description that keep the classes as they were, and so its bundles valid."""
    for ingested in (Ingested.of(build) for build in _ancestors(dataset) if build.record.outcome):
        if ingested.shape.label_columns > 1:
            return {"task": "multilabel"}
        if len(ingested.classes) == 2:
            return {"positive": str(ingested.classes[1])}
    return {}


def _ancestors(dataset: Dataset) -> Iterator[Build]:
    for build in _ingests(dataset):
        is_heir = build.record.outcome and Ingested.of(build).keeps_released_settings
        is_released = build.record.identity.format_version == RELEASED_VERSION
        if (is_released or is_heir) and _is_of_raw_files(build.record, dataset):
            yield build


def finished_release(dataset: Dataset, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The settings as a finished build of that version has them, if one serves for these."""
    as_released = {key: value for key, value in settings.items() if key != ENCODE}
    is_there = not settings[ENCODE] and any(
        _is_of_raw_files(record, dataset)
        for record in (build.record for build in _ingests(dataset))
        if record.finished
        and record.identity.format_version == RELEASED_VERSION
        and record.identity.settings == as_released
    )
    return as_released if is_there else None


def _ingests(dataset: Dataset) -> Iterator[Build]:
    """Read anew each time, as a repair makes a finished build an unfinished one during a run."""
    builds = filter(None, map(Build.open, dataset.folder.store.glob("ingest*/")))
    return (build for build in builds if build.name == "ingest")


def _is_of_raw_files(record: BuildRecord, dataset: Dataset) -> bool:
    with suppress(InputError):  # The command that needs the raw files says what is wrong.
        return record.identity.inputs == dataset.contents
    return False
