"""Completes a description from a sample of each table. What the user has stated is never guessed.

`dialect` finds how text is cut, `header` where its rows start, `roles` what the columns are for,
`kinds` which of them hold numbers, dates or words, and `node_types` which table is of which nodes.
"""

from collections.abc import Mapping, Sequence

from hopmill.columns import Preparation
from hopmill.errors import InputError
from pipeline.sources.tables.description import (
    COLUMN_KEYS,
    Description,
    PartFile,
    TableName,
    TableSpec,
    table_keys,
)
from pipeline.sources.tables.infer import kinds, node_types, roles
from pipeline.sources.tables.infer.dialect import infer_dialect
from pipeline.sources.tables.schema import Columns, EdgeTable, NodeType, Schema
from pipeline.sources.tables.table import FileTable

Tables = Mapping[TableName, tuple[TableSpec, Sequence[PartFile]]]
MARK_KEYS = ("decimal", "decimal_commas", "thousands")  # Each table finds its own.
DIALECT_KEYS = set(table_keys("edges")) - COLUMN_KEYS["edges"] - {"files", *MARK_KEYS}


def infer_schema(description: Description, tables: Tables, like: Preparation | None) -> Schema:
    """The columns of `like` keep their kinds, whatever this export has in them."""
    types, ids = [], dict[str, list[str]]()  # Some ids of each type tell a row from a header.
    for name, members in node_types.tables_by_type(description, tables).items():
        types.append(node_type := NodeType(name, []))
        known = ids[name] = list[str]()
        for member in members:
            node_type.tables.append(columns := _open(tables, member, tables[member][0], known))
            roles.infer_roles(columns, {each.kind for each in members}, node_type.tables[0], known)
            if not known and columns.id is not None:
                known += columns.sample.texts(columns.id)
    schema = Schema(node_types.with_labelled_first(description, tables, types, like), [])
    for edges in (table for table in tables if table.kind == "edges"):
        schema.relations.append(_relation(tables, edges, schema, ids))
    node_types.check_all_have_nodes(description, schema)
    kinds.infer_features(schema, like, description.task == "regression")
    return schema


def _relation(
    tables: Tables, name: TableName, schema: Schema, ids: Mapping[str, list[str]]
) -> EdgeTable:
    (stated, parts), names = tables[name], [each.name for each in schema.types]
    source, target = stated.between or (names[0], names[0])
    paths = {part.path for part in parts}
    owner = next((c for c in schema.node_tables if paths & {p.path for p in c.table.parts}), None)
    spec = stated
    if owner is not None:
        inherited = owner.spec.model_dump(include=DIALECT_KEYS, exclude_defaults=True)
        if owner.id is not None and (stated.source is None) != (stated.target is None):
            inherited["target" if stated.source else "source"] = owner.reference(owner.id)
        spec = stated.model_copy(update=inherited | stated.model_dump(exclude_defaults=True))
    edges = _open(tables, name, spec, [*ids[source], *ids[target]])
    roles.infer_edges(edges, spec, is_one_type=source == target)
    if owner is not None:
        owner.keys.update(edges.ends)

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
