"""Which tables are about which type of node, and which type has the labels."""

from collections.abc import Mapping, Sequence

from hopmill.columns import Preparation
from hopmill.wording import show, some
from pipeline.sources.tables.description import NONE, Description, PartFile, TableName, TableSpec
from pipeline.sources.tables.infer.roles import settle
from pipeline.sources.tables.schema import Columns, NodeType, Schema

Tables = Mapping[TableName, tuple[TableSpec, Sequence[PartFile]]]


def tables_by_type(description: Description, tables: Tables) -> dict[str, list[TableName]]:
    """But for a split, which has to wait until the type with the labels is known."""
    found: dict[str, list[TableName]] = {name: [] for name in description.node_types or [""]}
    for name, (spec, parts) in tables.items():
        if name.kind in ("edges", "split"):
            continue
        owner = name.own or spec.node_type
        if owner is None and len(found) > 1:
            raise description.error(
                str(name),
                f"needs `node_type`, to say which type of node {parts[0].path} is about: one of "
                f"{some([*map(show, found)])}. To leave that file out, say `{name}: none`.",
            )
        found[owner or next(iter(found))].append(name)
    return found


def with_labelled_first(
    description: Description, tables: Tables, types: list[NodeType], like: Preparation | None
) -> list[NodeType]:
    """On the other types, a column that is merely named label or split is left out."""

    def is_stated(columns: Columns, role: str) -> bool:
        stated = getattr(tables[columns.name][0], role)
        return columns.kind == "labels" or stated not in (None, [NONE])

    labelled = [(each, c) for each in types if (c := each.giving("label") or each.giving("time"))]
    of_run = [each for each in types if like and [each.name] == like.node_types[:1]]
    if (stated := [pair for pair in labelled if is_stated(pair[1], "label")]) or of_run:
        labelled = stated
    if len(labelled) > 1:
        (_, first), (_, second), *_ = labelled
        raise description.error(
            f"{second.name}.label",
            f"is {second.show(second.find('label'))}, and {first.name}.label is "
            f"{first.show(first.find('label'))}. Only one type of node can have labels: say "
            "`label: none` for the other.",
        )
    main = next(iter([*(each for each, _ in labelled), *of_run, *types]))
    if like and like.node_types and main.name != like.node_types[0]:
        raise description.error(
            "node_types",
            f"must have {show(like.node_types[0])} as the type that is predicted, as the run of "
            "--like had.",
        )

    others = [each for each in types if each is not main]
    not_split = f"is of another type than {show(main.name)}, the only one that is split."
    if description.split and description.split.node_type not in (None, main.name):
        raise description.error("split", not_split)
    for columns in (columns for each in others for columns in each.tables):
        if columns.find("split") and is_stated(columns, "split"):
            raise description.error(f"{columns.name}.split", not_split)
        if columns.kind == "nodes":
            settle(columns, label=[], split=[])
        else:
            columns.update_spec(label=None, split=None)
    for each in types if others else ():
        for columns in each.tables:
            columns.prefix = f"{each.name}."
    return [main, *others]


def check_all_have_nodes(description: Description, schema: Schema) -> None:
    for place, each in enumerate(schema.types):
        if not each.tables and not schema.ends_at(place):
            raise description.error(
                f"node_types.{each.name}", "has no `files`, and no relation has it under `between`."
            )
