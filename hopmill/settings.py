"""Layered settings: defaults, then a --config file, then --set."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from hopmill.errors import InputError

FEW_CHOICES = 8


class Settings(BaseModel):
    """Checked once, on loading, and never changed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `key: value` lines.")
    return content or {}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn {"csr": {"direction": "in"}} into {"csr.direction": "in"}."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split each KEY=VALUE. Values stay text: the setting's own type parses them."""
    parsed = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"Expected KEY=VALUE, and got {assignment!r}.")
        parsed[key.strip()] = value.strip()
    return parsed


def check_known(name: str, known: Collection[str], what: str) -> None:
    """Refuse a name that is not in `known`, and suggest the nearest."""
    if name in known:
        return
    nearest = [key for key in known if key.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name, known, n=1)
    advice = f" Did you mean {nearest[0]}?" if nearest else ""
    if not nearest or len(known) <= FEW_CHOICES:
        advice += f" Choose from: {', '.join(known)}."
    raise InputError(f"Unknown {what} {name!r}.{advice}")


def validate(model: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    for key in values:
        check_known(f"{prefix}{key}", [prefix + field for field in model.model_fields], "setting")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{prefix}{problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
        ) from error
