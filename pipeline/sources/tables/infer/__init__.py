"""Completes a description from a sample of each table. What the user has stated is never guessed.

`dialect` finds how text is cut, `header` where its rows start, `roles` what the columns are for,
and `kinds` which of them hold numbers.
"""

from collections.abc import Collection, Mapping, Sequence

from hopmill.errors import InputError
from pipeline.sources.tables.description import PartFile, TableSpec
from pipeline.sources.tables.infer import kinds, roles
from pipeline.sources.tables.infer.dialect import infer_dialect
from pipeline.sources.tables.schema import Columns, Schema
from pipeline.sources.tables.table import FileTable


def infer_schema(
    tables: Mapping[str, tuple[TableSpec, Sequence[PartFile]]], known_features: Collection[str]
) -> Schema:
    """A column in `known_features` is a feature even if this export has no number in it."""
    node_tables: list[Columns] = []
    ids: list[str] = []  # Some node ids, which help to tell a row from a header.
    for key in [key for key in tables if key != "edges"]:
        node_tables.append(columns := _open(key, *tables[key], ids))
        roles.infer_roles(columns, tables.keys(), node_tables[0], ids)
        if not ids and columns.id is not None:
            ids = columns.sample.texts(columns.id)
    edges = _open("edges", *tables["edges"], ids)
    roles.infer_edges(edges, tables["edges"][0])
    schema = Schema(edges, node_tables)
    if edges.spec.bipartite and schema.nodes:
        raise InputError(
            f"{edges.table.name} is bipartite: its sources and targets are two kinds of things, "
            f"each numbered apart, and {schema.nodes.path} lists only one. Give each kind its own "
            "ids, such as u1 and i1. If they are one kind, say `edges: {bipartite: false}`."
        )
    kinds.infer_features(schema, known_features)
    return schema


def _open(key: str, spec: TableSpec, parts: Sequence[PartFile], ids: list[str]) -> Columns:
    spec = infer_dialect(key, spec, parts, set(ids))
    table = FileTable(parts, spec, holds_edges=key == "edges")
    if not table.first.width:
        raise InputError(f"{parts[0].file.name} is empty.")
    return Columns(key, spec, table)
