"""Completes a description from a sample of each table. What the user has stated is never guessed.

`dialect` finds how text is cut, `header` where its rows start, `roles` what the columns are for,
`kinds` which of them hold numbers, dates or words, `times` how times are written, and `node_types`
which table is of which nodes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product

from hopmill.columns import Preparation
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.sources.tables.description import (
    COLUMN_KEYS,
    Description,
    PartFile,
    TableName,
    TableSpec,
    table_keys,
)
from pipeline.sources.tables.infer import kinds, node_types, roles, times
from pipeline.sources.tables.infer.dialect import infer_dialect
from pipeline.sources.tables.names import SOURCE, TARGET, plain
from pipeline.sources.tables.schema import Columns, EdgeTable, NodeType, Schema
from pipeline.sources.tables.table import FileTable

Tables = Mapping[TableName, tuple[TableSpec, Sequence[PartFile]]]
MARK_KEYS = ("decimal", "decimal_commas", "thousands")  # Each table finds its own.
DIALECT_KEYS = set(table_keys("edges")) - COLUMN_KEYS["edges"] - {"files", *MARK_KEYS}


def infer_schema(description: Description, tables: Tables, like: Preparation | None) -> Schema:
    """The columns of `like` keep their kinds, whatever this export has in them."""
    ids: dict[str, list[str]] = {}  # Some ids of each type, which tell a row from a header.

    def add(node_type: NodeType, name: TableName, kinds: Collection[str]) -> None:
        known = ids.setdefault(node_type.name, [])
        node_type.tables.append(columns := _open(tables, name, tables[name][0], known))
        if like:
            roles.forget_absent_answers(columns)
        roles.infer_roles(columns, kinds, node_type.tables[0], known)
        if not known and columns.id is not None:
            known += columns.sample.texts(columns.id)

    types, splits = [], [name for name in tables if name.kind == "split"]
    for type_name, members in node_types.tables_by_type(description, tables).items():
        types.append(NodeType(type_name, []))
        for member in members:
            add(types[-1], member, {each.kind for each in (*members, *splits)})
    schema = Schema(node_types.with_labelled_first(description, tables, types, like), [])
    for split in splits:  # It is of whichever type has the labels.
        add(schema.types[0], split, {"split", *(each.kind for each in schema.types[0].tables)})
    for edges in (table for table in tables if table.kind == "edges"):
        schema.relations.append(_relation(tables, edges, schema, ids))
        _check_ends_and_weight(description, schema, schema.relations[-1], like)
    for edges_table, columns in product(schema.relations, schema.tables):
        if columns is not edges_table.columns and _share_files(
            columns, edges_table.columns.table.parts
        ):
            columns.keys.update(edges_table.columns.ends, edges_table.columns.find("time"))
    node_types.check_all_have_nodes(description, schema)
    clock = times.infer_clock(description, schema)
    kinds.infer_features(schema, like, description.task == "regression")
    return replace(schema, clock=clock)


def _share_files(columns: Columns, parts: Sequence[PartFile]) -> bool:
    return not {each.path for each in parts}.isdisjoint(each.path for each in columns.table.parts)


def _check_ends_and_weight(
    description: Description, schema: Schema, relation: EdgeTable, like: Preparation | None
) -> None:
    edges = relation.columns
    for owner in (each for each in schema.node_tables if _share_files(each, edges.table.parts)):
        if leaked := sorted({*edges.ends} & {*owner.find("label"), *owner.find("split")}):
            raise description.error(
                str(edges.name),
                f"has {owner.show(leaked)} as an end, which is the label or the split. Its edges "
                "would give the answer away.",
            )
    labels = schema.types[0].giving("label")
    answers = {plain(labels.table.names[at]) for at in labels.find("label")} if labels else set()
    for end in edges.ends if edges.name.own and edges.table.has_header else ():
        if plain(edges.table.names[end]) in answers - {*SOURCE, *TARGET}:
            raise description.error(
                str(edges.name),
                f"has {edges.show([end])} as an end, which is named like the label. Its edges "
                "would give the answer away. If it is something else, rename that column.",
            )
    if like and (of_run := like.weights.get(relation.name)) != relation.weighted_by:
        must = "be left out" if of_run is None else f"be {show(of_run)}"
        raise description.error(f"{edges.name}.weight", f"must {must}, as in the run of --like.")


def _relation(
    tables: Tables, name: TableName, schema: Schema, ids: Mapping[str, list[str]]
) -> EdgeTable:
    (stated, parts), names = tables[name], [each.name for each in schema.types]
    source, target = stated.between or (names[0], names[0])
    owner = next((each for each in schema.node_tables if _share_files(each, parts)), None)
    spec = stated
    if owner is not None:
        inherited = owner.spec.model_dump(include=DIALECT_KEYS, exclude_defaults=True)
        if owner.id is not None and (stated.source is None) != (stated.target is None):
            inherited["target" if stated.source else "source"] = owner.reference(owner.id)
        spec = stated.model_copy(update=inherited | stated.model_dump(exclude_defaults=True))
    edges = _open(tables, name, spec, [*ids.get(source, ()), *ids.get(target, ())])
    roles.infer_edges(edges, spec, is_one_type=source == target)

    between = names.index(source), names.index(target)
    if edges.spec.bipartite and (listing := schema.types[between[0]].listing):
        raise InputError(
            f"{edges.table.name} is bipartite: its sources and targets are two kinds of things, "
            f"each numbered apart, and {listing.path} lists only one. Name both under `node_types` "
            f"in dataset.yaml. If they are one kind, say {name.saying('bipartite: false')}."
        )
    return EdgeTable(edges, between, reads_keys=owner is not None)


def _open(tables: Tables, name: TableName, spec: TableSpec, ids: list[str]) -> Columns:
    _, parts = tables[name]
    spec = infer_dialect(name.kind, spec, parts, set(ids))
    table = FileTable(parts, spec, holds_edges=name.kind == "edges")
    if not table.first.width:
        raise InputError(f"{parts[0].file.name} is empty.")
    return Columns(name, list(tables).index(name), spec, table)
