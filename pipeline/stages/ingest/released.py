"""Ingest's builds from Hopmill 0.1, which have format version 1 and were never encoded.

A finished one is built on as it is. None is ever worked on again, since its receipts mean other
things now. A build of the present format takes its place, and inherits its classes, and that it has
only numbers, which are not encoded, and that version's defaults for the hops.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from hopmill.columns import ENCODE
from hopmill.errors import InputError
from pipeline.config import AS_GIVEN
from pipeline.dataset import Dataset
from pipeline.engine.builds import Build
from pipeline.stages.ingest.settings import NUMBERS_ONLY, OF_TABLES
from pipeline.stages.ingested import Ingested

RELEASED_VERSION = 1
RELEASED_SETTINGS = {**AS_GIVEN, NUMBERS_ONLY: True}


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


def finished_release(
    dataset: Dataset, settings: Mapping[str, Any], needs_copy: bool
) -> dict[str, Any] | None:
    """The settings as a finished build of that version has them, if one serves for these."""
    as_released = {key: value for key, value in settings.items() if key not in (ENCODE, *OF_TABLES)}
    asks_for_more = settings[ENCODE] or not settings.get(NUMBERS_ONLY, True)
    for build in () if asks_for_more else _ancestors(dataset):
        identity = build.record.identity
        is_released = identity.format_version == RELEASED_VERSION
        if is_released and build.record.finished and identity.settings == as_released:
            return None if needs_copy and Ingested.of(build).in_place else as_released
    return None


def _ancestors(dataset: Dataset) -> Iterator[Build]:
    """The builds of these raw files that are of that version, or have taken the place of one.

    Read anew each time, as a repair makes a finished build an unfinished one during a run.
    """
    builds = filter(None, map(Build.open, dataset.folder.store.glob("ingest*/")))
    for build in (each for each in builds if each.name == "ingest"):
        identity = build.record.identity
        is_heir = build.record.outcome and Ingested.of(build).keeps_released_settings
        if is_heir or identity.format_version == RELEASED_VERSION:
            with suppress(InputError):  # The command that needs the raw files says what is wrong.
                if identity.inputs == dataset.contents:
                    yield build
