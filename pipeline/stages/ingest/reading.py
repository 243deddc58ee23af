"""Says what was taken from a user's own tables, and what was left out."""

from collections import Counter
from collections.abc import Mapping

from hopmill.wording import show, some
from pipeline.sources.tables.labels import LabelScheme
from pipeline.sources.tables.roles import Columns, Roles


def describe_reading(
    roles: Roles, scheme: LabelScheme | None, skipped: Mapping[str, Counter[str]], unmatched: int
) -> dict[str, str]:
    nodes, edges, labels, split = roles.nodes, roles.edges, roles.labels, roles.split
    if nodes is None:
        ids = "those in the edges, as there is no node table"
    else:
        ids = f"row i of {nodes.path} is node i" if nodes.id is None else nodes.show([nodes.id])
    tables = [*roles.node_tables, edges]

    def taken(columns: Columns, indices: list[int]) -> str:
        if columns is nodes:
            return columns.show(indices)
        by_id = (
            ""
            if columns.id is None
            else f"the ids in column {show(columns.table.names[columns.id])}"
        )
        return f"{columns.show(indices)}, matched to the nodes by {by_id or 'the order of rows'}"

    features = [taken(c, [each.index for each in c.features]) for c in tables if c.features]
    left_out = [columns.show(columns.unused) for columns in tables if columns.unused]
    if unmatched:
        left_out.append(f"{unmatched:,} rows whose id is no node's")
    lines = []
    for columns in tables:
        counts = [
            f"{count:,} {kind} line{'s' * (count > 1)}"
            + (f" ({text})" if (text := columns.table.details.get(kind)) else "")
            for kind, count in skipped[columns.key].items()
        ]
        if counts:
            lines.append(f"{', '.join(counts)} in {columns.path}")
    reading = {
        "id": ids,
        "edges": edges.show(edges.ends),
        "label": taken(labels, labels.label) + _describe_classes(scheme) if labels else "none",
        "split": taken(split, split.split) if split else "",
        "features": "; ".join(features),
        "left out": "; ".join(left_out),
        "skipped": "; ".join(lines),
    }
    return {key: text for key, text in reading.items() if text}


def _describe_classes(scheme: LabelScheme | None) -> str:
    if scheme is None:
        return "; a 0/1 column for each class, any number of which a node may have"
    names = [show(name) if isinstance(name, str) else str(name) for name in scheme.classes]
    text = f"; classes {some(names)}" if names else ", which is empty"
    if scheme.is_multilabel:
        text += ", several a node"
    elif len(names) == 2:
        text += ", of which the second is the positive one"
    if scheme.unlabelled:
        text += f"; {some(list(map(show, scheme.unlabelled)))} taken as no label"
    return text
