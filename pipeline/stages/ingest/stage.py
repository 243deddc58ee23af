from dataclasses import replace
from functools import cached_property
from typing import Any

from hopmill.errors import HopmillError
from hopmill.progress import say
from pipeline.engine.arrays import ArrayLayout
from pipeline.engine.builds import Build
from pipeline.engine.phases import Phases, Plan
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Builds
from pipeline.sources.base import ArraySource, GraphShape, RawGraph
from pipeline.sources.tables.description import Description
from pipeline.sources.tables.source import TableSource
from pipeline.sources.zarr_group import IN_PLACE_BYTES, ZarrSource, ZarrTable
from pipeline.stages.base import LIKE, Context, GraphStage
from pipeline.stages.geometry import Geometry
from pipeline.stages.graph import Graph
from pipeline.stages.ingest import released, unread
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.fitting import Fitting
from pipeline.stages.ingest.given import numbered_names
from pipeline.stages.ingest.hashed import IdHashes, number_hashes
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.summary import describe_ingested, with_what_was_made_up
from pipeline.stages.ingest.training import TrainingIngest
from pipeline.stages.ingest.writing import ARRAYS, KEPT_ARRAYS, GraphWriter, content_fingerprints
from pipeline.stages.ingested import Ingested, InPlaceFeatures
from pipeline.stages.views import View

FORMAT_VERSION = 2


class Ingest(GraphStage[Ingested]):
    name = "ingest"
    settings_type = IngestSettings
    settings: IngestSettings
    result_type = Ingested
    outputs = (*ARRAYS, "ids", "columns")
    kept_arrays = KEPT_ARRAYS

    @classmethod
    def on(cls, view: View, context: Context) -> GraphStage[Any]:
        """The whole graph comes from the raw files, and the training graph from the whole."""
        return (TrainingIngest if view.training else cls)(view, context)

    @property
    def format_version(self) -> int:  # type: ignore[override]
        is_released = released.finished_release(self.context.dataset, self._present_settings)
        return released.RELEASED_VERSION if is_released else FORMAT_VERSION

    def identity_settings(self) -> dict[str, Any]:
        settings = self._present_settings
        return released.finished_release(self.context.dataset, settings) or settings

    @cached_property
    def _present_settings(self) -> dict[str, Any]:
        if (like := self.context.like) is None:
            return super().identity_settings()
        columns = like.model_dump(mode="json", include={"columns"})
        return super().identity_settings() | {LIKE: fingerprint(columns)}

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

    def plan(self, build: Build, graph: Graph) -> Phases[Ingested]:
        if build.record.identity.format_version != FORMAT_VERSION:
            raise HopmillError(f"Another run has changed {build.path}. Repeat the command.")
        dataset, source = self.context.dataset, self.context.dataset.require_source()
        say(f"ingest: reading {source.name}")
        if isinstance(source, TableSource):
            for phase in (plan := Plan(self._from_tables(build, source))):
                yield replace(phase, keeps_freed_memory=True)
            stored = plan.value
        else:
            assert isinstance(source, ArraySource)
            raw = yield from self._class_finder(build, number_hashes, None).phases(source.graph)
            stored = (yield from self._storing(build, raw)).model_copy(update={"id_type": None})
        added: dict[str, Any] = {
            "reading": with_what_was_made_up(stored, self.settings, self.context)
        }
        if not self.settings.encode and released.has_released_settings(dataset):
            added["keeps_released_settings"] = True
        return stored.model_copy(update=added)

    def forecast_phases(self, build: Build, builds: Builds) -> Phases[Ingested]:
        source, like = self.context.dataset.source, self.context.like
        names = [column.name for column in like.columns] if like else None
        storing = self._storing(build, unread.expected_graph(self.context.dataset, names))
        if not isinstance(source, TableSource):
            return storing
        return unread.from_tables(storing, source, build, self._geometry(source.shape).chunk_bytes)

    def describe(self, result: Ingested) -> str:
        return describe_ingested(result)

    def _from_tables(self, build: Build, source: TableSource) -> Phases[Ingested]:
        from pipeline.stages.ingest.tables import TableIngest  # Only tables pay for Arrow.

        # The estimated counts size these units. They come from the files, and so never vary.
        chunk_bytes = self._geometry(source.shape).chunk_bytes
        may_drop = self.settings.unknown_endpoints == "drop"
        tables = TableIngest(source, build, chunk_bytes, self.context.budget, may_drop)
        tables.needs_two_classes = self.context.like is None
        raw = yield from tables.phases()
        hashes = tables.nodes.hashes
        raw = yield from self._class_finder(build, hashes, source.description).phases(raw)
        stored = yield from self._storing(build, raw, hashes)
        return stored.model_copy(update=(yield from tables.finish(raw)))

    def _storing(
        self, build: Build, raw: RawGraph, id_hashes: IdHashes = number_hashes
    ) -> Phases[Ingested]:
        dataset, like = self.context.dataset, self.context.like
        geometry = self._geometry(self.settings.stored_shape(raw.shape, like))
        fitting = Fitting(self.settings, like, keeps_values=isinstance(dataset.source, TableSource))
        writer = GraphWriter(build, raw, geometry, fitting, id_hashes)
        if self._can_stay_in_place(geometry.features):
            writer.arrays["features"] = InPlaceFeatures.of(writer.arrays["features"], dataset)
        return writer.phases()

    def _can_stay_in_place(self, layout: ArrayLayout) -> bool:
        """Whether the features can be read from the user's Zarr array, and so need no copy.

        A block of one lane must read little else, and give what a copy would hold.
        """
        source, like, settings = self.context.dataset.source, self.context.like, self.settings
        is_remote = self.context.dataset.is_remote
        if not isinstance(source, ZarrSource) or is_remote or not source.graph.features:
            return False
        table, (width,) = source.graph.features[0], layout.row_shape
        assert isinstance(table, ZarrTable)
        return (
            settings.missing_features == "error"
            and not settings.encode
            and not settings.edge_counts
            and (like is None or [c.name for c in like.columns] == numbered_names(table.columns))
            and table.chunk_columns <= width
            and table.chunk_rows <= 2 * layout.block_rows
            and table.read_bytes(layout.block_rows, width) <= IN_PLACE_BYTES
        )

    def _geometry(self, shape: GraphShape) -> Geometry:
        return Geometry(shape, int(self.context.config.store.chunk_bytes))

    def _class_finder(
        self, build: Build, id_hashes: IdHashes, stated: Description | None
    ) -> ClassFinder:
        if not self.settings.encode and (kept := released.released_classes(self.context.dataset)):
            stated = (stated or Description()).model_copy(update=kept)
        return ClassFinder(build, id_hashes, self.settings, stated)
