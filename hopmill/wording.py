"""Users' text, and lists of it, in messages."""

from collections.abc import Mapping, Sequence


def show(text: str) -> str:
    """Quoted, short, and with no control characters."""
    return repr(text[:60] + ("..." if len(text) > 60 else ""))


def some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def row_noun(is_timed: bool) -> str:
    """What a bundle's rows are called. A timed row is a node at one of its times."""
    return "rows" if is_timed else "nodes"


def as_typed(value: object) -> str:
    """A setting's value as --set takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def assigned(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={as_typed(value)}" for key, value in settings.items()]
