"""What every stage is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hopmill.columns import Preparation
from hopmill.settings import Settings
from pipeline.catalog import KNOWN_DATASETS
from pipeline.config import Config, StoreSettings
from pipeline.dataset import Dataset
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.runs import Runs
from pipeline.engine.stage import Inputs, Stage
from pipeline.sources.base import GraphShape
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.settings import IngestSettings

TRAINING_SUFFIX = "_train"
# Among ingest's settings, the fingerprint of the columns that this option brings.
LIKE = "--like"


def training_inputs(inputs: Inputs) -> Inputs:
    """The builds on the training nodes' own graph, under their stages' plain names."""
    return {
        name.removesuffix(TRAINING_SUFFIX): build
        for name, build in inputs.items()
        if name.endswith(TRAINING_SUFFIX)
    }


@dataclass(frozen=True)
class Context:
    dataset: Dataset
    config: Config
    budget: Budget
    variant: str | None
    runs: Runs
    wanted: Sequence[str]  # The stages that the command asked for.
    like: Preparation | None

    @property
    def shape(self) -> GraphShape:
        """The graph as ingest will store it, for estimates."""
        settings = self.config.section("ingest", IngestSettings)
        return settings.stored_shape(self.dataset.shape, self.like)


class GraphStage(Stage):
    settings_type: ClassVar[type[Settings]]
    section: ClassVar[str | None] = None  # Of stages.yaml, when it is not the stage's own name.

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.config.section(self.section or self.name, self.settings_type)
        self.store_settings = context.config.section("store", StoreSettings)

    @property
    def needs(self) -> Sequence[str]:
        needs = self.graph_needs
        return [*needs, *(name + TRAINING_SUFFIX for name in needs if self.is_inductive)]

    @property
    def graph_needs(self) -> Sequence[str]:
        """The stages that it reads for one graph."""
        return self.context.config.needs[self.name]

    @property
    def is_inductive(self) -> bool:
        """Whether it writes a bundle, and that has rows from the training nodes' own graph."""
        return self.bundle_kind is not None and self.context.config.inductive

    @property
    def bundle_path(self) -> Path | None:
        if self.bundle_kind is None:
            return None
        return self.context.dataset.folder.bundle(self.bundle_kind, self.context.variant)

    def identity_settings(self) -> dict[str, Any]:
        own = {f"{self.name}.{key}": value for key, value in self.settings.model_dump().items()}
        mode = {"inductive": self.is_inductive} if self.bundle_kind else {}
        return own | mode | {"store.chunk_bytes": int(self.store_settings.chunk_bytes)}

    def provenance(self, build: Build, inputs: Inputs) -> dict[str, Any]:
        """A manifest's fields that say how it was made, by this stage and by those it reads."""
        settings = {
            key: value
            for source in (*inputs.values(), build)
            for key, value in source.record.identity.settings.items()
            if key != LIKE
        }
        name = self.context.dataset.settings_name
        return {
            "kind": self.bundle_kind,
            "settings": settings,
            "given_settings": [key for key in self.context.config.given if key in settings],
            "known_dataset": name if name in KNOWN_DATASETS else None,
        }

    def free_unless_small(self, build: Build, names: Iterable[str]) -> None:
        """Scratch that a later run might reuse, or that another run may be using now."""
        if self.context.runs.other() is None:
            build.free(names, self.store_settings.keep_bytes)

    def geometry(self, shape: GraphShape) -> Geometry:
        return Geometry(shape, int(self.store_settings.chunk_bytes))
