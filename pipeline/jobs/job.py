"""One dataset, one set of settings and one budget: what a command acts on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hopmill import limits
from hopmill.columns import ENCODE, Preparation
from hopmill.layout import BUNDLE_STAGES, DatasetFolder, check_name
from hopmill.progress import say
from hopmill.sizes import format_bytes
from pipeline.config import load_config
from pipeline.dataset import OWN_DATA, Dataset
from pipeline.engine.budget import BASELINE_BYTES, DEFAULT_SHARE, Budget
from pipeline.engine.presence import Presence
from pipeline.engine.records import fingerprint
from pipeline.engine.spares import Spares
from pipeline.engine.store import Store
from pipeline.engine.survey import StageStatus, survey
from pipeline.stages.base import LIKE, Context
from pipeline.stages.graph import arrays_of
from pipeline.stages.ingest.released import RELEASED_SETTINGS, has_released_settings
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.registry import Registry
from pipeline.vanished import refusal

LIKE_COLUMN_BYTES = 2500  # What --like brings is held for the whole command.
Statuses = Mapping[str, StageStatus]


@dataclass(frozen=True)
class Request:
    """A command's options."""

    dataset: str
    root: Path
    stages: Sequence[str] = ()
    name: str | None = None
    variant: str | None = None
    config: Path | None = None
    assignments: Sequence[str] = ()
    memory_bytes: int | None = None
    workers: int | None = None
    scratch: Path | None = None
    scheduler: str | None = None
    wait: bool = False
    like: Preparation | None = None


class Job:
    def __init__(self, request: Request, budget: Budget) -> None:
        self.variant = None if request.variant is None else check_name(request.variant, "--variant")
        self.dataset = dataset = Dataset(request.dataset, request.root, request.name)
        like, is_own = request.like, dataset.settings_name == OWN_DATA
        held_bytes = dataset.library_bytes + (len(like.columns) * LIKE_COLUMN_BYTES if like else 0)
        self.budget = replace(budget, baseline_bytes=budget.baseline_bytes + held_bytes)
        if like and dataset.source:
            dataset.source.like = like
        layers = dataset.settings_name, request.config, request.assignments, dataset.settings
        load = partial(load_config, *layers, like=like.settings if like else {})
        config = (
            load(store_defaults=RELEASED_SETTINGS)
            if is_own and has_released_settings(dataset)
            else None
        )
        if config is None or config.section("ingest", IngestSettings).encode:
            config = load()
        self.config = config
        self.registry = Registry(config)
        wanted = request.stages or ([BUNDLE_STAGES[like.kind]] if like else [])
        self.skipped = [] if wanted else self.registry.unsuited(config)
        wanted = wanted or [name for name in config.needs if name not in self.skipped]
        context = Context(dataset, config, self.budget, self.variant, like, self.registry.types)
        self.stages, self.disk = self.registry.stages(context, wanted), context.disk
        has_raw_files = dataset.source is not None or dataset.download_name is not None
        self.spares = Spares(self.stages, config.store.keep_bytes, has_raw_files, arrays_of)
        self.presence = Presence(dataset.folder.store)
        self.scratch = _own_scratch(request, dataset.folder)

    def open_store(self) -> Store:
        path, names = self.dataset.folder.store, self.registry.builds
        return Store(path, names, self.variant, self.presence, self.scratch)

    def survey(self, store: Store | None = None) -> Statuses:
        return survey(self.stages, store or self.open_store())

    def check_files(self) -> None:
        if self.config.store.check_files and (vanished := self.dataset.vanished):
            raise refusal(vanished, self.dataset.require_source().name)

    def report(self, stages: object) -> dict[str, Any]:
        settings = {k: v for stage in self.stages for k, v in stage.identity_settings().items()}
        settings.pop(LIKE, None)
        # An ingest of format version 1 does not list it.
        settings[ENCODE] = self.config.section("ingest", IngestSettings).encode
        name = self.dataset.folder.name
        return {"dataset": name, "variant": self.variant, "settings": settings, "stages": stages}


def _own_scratch(request: Request, folder: DatasetFolder) -> Path | None:
    """A folder of this dataset's own, so that --scratch may be one that others use too."""
    if request.scratch is None:
        return None
    return request.scratch / f"hopmill-{folder.name}-{fingerprint(str(folder.path.resolve()))}"


def choose_budget(request: Request, is_run: bool) -> Budget:
    """A run is held to this machine's limit. A plan may be meant for another machine."""
    memory_bytes, limit_bytes = request.memory_bytes, limits.memory_limit_bytes()
    if memory_bytes is None:
        share_bytes = int(DEFAULT_SHARE * limits.available_memory_bytes())
        memory_bytes = max(share_bytes, min(2 * BASELINE_BYTES, int(0.95 * limit_bytes)))
    elif memory_bytes > limit_bytes:
        allowed_bytes = int(DEFAULT_SHARE * limit_bytes)
        say(
            f"Warning: --memory {format_bytes(memory_bytes)} is more than this process's limit of "
            f"{format_bytes(limit_bytes)}. A run here uses {format_bytes(allowed_bytes)}."
        )
        if is_run:
            memory_bytes = allowed_bytes
    return Budget(memory_bytes, request.workers or limits.core_limit())
