from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from hopmill.errors import HopmillError, InputError
from hopmill.progress import say
from pipeline.dataset import OWN_DATA
from pipeline.engine.builds import Build
from pipeline.engine.phases import Phases, Plan, bringing_back
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Builds
from pipeline.sources.base import ArrayFile, ArraySource, RawGraph
from pipeline.sources.tables.description import Description
from pipeline.sources.tables.source import TableSource
from pipeline.stages.base import LIKE, Context, GraphStage
from pipeline.stages.graph import Graph
from pipeline.stages.ingest import released
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.forecasting import expected_graph
from pipeline.stages.ingest.placing import in_place
from pipeline.stages.ingest.settings import OF_TABLES, OF_TIME, IngestSettings
from pipeline.stages.ingest.storing import ARRAYS, Storing
from pipeline.stages.ingest.summary import describe_ingested, with_what_was_made_up
from pipeline.stages.ingest.training import TrainingIngest
from pipeline.stages.ingest.writing import content_fingerprints, store_graph
from pipeline.stages.ingested import Ingested
from pipeline.stages.views import View

if TYPE_CHECKING:
    from pipeline.stages.ingest.tables import TableIngest

FORMAT_VERSION = 3


class Ingest(GraphStage[Ingested]):
    name = "ingest"
    settings_type = IngestSettings
    settings: IngestSettings
    result_type = Ingested
    outputs = (*ARRAYS, "ids", "columns")
    takes_timed_rows = True

    @classmethod
    def on(cls, view: View, context: Context) -> GraphStage[Any]:
        """The whole graph comes from the raw files, and the training graph from the whole."""
        return (TrainingIngest if view.training else cls)(view, context)

    @property
    def format_version(self) -> int:  # type: ignore[override]
        return released.RELEASED_VERSION if self._released_settings() else FORMAT_VERSION

    def identity_settings(self) -> dict[str, Any]:
        return self._released_settings() or self._present_settings

    def _released_settings(self) -> dict[str, Any] | None:
        dataset, needs_copy = self.context.dataset, self.settings.copy_features
        return released.finished_release(dataset, self._present_settings, needs_copy)

    def work_left(self, build: Build) -> str | None:
        lacks_copy = self.settings.copy_features and Ingested.of(build).in_place
        return "its features are to be copied" if lacks_copy else None

    @cached_property
    def _present_settings(self) -> dict[str, Any]:
        settings = super().identity_settings()
        del settings["ingest.copy_features"]  # It changes no result, and a copy is never dropped.
        for key in () if self.context.dataset.settings_name == OWN_DATA else OF_TABLES:
            del settings[key]
        for key in (key for key, unset in OF_TIME.items() if settings[key] == unset):
            del settings[key]
        if like := self.context.like:
            settings[LIKE] = fingerprint(
                like.model_dump(mode="json", include={"columns", "known_nodes"})
            )
        return settings

    def input_fingerprints(self, builds: Builds) -> dict[str, str]:
        return self.context.dataset.contents

    def output_fingerprints(self, result: Ingested) -> dict[str, str]:
        outputs = content_fingerprints(result) | {"ids": ""}
        if result.id_type:
            ids = [result.build.array(f"ids-{part}").checksums() for part in ("lengths", "text")]
            outputs["ids"] = fingerprint([result.id_type, ids])
        # Other curves can give the same features, and the bundle's record must change even so.
        if result.curves or self.context.like:
            outputs["columns"] = fingerprint(result.columns)
        return outputs

    def check_can_run(self) -> None:
        self.context.dataset.require_source()

    def announce(self) -> None:
        say(f"ingest: reading {self.context.dataset.require_source().name}")

    def plan(self, build: Build, graph: Graph) -> Phases[Ingested]:
        if build.record.identity.format_version != FORMAT_VERSION:
            raise HopmillError(f"Another run has changed {build.path}. Repeat the command.")
        if self.settings.copy_features and "features" in build.record.freed:
            yield bringing_back([build.array("features")])
        dataset, source = self.context.dataset, self.context.dataset.require_source()
        if isinstance(source, TableSource):
            for phase in (plan := Plan(self._from_tables(build, source))):
                yield replace(phase, keeps_freed_memory=True)
            stored = plan.value
        else:
            assert isinstance(source, ArraySource)
            raw = yield from self._find_classes(build, source.graph, None)
            stored = (yield from self._storing(build, raw)).model_copy(update={"id_type": None})
        if not self.settings.encode and released.has_released_settings(dataset):
            stored = stored.model_copy(update={"keeps_released_settings": True})
        reading = with_what_was_made_up(stored, self.settings, self.context)
        return stored.model_copy(update={"reading": reading})

    def forecast_phases(self, build: Build, builds: Builds) -> Phases[Ingested]:
        dataset, storing = self.context.dataset, partial(self._storing, build)
        if not isinstance(dataset.source, TableSource):
            if stated := [key for key in OF_TIME if key in self._present_settings]:
                name = dataset.require_source().name
                raise InputError(f"{stated[0]} is for tables with `time`, and {name} has none.")
            return storing(expected_graph(dataset, self.context.like))
        from pipeline.stages.ingest.table_forecast import forecast_tables

        return forecast_tables(self._table_ingest(build, dataset.source), dataset.shape, storing)

    def describe(self, result: Ingested) -> str:
        return describe_ingested(result)

    def _table_ingest(self, build: Build, source: TableSource) -> "TableIngest":
        from pipeline.stages.ingest.tables import TableIngest  # Only tables pay for Arrow.

        return TableIngest(source, build, self.context, self.settings)

    def _from_tables(self, build: Build, source: TableSource) -> Phases[Ingested]:
        tables = self._table_ingest(build, source)
        raw = yield from tables.phases()
        raw = yield from tables.carry(raw)
        raw = yield from self._find_classes(build, raw, source.description)
        stored = yield from self._storing(build, raw)
        return stored.model_copy(update=(yield from tables.finish(raw, stored)))

    def _find_classes(
        self, build: Build, raw: RawGraph, stated: Description | None
    ) -> Phases[RawGraph]:
        if not self.settings.encode and (kept := released.released_classes(self.context.dataset)):
            stated = (stated or Description()).model_copy(update=kept)
        return ClassFinder(build, self.settings, stated).phases(raw)

    def _storing(self, build: Build, raw: RawGraph) -> Phases[Ingested]:
        dataset, chunk_bytes = self.context.dataset, int(self.context.config.store.chunk_bytes)
        is_text = isinstance(dataset.source, TableSource)
        # An array that is taken whole has nothing to be parsed.
        keeps_values = is_text and not isinstance(next(iter(raw.features), None), ArrayFile)
        storing = Storing(build, raw, self.settings, chunk_bytes, self.context.like, keeps_values)
        return store_graph(storing, partial(in_place, storing, self.context))
