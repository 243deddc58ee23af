"""Layered settings: defaults, then a --config file, then --set."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from hopmill.errors import InputError

FEW_CHOICES = 8
MAX_YAML_DEPTH = 32
MAX_ALIASED_CHARACTERS = 1 << 21  # What aliases may add to a file, were they written out.


class Settings(BaseModel):
    """Checked once, on loading, and never changed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes, name: str, as_text: bool = False) -> dict[str, Any]:
    """With `as_text` every scalar stays a string, so that 007 and yes are not 7 and true."""
    loader = _loader("BaseLoader" if as_text else "SafeLoader")
    try:
        _check_extent(yaml.parse(content, loader))
        document = yaml.load(content, loader)
    # PyYAML lets Python's own errors through for a scalar such as 2026-13-45 or `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{name} cannot be read as YAML: {error}") from error
    if not isinstance(document or {}, dict):
        raise InputError(f"{name} must hold `key: value` lines.")
    return {str(key): value for key, value in (document or {}).items()}


def key_lines(content: bytes, name: str) -> dict[str, int]:
    """The line of each key, by its full name, in a document that `parse_yaml` has accepted.

    A key that comes twice is an error, since YAML would silently drop the first.
    """

    def lines(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
        seen: set[str] = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if (full_name := f"{prefix}{key.value}") in seen:
                raise InputError(
                    f"{name}, line {key.start_mark.line + 1}: {full_name} comes twice."
                )
            seen.add(full_name)
            yield full_name, key.start_mark.line + 1
            yield from lines(value, f"{full_name}.")

    return dict(lines(yaml.compose(content, _loader("BaseLoader")), ""))


def _loader(kind: str) -> Any:
    return getattr(yaml, f"C{kind}", None) or getattr(yaml, kind)  # libyaml's is the faster.


@dataclass
class _Extent:
    """Of a YAML value, with its aliases written out."""

    characters: int = 1
    depth: int = 0
    is_open: bool = False  # Its end has not been read yet.


def _check_extent(events: Iterable[yaml.Event]) -> None:
    """Refuse a document that would exhaust the stack or the memory, before it is built."""
    enclosing, anchors, aliased_characters = [_Extent()], dict[str, _Extent](), 0
    for event in events:
        problem = None
        if isinstance(event, yaml.AliasEvent):
            value = anchors.get(event.anchor or "", _Extent())  # The loader reports an unknown one.
            aliased_characters += value.characters
            if value.is_open:
                problem = f"the alias *{event.anchor} is inside the value that it stands for"
        elif isinstance(event, yaml.ScalarEvent):
            value = anchors[event.anchor or ""] = _Extent(1 + len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            value = anchors[event.anchor or ""] = _Extent(depth=1, is_open=True)
        elif isinstance(event, yaml.CollectionEndEvent):
            value = enclosing.pop()
            value.is_open = False
        else:
            continue
        if len(enclosing) + value.depth > MAX_YAML_DEPTH + 1:
            problem = f"values are nested more than {MAX_YAML_DEPTH} deep"
        if aliased_characters > MAX_ALIASED_CHARACTERS:
            problem = f"its aliases stand for more than {MAX_ALIASED_CHARACTERS:,} characters"
        if problem:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise yaml.YAMLError(f"on line {line}, {problem}. Write the values out plainly.")
        if value.is_open:
            enclosing.append(value)
        else:
            enclosing[-1].characters += value.characters
            enclosing[-1].depth = max(enclosing[-1].depth, value.depth + 1)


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


def reason_of(error: ValidationError) -> str:
    """The end of a message that refuses a value. Our validators give a clause, not a sentence."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return f": {problem['ctx']['error']}."
    return f". {problem['msg']}."


def validate(model: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    for key in values:
        check_known(f"{prefix}{key}", [prefix + field for field in model.model_fields], "setting")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{prefix}{problem['loc'][0]} cannot be {problem['input']!r}{reason_of(error)}"
        ) from error
