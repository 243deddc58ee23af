"""Says what was taken from a user's own tables, and what was left out."""

from collections import Counter
from collections.abc import Mapping

from hopmill.wording import show, some
from pipeline.engine.builds import Build
from pipeline.sources.base import RawGraph
from pipeline.sources.tables.schema import Columns, Schema
from pipeline.stages.ingest.nodes import TARGET_PREFIX


def describe_reading(
    schema: Schema, graph: RawGraph, build: Build, skipped: Mapping[str, Counter[str]]
) -> dict[str, str]:
    nodes, edges = schema.nodes, schema.edges

    def taken(role: str) -> str:
        tables = (columns for columns in schema.node_tables if columns.find(role))
        return "; ".join(
            c.show(c.find(role)) + ("" if c is nodes else _matching(c)) for c in tables
        )

    if nodes is None:
        ids = "those in the edges, as there is no node table"
        if edges.spec.bipartite:
            ids += f", with {TARGET_PREFIX!r} before a target's"
    elif nodes.id is None:
        ids = f"row i of {nodes.path} is node i{f' + {n}' if (n := edges.spec.first_id) else ''}"
    else:
        ids = nodes.show([nodes.id])
    if odd := sorted(show(id_) for each in build.all_found("null_like") for id_ in each):
        ids += f". These are nodes too, though they look like no value: {some(odd)}"
    label = taken("label") + _describe_classes(graph) if graph.labels else "none"
    if words := [word for scheme in build.all_found("scheme") for word in scheme["unlabelled"]]:
        label += f"; {some(list(map(show, words)))} taken as no label"
    has_commas = any(c.spec.decimal == "," or c.spec.decimal_commas for c in schema.node_tables)
    left_out = [columns.show(columns.unused) for columns in schema.tables if columns.unused]
    if unmatched := build.total("unmatched"):
        left_out.append(f"{unmatched:,} rows whose id is no node's")
    lines = [
        ", ".join(
            f"{count:,} {kind} line{'s' if count > 1 else ''}" for kind, count in counts.items()
        )
        + f" in {columns.path}"
        for columns in schema.tables
        if (counts := skipped[columns.key])
    ]
    reading = {
        "id": ids,
        "edges": edges.show(edges.ends),
        "label": label,
        "split": taken("split"),
        "features": taken("features") + (", with decimal commas" if has_commas else ""),
        "left out": "; ".join(left_out),
        "skipped": "; ".join(lines),
    }
    return {key: text for key, text in reading.items() if text}


def _matching(columns: Columns) -> str:
    if columns.id is None:
        return ", matched to the nodes by the order of rows"
    return f", matched to the nodes by the ids in column {show(columns.table.names[columns.id])}"


def _describe_classes(graph: RawGraph) -> str:
    names = [show(name) if isinstance(name, str) else str(name) for name in graph.classes or ()]
    text = f"; classes {some(names)}" if names else ", which is empty"
    if graph.shape.label_columns > 1:
        return f"{text}, several a node"
    return f"{text}, of which the second is the positive one" if len(names) == 2 else text
