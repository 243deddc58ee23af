"""From a user's own tables to a graph of numbered nodes.

The files' rows are counted. Their ids, labels and split names are stored as text, the ids indexed
and the classes listed. Then tables that name their nodes by id are put into the nodes' order, and
vocabularies are fitted to the categories and the text.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from hopmill.columns import Numbering
from hopmill.errors import InputError
from pipeline.engine.arrays import StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.sources.base import Classes, GraphShape, RawGraph, Table, WordTable
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.source import TableSource
from pipeline.sources.tables.words import KINDS
from pipeline.stages.base import Context
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest import signs
from pipeline.stages.ingest.carrying import Carrier
from pipeline.stages.ingest.classes import ClassFinder
from pipeline.stages.ingest.columns import ColumnTable, Joined, numbers
from pipeline.stages.ingest.edge_ids import EdgeIds
from pipeline.stages.ingest.giveaways import find_giveaways
from pipeline.stages.ingest.nodes import Nodes, id_hashes, index_bytes
from pipeline.stages.ingest.numbering import find_numbering
from pipeline.stages.ingest.reading import describe_reading
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.stored_text import StoredText
from pipeline.stages.ingest.table_edges import EdgeReader
from pipeline.stages.ingest.table_labels import LabelReader, split_table
from pipeline.stages.ingest.table_text import TableText
from pipeline.stages.ingest.timed_rows import RowIngest, graph_of_rows
from pipeline.stages.ingest.timing import Timing
from pipeline.stages.ingest.vocabularies import VocabularyFitter, WordColumns
from pipeline.stages.ingested import Ingested

MOST_SEARCHED_FEATURES = 5000  # A wider table holds vectors, whose places give nothing away.


class TableIngest:
    def __init__(
        self, source: TableSource, build: Build, context: Context, settings: IngestSettings
    ) -> None:
        self.schema, self.build, self.context, self.settings = (
            source.schema,
            build,
            context,
            settings,
        )
        self._description, self._array = source.description, source.feature_array
        self.is_regression = source.description.task == "regression"
        self._may_drop = settings.unknown_endpoints == "drop"
        self._of_run = context.like and {column.name for column in context.like.columns}
        # The estimated counts size these units. They come from the files, and so never vary.
        self.estimate = Geometry(source.shape, int(context.config.store.chunk_bytes))
        self.text = TableText(self.schema, build, self.estimate.chunk_bytes, self.is_regression)
        self._types: list[Nodes] = []
        self._unjoined: list[Joined] = []
        self._scratch: list[StoredArray] = []
        self.timing = Timing.of(self.schema, settings, context.like)
        self._rows: RowIngest | None = None
        self._carried: dict[str, str] = {}  # Its line of the report.

    @property
    def number_tables(self) -> list[tuple[int, Columns, ColumnTable]]:
        """Each with the place of its node type."""
        roles = ["features"] if self.settings.numbers_only else ["features", "dates"]
        return [
            (node_type, columns, numbers(columns, *roles))
            for node_type, each in enumerate(self.schema.types)
            for columns in each.tables
            if any(map(columns.find, roles))
        ]

    @cached_property
    def word_columns(self) -> list[WordColumns]:
        found = (
            WordColumns.of(columns, node_type, self.context.like)
            for node_type, each in enumerate(self.schema.types)
            for columns in each.tables
        )
        return [each for each in found if each.kinds and not self.settings.numbers_only]

    @property
    def timed_labels(self) -> Columns | None:
        """The table that lists the timed rows. Without one, every node has a row as of now."""
        return None if self.settings.score_now else self.schema.types[0].giving("time")

    def wants_statistic(self, name: str) -> bool:
        return not self.settings.numbers_only and (self._of_run is None or name in self._of_run)

    @property
    def counts_pairs(self) -> bool:
        """Whether a plain edge list gives its counts. With --like, the run's features decide."""
        if self._of_run is not None:
            return True
        # With a column beside it, a large array of features could no longer be read in place.
        is_array = self._array is not None
        return self.settings.edge_counts == "auto" and self.settings.encode and not is_array

    def phases(self) -> Phases[RawGraph]:
        schema, predicted = self.schema, self.schema.types[0]
        yield from self.text.phases()
        yield from self._find_nodes()
        labels, classes = yield from self._labels()
        split = None
        if self.timing.has_timed_rows:
            split, labels, classes = (yield from self._timed_rows(labels, classes)), None, []
        given = self.number_tables
        features = [self._by_node(at, "features", columns, table) for at, columns, table in given]
        if len(features) == 1 and (array := self.whole_array(features[0])):
            features = [array]
        if split is None and (columns := predicted.giving("split")):
            split = self._by_node(
                0, "split", columns, split_table(columns, self.text.of(columns, "split"))
            )
        yield self._joining()

        types = self._types
        relations = [
            EdgeReader(each, types, self._may_drop, self.timing).relation(
                self.wants_statistic, self.counts_pairs
            )
            for each in schema.relations
        ]
        names, nodes = feature_names(given), sum(each.count for each in types)
        counts = nodes, sum(each.rows for each in relations), len(names), types[0].count
        graph = RawGraph(
            GraphShape(*counts, labels.columns if labels else 1, nodes - types[0].count),
            relations,
            features,
            labels,
            split,
            counts_from=types[0].origin,
            feature_names=names,
            classes=classes,
            held_bytes=self._memory.shared_bytes,
            id_hashes=partial(id_hashes, types),
            is_regression=self.is_regression,
            node_types={each.name: each.count for each in types if each.name},
            feature_types=[node_type for node_type, _, _ in given],
        )
        return replace(graph, words=(yield from self._words(graph)))

    def carry(self, graph: RawGraph) -> Phases[RawGraph]:
        """With --like, the run's labels and split, if the graph has no labels."""
        if (like := self.context.like) is None or self._rows:
            return graph
        chunk_bytes = self.estimate.chunk_bytes
        carrier = Carrier(like.known_nodes, self._types, self.build, chunk_bytes, self._memory)
        graph = yield from carrier.phases(graph)
        self._scratch += carrier.scratch
        self._carried = {"carried": carrier.report}
        return graph

    def finish(self, graph: RawGraph, stored: Ingested) -> Phases[dict[str, Any]]:
        """Look the stored graph over, free what is used up, and return the fields to add."""
        build, edges, of_rows = self.build, stored.stored_edges, {}
        if self._rows:
            of_rows = yield from self._rows.finish(stored)
            rows = self._rows.rows
            graph = replace(graph, labels=rows.labels, classes=rows.classes, shape=of_rows["shape"])
        work = [unit("signs-edges", partial(signs.check_edges, self.schema, self._types, edges))]
        work.append(unit("numbering", partial(find_numbering, self._types, edges)))
        is_searched = not stored.in_place and stored.shape.features <= MOST_SEARCHED_FEATURES
        if is_searched and self.context.like is None and not self._rows:
            work.append(unit("giveaways", partial(find_giveaways, stored)))
        # Marks of the nodes at each end, or a block of the features.
        work_bytes = 3 * graph.shape.nodes + 4 * self.estimate.chunk_bytes
        memory = Memory(graph.held_bytes, max(self.text.work_bytes, work_bytes))
        scratch = [*self.text.arrays, *self._scratch]
        scratch += [array for each in self._types if each.ids for array in each.ids.arrays]
        frees = list({array.name: array for array in scratch if array.is_scratch}.values())
        yield Phase("checking the edges", work, memory, [edges.pairs], frees=frees)
        # Only the files' own types can say that ids are integers. In text, 007 is not 7.
        id_type = "string" if build.total("text_ids") else "int64"
        times = self.timing.describe(self.schema, stored.later_edges)
        reading = describe_reading(self.schema, graph, build, self.text.skipped, times)
        if self.settings.score_now:
            reading.pop("split", None)
        return of_rows | {
            "id_type": id_type if self._types[0].ids else None,
            "reading": reading | self._carried,
            "numbering": Numbering(**build.found("numbering")),
            "left_out_features": [*stored.left_out_features, *self._words_unknown_to_the_run],
            "giveaways": next(iter(build.all_found("giveaways")), {}),
        }

    @property
    def _words_unknown_to_the_run(self) -> list[str]:
        like, tables = self.context.like, self.schema.node_tables
        names = (c.feature_name(at) for c in tables for kind in KINDS for at in c.find(kind))
        return [name for name in names if like and name not in like.vocabularies]

    @property
    def _memory(self) -> Memory:
        return Memory(sum(index_bytes(each.count) for each in self._types), self.text.work_bytes)

    def whole_array(self, features: Table) -> Table | None:
        """The array that this table is all of. It needs no conversion, and may be read in place."""
        is_array = (
            self._array is not None
            and isinstance(features, ColumnTable)
            and features.name == self._array.name
            and [*features.indices] == [*range(self._array.columns)]
        )
        return self._array if is_array else None

    def _find_nodes(self) -> Phases[None]:
        schema, text = self.schema, self.text
        for place, node_type in enumerate(schema.types):
            first = sum(each.count for each in self._types)
            if (listing := node_type.listing) is None:
                finder = EdgeIds(
                    schema, place, self.build, text.block_rows, self.context.budget, self.timing
                )
                nodes = yield from finder.phases(first, text.work_bytes)
            else:
                nodes = Nodes(
                    listing.table.rows, text.of(listing, "id"), listing, node_type.name, first
                )
            self._types.append(nodes)
        predicted = schema.types[0].listing or schema.relations[0].columns
        if not (self._types[0].count or predicted.table.rows):
            raise InputError(f"{predicted.table.name} has no rows, so there are no nodes.")
        checks = [
            unit(
                f"signs-nodes{place or ''}",
                partial(signs.check_nodes, nodes, schema.ends_at(place)),
            )
            for place, nodes in enumerate(self._types)
        ]
        yield Phase("checking the ids", checks, self._memory)

    def _labels(self) -> Phases[tuple[Table | None, Classes]]:
        if (columns := self.schema.types[0].giving("label")) is None or self.settings.score_now:
            return None, []
        reader = LabelReader(columns, self._description, self.build, self.context, self._memory)
        table, classes = yield from reader.phases(self.text.of(columns, "label"))
        if self.timing.has_timed_rows:
            return table, classes
        return self._by_node(0, "labels", columns, table), classes

    def _timed_rows(self, labels: Table | None, classes: Classes) -> Phases[Table]:
        """Returns the nodes' split."""
        assert self.schema.clock is not None
        self._rows = rows = RowIngest(
            self.timed_labels,
            self._types[0],
            self.schema.clock,
            self.timing,
            self.text,
            self.build,
            self.settings,
            self._memory,
            is_only_scored=self.context.like is not None,
        )
        self._scratch += rows.scratch
        graph = graph_of_rows(rows.count, labels, classes, self.is_regression)
        return rows.phases(graph, ClassFinder(self.build, self.settings, self._description))

    def _words(self, graph: RawGraph) -> Phases[list[WordTable]]:
        if not (given := self.word_columns):
            return []
        if like := self.context.like:
            fitted = [each.of_run(like) for each in given]
        else:
            fitter = VocabularyFitter(graph, self.build, self.settings, self.text.block_rows)
            tables = []
            for each in given:
                nodes = self._types[each.node_type]
                tables.append((each, nodes, self._ids_to_join(nodes, each.columns)))
            fitted = yield from fitter.phases(tables)
            self._scratch += fitter.scratch
        words = []
        for each, vocabularies in zip(given, fitted, strict=True):
            table = self._by_node(each.node_type, "words", each.columns, each.table(vocabularies))
            words.append(WordTable(table, vocabularies, each.node_type))
        yield self._joining()
        return words

    def _ids_to_join(self, nodes: Nodes, columns: Columns) -> StoredText | None:
        """The table's ids, or None if its rows are the nodes, in their order."""
        if columns is not nodes.listing and (ids := self.text.of(columns, "id")):
            return ids
        if (rows := columns.table.rows) != nodes.count:
            blank = self.text.skipped[columns.key]["blank"]
            found = f"{rows:,} rows and {blank:,} blank lines" if blank else f"{rows:,} rows"
            raise InputError(
                f"{columns.table.name} has {found}, and there are {nodes.count:,} nodes in "
                f"{nodes.origin}. It has no column of ids, so it needs a row for each node, in "
                "their order."
            )
        return None

    def _by_node(self, node_type: int, role: str, columns: Columns, table: ColumnTable) -> Table:
        """It can be read once `_joining` has run."""
        if (ids := self._ids_to_join(nodes := self._types[node_type], columns)) is None:
            return table
        name = f"{columns.key}-{role}-sorted"
        self._unjoined.append(
            Joined(name, table, ids, nodes, self.build, self.estimate.chunk_bytes)
        )
        return self._unjoined[-1]

    def _joining(self) -> Phase:
        tables, self._unjoined = self._unjoined, []
        work = [each for joined in tables for each in joined.work(self._may_drop)]
        writes = [array for joined in tables for array in joined.arrays]
        self._scratch += writes
        work_bytes = self.text.work_bytes + max((each.work_bytes for each in tables), default=0)
        memory = replace(self._memory, work_bytes=work_bytes)
        return Phase("matching rows to nodes", work, memory, writes=writes)


def feature_names(tables: list[tuple[int, Columns, ColumnTable]]) -> list[str]:
    names = [name for _, _, table in tables for name in table.names]
    if len(set(names)) == len(names):
        return names
    # Such as two arrays, whose columns are both x0 onwards.
    return [f"{columns.kind}.{name}" for _, columns, table in tables for name in table.names]
