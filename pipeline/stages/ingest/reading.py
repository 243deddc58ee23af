"""Says what was taken from a user's own tables, and what was left out."""

from collections import Counter
from collections.abc import Mapping

from hopmill.columns import Vocabulary
from hopmill.wording import counted, show, some
from pipeline.engine.builds import Build
from pipeline.sources.base import RawGraph, RawRelation
from pipeline.sources.tables.schema import Columns, EdgeTable, Schema
from pipeline.stages.ingest.direction import describe_ordered
from pipeline.stages.ingest.nodes import TARGET_PREFIX


def describe_reading(
    schema: Schema, graph: RawGraph, build: Build, skipped: Mapping[str, Counter[str]], times: str
) -> dict[str, str]:
    def taken(role: str) -> str:
        return "; ".join(
            columns.show(columns.find(role))
            + ("" if columns is each.listing else _matching(columns))
            for each in schema.types
            for columns in each.tables
            if columns.find(role)
        )

    ids = "; ".join(_describe_ids(schema, graph, place) for place in range(len(schema.types)))
    if odd := sorted(show(id_) for each in build.all_found("null_like") for id_ in each):
        ids += f". These are nodes too, though they look like no value: {some(odd)}"
    label = taken("label") + _describe_classes(graph) if graph.labels else "none"
    if graph.carried:
        label = "the run's" + _describe_classes(graph)
    if words := [word for scheme in build.all_found("scheme") for word in scheme["unlabelled"]]:
        label += f"; {some(list(map(show, words)))} taken as no label"
    has_commas = any(c.spec.decimal == "," or c.spec.decimal_commas for c in schema.node_tables)
    own_tables = [*schema.node_tables, *(e.columns for e in schema.relations if not e.reads_keys)]
    left_out = list(dict.fromkeys(c.show(c.unused) for c in own_tables if c.unused))
    if unmatched := build.total("unmatched"):
        left_out.append(f"{counted(unmatched, 'row')} whose id matches no node")
    lines = [
        ", ".join(counted(count, f"{kind} line") for kind, count in counts.items())
        + f" in {columns.path}"
        for columns in schema.tables
        if (counts := skipped[columns.key])
    ]
    reading = {
        "id": ids,
        "edges": "; ".join(map(_describe_edges, schema.relations, graph.relations)),
        "order": describe_ordered(build),
        "time": times,
        "label": label,
        "split": "the run's" if graph.carried else taken("split"),
        "features": taken("features") + (", with decimal commas" if has_commas else ""),
        "dates": taken("dates"),
        "words": some(
            [_describe_words(each) for table in graph.words for each in table.vocabularies]
        ),
        "left out": "; ".join(left_out),
        "skipped": "; ".join(lines),
    }
    return {key: text for key, text in reading.items() if text}


def _describe_ids(schema: Schema, graph: RawGraph, node_type: int) -> str:
    name, nodes = schema.types[node_type].name, schema.types[node_type].listing
    if nodes is None:
        ids = "those in the edges" + ("" if name else ", as there is no node table")
        if any(each.columns.spec.bipartite for each, _ in schema.ends_at(node_type)):
            ids += f", with {TARGET_PREFIX!r} before a target's"
    elif nodes.id is None:
        first = schema.first_id(node_type)
        ids = f"row i of {nodes.path} is node i{f' + {first}' if first else ''}"
    else:
        ids = nodes.show([nodes.id])
    return f"{graph.node_types[name]:,} of the type {show(name)}, {ids}" if name else ids


def _describe_edges(table: EdgeTable, relation: RawRelation) -> str:
    edges = table.columns
    text = edges.show(edges.ends)
    if edges.name.own:
        text = f"{show(relation.name)}, {text}"
    if relation.weighted_by is not None:
        text += f", weighted by {show(relation.weighted_by)}"
    if relation.values:
        text += f", with statistics of {some(list(map(show, relation.values)))}"
    return text


def _describe_words(vocabulary: Vocabulary) -> str:
    count = len(vocabulary.words)
    if vocabulary.kind == "categorical":
        frequent = counted(count, "frequent category", "frequent categories")
    else:
        frequent = counted(count, "frequent word")
    return f"{show(vocabulary.column)} ({frequent})"


def _matching(columns: Columns) -> str:
    if columns.id is None:
        return ", matched to the nodes by the order of rows"
    return f", matched to the nodes by the ids in column {show(columns.table.names[columns.id])}"


def _describe_classes(graph: RawGraph) -> str:
    if graph.is_regression:
        return ", a number"
    names = [show(name) if isinstance(name, str) else str(name) for name in graph.classes or ()]
    text = f"; classes {some(names)}" if names else ", which is empty"
    if graph.shape.label_columns > 1:
        return f"{text}, several per node"
    return f"{text}, of which {names[1]} is the positive class" if len(names) == 2 else text
