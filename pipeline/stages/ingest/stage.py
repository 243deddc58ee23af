from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hopmill.progress import say
from hopmill.wording import show, some
from pipeline.engine.arrays import ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Inputs, Phases
from pipeline.sources.base import ArraySource, GraphShape
from pipeline.sources.tables.source import TableSource
from pipeline.stages.base import GraphStage
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.hashed import number_hashes
from pipeline.stages.ingest.in_place import InPlaceFeatures, can_stay_in_place
from pipeline.stages.ingest.settings import COUNT_NAMES, IngestSettings
from pipeline.stages.ingest.writing import RESULTS, GraphWriter, estimate_writing, ingested_shape

ID_BYTES = 24  # A guess at an id's text and length, for the plan.
TABLE_CORE_SECONDS_PER_CELL = 1.2e-7


class Ingest(GraphStage):
    name = "ingest"
    format_version = 1
    settings_type = IngestSettings
    settings: IngestSettings

    results = RESULTS

    def input_fingerprints(self, inputs: Inputs) -> dict[str, str]:
        return self.context.dataset.contents

    def check_can_run(self) -> None:
        self.context.dataset.require_source()

    def estimate(self, done: Inputs) -> Estimate:
        dataset, geometry = self.context.dataset, self.geometry(self.context.shape)
        source, shape = dataset.source, geometry.shape
        is_open = isinstance(source, ArraySource) and not dataset.has_catalog_shape
        graph = source.graph if isinstance(source, ArraySource) and is_open else None
        in_place = can_stay_in_place(dataset, geometry.features, self.settings)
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
        dataset = self.context.dataset
        source = dataset.require_source()
        say(f"ingest: reading {source.name}")
        if isinstance(source, TableSource):
            return (yield from self._table_phases(source, build))
        assert isinstance(source, ArraySource)
        graph = yield from ClassFinder(build, number_hashes, self.settings, None).phases(
            source.graph
        )
        geometry = self.geometry(self.settings.stored_shape(graph.shape))
        writer, in_place = GraphWriter(build, graph, geometry, self.settings), None
        if can_stay_in_place(dataset, geometry.features, self.settings):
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
        build.expect_units(self.estimate({}).units)
        graph = yield from tables.phases()
        classes = ClassFinder(build, tables.nodes.hashes, self.settings, source.description)
        graph = yield from classes.phases(graph)
        geometry = self.geometry(self.settings.stored_shape(graph.shape))
        writer = GraphWriter(build, graph, geometry, self.settings, tables.nodes.hashes)
        outcome = yield from writer.phases()
        facts = yield from tables.finish(graph)
        facts["reading"] = self._reading(outcome.facts, facts["reading"])
        arrays = tables.nodes.ids.arrays if tables.nodes.ids else []
        ids = fingerprint([facts["id_type"], [a.checksums() for a in arrays]]) if arrays else ""
        return Outcome(outputs=outcome.outputs | {"ids": ids}, facts=outcome.facts | facts)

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
        if not facts["given_features"]:
            add("features", f"none were given, so {settings.random_features} random ones, {hashed}")
        if facts["in_place"]:
            add("features", "read from the Zarr array itself, and not copied")
        if facts["filled_values"]:
            add(
                "features",
                f"{facts['filled_values']:,} missing, filled with {settings.missing_features}",
            )
        if settings.edge_counts:
            add("features", f"the counts {' and '.join(COUNT_NAMES)}")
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
        return (
            f"{shape.nodes:,} nodes, {shape.edges:,} edges"
            f"{f' ({dropped:,} dropped for an unknown endpoint)' if dropped else ''}, "
            f"{shape.features:,} features, {len(facts['classes']):,} classes"
            f"{f', {unlabelled:,} nodes without a label' if unlabelled else ''}; "
            f"{facts['train']:,} train, {facts['valid']:,} valid, {facts['test']:,} test."
        ) + "".join(f"\n  {key + ':':<10}{text}." for key, text in facts["reading"].items())
