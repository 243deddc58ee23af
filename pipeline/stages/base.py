"""What every stage is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hopmill.settings import Settings
from pipeline.config import Config, StoreSettings
from pipeline.dataset import Dataset
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.stage import Inputs, Stage
from pipeline.sources.base import GraphShape
from pipeline.stages.geometry import Geometry


@dataclass(frozen=True)
class Context:
    dataset: Dataset
    config: Config
    budget: Budget
    variant: str | None
    wanted: Sequence[str]  # The stages that the command asked for.


class GraphStage(Stage):
    settings: Settings

    def __init__(self, context: Context) -> None:
        self.context = context
        self.store_settings = context.config.section("store", StoreSettings)

    @property
    def needs(self) -> Sequence[str]:
        return self.context.config.needs[self.name]

    @property
    def bundle_path(self) -> Path | None:
        if self.bundle_kind is None:
            return None
        return self.context.dataset.folder.bundle(self.bundle_kind, self.context.variant)

    def identity_settings(self) -> dict[str, Any]:
        own = {f"{self.name}.{key}": value for key, value in self.settings.model_dump().items()}
        return own | {"store.chunk_bytes": int(self.store_settings.chunk_bytes)}

    def bundle_settings(self, build: Build, inputs: Inputs) -> dict[str, Any]:
        """The settings of this stage and of those it reads, for a manifest."""
        return {
            key: value
            for source in (*inputs.values(), build)
            for key, value in source.record.identity.settings.items()
        }

    def geometry(self, shape: GraphShape) -> Geometry:
        return Geometry(shape, int(self.store_settings.chunk_bytes))
