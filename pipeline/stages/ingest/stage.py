from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from hopmill.columns import COUNT_NAMES, Column
from hopmill.errors import HopmillError
from hopmill.progress import say
from hopmill.wording import show, some
from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Memory, keeping_freed_memory
from pipeline.engine.builds import Build, Outcome
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Inputs, Phases
from pipeline.sources.base import ArraySource, GraphShape
from pipeline.sources.tables.description import Description
from pipeline.sources.tables.source import TableSource
from pipeline.stages.base import LIKE, GraphStage
from pipeline.stages.ingest import released
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.encoding import describe_encoding
from pipeline.stages.ingest.fitting import Fitting
from pipeline.stages.ingest.hashed import IdHashes, number_hashes
from pipeline.stages.ingest.in_place import InPlaceFeatures, can_stay_in_place
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.writing import RESULTS, GraphWriter, estimate_writing, ingested_shape

FORMAT_VERSION = 2
ID_BYTES = 24  # A guess at an id's text and length, for the plan.
TABLE_CORE_SECONDS_PER_CELL = 1.2e-7


class Ingest(GraphStage):
    name = "ingest"
    settings_type = IngestSettings
    settings: IngestSettings

    results = RESULTS

    @property
    def format_version(self) -> int:  # type: ignore[override]
        is_released = released.finished_release(self.context.dataset, self._present_settings())
        return released.RELEASED_VERSION if is_released else FORMAT_VERSION

    def identity_settings(self) -> dict[str, Any]:
        settings = self._present_settings()
        return released.finished_release(self.context.dataset, settings) or settings

    def _present_settings(self) -> dict[str, Any]:
        like = {LIKE: self._like_fingerprint} if self.context.like else {}
        return super().identity_settings() | like

    @cached_property
    def _like_fingerprint(self) -> str:
        assert self.context.like is not None
        return fingerprint(self.context.like.model_dump(mode="json", include={"columns"}))

    @property
    def _fitting(self) -> Fitting:
        is_parsed = isinstance(self.context.dataset.source, TableSource)
        return Fitting(self.settings, self.context.like, keeps_values=is_parsed)

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return self.context.dataset.contents

    def check_can_run(self) -> None:
        self.context.dataset.require_source()

    def estimate(self, done: Inputs) -> Estimate:
        like, features = self.context.like, self.geometry(self.context.shape).features
        columns = len(like.columns) if like else self.context.dataset.shape.features
        return self._fitting.added_to(self._estimate_storing(), features, columns)

    def _estimate_storing(self) -> Estimate:
        dataset, geometry = self.context.dataset, self.geometry(self.context.shape)
        source, shape = dataset.source, geometry.shape
        is_open = isinstance(source, ArraySource) and not dataset.has_catalog_shape
        graph = source.graph if isinstance(source, ArraySource) and is_open else None
        in_place = can_stay_in_place(dataset, geometry.features, self.settings, self.context.like)
        if not isinstance(source, TableSource):
            return estimate_writing(geometry, self.settings, graph, in_place)

        from pipeline.stages.ingest.id_index import index_bytes  # Only tables pay for Arrow.
        from pipeline.stages.ingest.tables import text_rows, text_task_bytes

        listing_rows = shape.nodes if source.schema.nodes else shape.edges
        text_units = ceil_div(listing_rows, text_rows(geometry.chunk_bytes))
        writing = estimate_writing(geometry, self.settings, None)
        tables = source.schema.node_tables
        reader_bytes = max(
            text_task_bytes(source.schema, geometry.chunk_bytes),
            sum(c.table.reader_bytes(c.find("features")) for c in tables if c.find("features")),
        )
        memory = Memory(
            writing.memory[0].shared_bytes + index_bytes(shape.nodes),
            writing.memory[0].most_task_bytes + reader_bytes,
        )
        joined = [columns for columns in source.schema.node_tables[1:] if columns.id is not None]
        values = sum(each.length or 1 for c in joined for each in c.numbers("features"))
        joined_bytes = len(joined) * (ID_BYTES + 28) + 8 * values
        cells = 2 * shape.edges + shape.nodes * (shape.features + 2)
        scratch_bytes, id_bytes = shape.nodes * (ID_BYTES + joined_bytes), shape.nodes * ID_BYTES
        return Estimate(
            units=writing.units + text_units + len(source.tables) + 3,
            files=writing.files + 7 * text_units,
            memory=[memory],
            peak_disk_bytes=writing.peak_disk_bytes + id_bytes + scratch_bytes,
            final_disk_bytes=writing.final_disk_bytes + id_bytes,
            result_bytes=writing.result_bytes + id_bytes,
            scratch_bytes=writing.scratch_bytes + scratch_bytes,
            core_seconds=writing.core_seconds + cells * TABLE_CORE_SECONDS_PER_CELL,
        )

    def phases(self, build: Build, inputs: Inputs) -> Phases:
        if build.record.identity.format_version != FORMAT_VERSION:
            raise HopmillError(f"Another run has changed {build.path}. Repeat the command.")
        source = self.context.dataset.require_source()
        say(f"ingest: reading {source.name}")
        if isinstance(source, TableSource):
            with keeping_freed_memory():
                outcome = yield from self._table_phases(source, build)
        else:
            assert isinstance(source, ArraySource)
            outcome = yield from self._array_phases(source, build)
        outputs, facts = dict(outcome.outputs), dict(outcome.facts)
        # Other curves can give the same features, and the bundle's record must change even so.
        if facts["curves"] or self.context.like:
            outputs["columns"] = fingerprint(facts["columns"])
        if not self.settings.encode and released.has_released_settings(self.context.dataset):
            facts[released.INHERITED] = True
        return Outcome(outputs=outputs, facts=facts)

    def _array_phases(self, source: ArraySource, build: Build) -> Phases:
        dataset, like = self.context.dataset, self.context.like
        graph = yield from self._class_finder(build, number_hashes, None).phases(source.graph)
        geometry = self.geometry(self.settings.stored_shape(graph.shape, like))
        writer, in_place = GraphWriter(build, graph, geometry, self._fitting), None
        if can_stay_in_place(dataset, geometry.features, self.settings, like):
            build.free(["features"])  # Which records that the store holds no chunks of it.
            in_place = InPlaceFeatures.of(build.array("features"), dataset)
        outcome = yield from writer.phases(in_place=in_place)
        facts = {"id_type": None, "reading": self._reading(outcome.facts, {})}
        return Outcome(outputs=outcome.outputs | {"ids": ""}, facts=outcome.facts | facts)

    def _table_phases(self, source: TableSource, build: Build) -> Phases:
        from pipeline.stages.ingest.tables import TableIngest

        # The estimated counts size these units. They come from the files, and so never vary.
        chunk_bytes = self.geometry(source.shape).chunk_bytes
        may_drop = self.settings.unknown_endpoints == "drop"
        tables = TableIngest(source, build, chunk_bytes, self.context.budget, may_drop)
        tables.needs_two_classes = self.context.like is None
        build.expect_units(self.estimate({}).units)
        graph = yield from tables.phases()
        classes = self._class_finder(build, tables.nodes.hashes, source.description)
        graph = yield from classes.phases(graph)
        geometry = self.geometry(self.settings.stored_shape(graph.shape, self.context.like))
        writer = GraphWriter(build, graph, geometry, self._fitting, tables.nodes.hashes)
        outcome = yield from writer.phases()
        facts = yield from tables.finish(graph)
        facts["reading"] = self._reading(outcome.facts, facts["reading"])
        arrays = tables.nodes.ids.arrays if tables.nodes.ids else []
        ids = fingerprint([facts["id_type"], [a.checksums() for a in arrays]]) if arrays else ""
        return Outcome(outputs=outcome.outputs | {"ids": ids}, facts=outcome.facts | facts)

    def _class_finder(
        self, build: Build, id_hashes: IdHashes, stated: Description | None
    ) -> ClassFinder:
        if not self.settings.encode and (kept := released.released_classes(self.context.dataset)):
            stated = (stated or Description()).model_copy(update=kept)
        return ClassFinder(build, id_hashes, self.settings, stated)

    def _reading(self, facts: Mapping[str, Any], taken: dict[str, str]) -> dict[str, str]:
        """What was taken from the files, with what ingest has made up for what they lack."""
        settings, reading = self.settings, dict(taken)

        def add(key: str, text: str) -> None:
            reading[key] = "; ".join(filter(None, [reading.get(key), text]))

        hashed = f"by a hash of each id, with ingest.seed={settings.seed}"
        if facts["made_split"] == "all":
            add(
                "split",
                f"none was given, so it is random, {hashed}. A random split can flatter data that "
                "has a time order: for that, give one in which the test nodes are the latest",
            )
        elif facts["made_split"]:
            add("split", f"it has no valid nodes, so some train nodes became those, {hashed}")
        if not facts["columns"]:
            given = "the run had none" if facts["given_features"] else "none were given"
            add("features", f"{given}, so {settings.random_features} random ones, {hashed}")
        if facts["in_place"]:
            add("features", "read from the Zarr array itself, and not copied")
        if facts["filled_values"]:
            add(
                "features",
                f"{facts['filled_values']:,} missing, filled with {settings.missing_features}",
            )
        if settings.edge_counts:
            add("features", f"the counts {' and '.join(COUNT_NAMES)}")
        if self.context.like:
            add("columns", "matched by name to the run's, with its fills and scales")
        columns = [Column(**fields) for fields in facts["columns"]]
        for text in describe_encoding(columns, facts["clipped_features"], facts["clipped_values"]):
            add("columns", text)
        if extra := facts["left_out_features"]:
            add("left out", f"{some(list(map(show, extra)))}, which the run did not have")
        if unused := self.context.dataset.require_source().unused:
            add("left out", some(list(map(show, unused))))
        last = ("left out", "skipped")
        return dict(sorted(reading.items(), key=lambda item: item[0] in last))

    def tidy(self, build: Build, inputs: Inputs) -> None:
        shape = replace(ingested_shape(build), features=build.outcome.facts["given_features"])
        self.context.dataset.remember(shape, build.outcome.outputs)

    def describe(self, facts: Mapping[str, Any]) -> str:
        shape = GraphShape(**facts["shape"])
        dropped, unlabelled = facts["dropped_edges"], facts["unlabelled_nodes"]
        splits = ", ".join(_describe_split(name, facts) for name in ("train", "valid", "test"))
        return (
            f"{shape.nodes:,} nodes, {shape.edges:,} edges"
            f"{f' ({dropped:,} dropped for an unknown endpoint)' if dropped else ''}, "
            f"{shape.features:,} features, {len(facts['classes']):,} classes"
            f"{f', {unlabelled:,} nodes without a label' if unlabelled else ''}; "
            f"{splits}."
        ) + "".join(f"\n  {key + ':':<10}{text}." for key, text in facts["reading"].items())


def _describe_split(name: str, facts: Mapping[str, Any]) -> str:
    size = facts[name]
    labelled = facts.get(f"{name}_labelled", size)  # A build of version 1 has not counted them.
    return f"{size:,} {name}" + (f" ({labelled:,} labelled)" if labelled < size else "")
