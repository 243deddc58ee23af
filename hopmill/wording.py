"""Users' text, and lists of it, in messages."""

from collections.abc import Mapping, Sequence

ANSWER_WORDS = {"yes", "no", "true", "false"}


def show(text: str) -> str:
    """Quoted, short, and with no control characters."""
    return repr(text[:60] + ("..." if len(text) > 60 else ""))


def some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 node" and "2,000 nodes". Give `plural` if it is not the noun with an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def class_in_prose(name: str | int) -> str:
    """A name such as `fraud` speaks for itself. One such as `1`, `B` or `yes` needs "class"."""
    text = str(name)
    is_clear = sum(map(str.isalpha, text)) > 1 and text.lower() not in ANSWER_WORDS
    return text if is_clear else f"class {text}"


def row_noun(is_timed: bool) -> str:
    """What a bundle's rows are called. A timed row is a node at one of its times."""
    return "rows" if is_timed else "nodes"


def as_typed(value: object) -> str:
    """A setting's value as --set takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def assigned(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={as_typed(value)}" for key, value in settings.items()]
