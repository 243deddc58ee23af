"""Lists settings with their defaults and descriptions, for both programs' `settings` commands."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from hopmill.text_tables import table
from hopmill.wording import as_typed


def listing(
    models: Mapping[str, type[BaseModel]], values: Mapping[str, object]
) -> list[dict[str, object]]:
    """A row for each setting, with its `name`, `default` and `description`.

    The keys of `models` are the prefixes of their settings' names, such as "csr." or "". `values`
    has defaults, by full name, that take the place of the models' own.
    """
    return [
        {
            "name": prefix + key,
            "default": values.get(prefix + key, None if field.is_required() else field.default),
            "description": field.description,
        }
        for prefix, model in models.items()
        for key, field in model.model_fields.items()
    ]


def render(rows: Sequence[Mapping[str, object]]) -> str:
    """A table of a `listing`. A setting that is unset by default has an empty cell."""
    lines = [["setting", "default", "description"]]
    for row in rows:
        default = "" if row["default"] is None else as_typed(row["default"])
        lines.append([str(row["name"]), default, str(row["description"])])
    return table(lines, "<<<")
