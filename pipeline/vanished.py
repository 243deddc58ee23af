"""Raw files that were ingested and have gone since, while the rest still make a dataset.

What is left would be ingested without complaint, and would replace the only copy of what has gone.
A file has not vanished if it was renamed or converted, if a new export has taken the place of its
whole table or folder, or if dataset.yaml no longer asks for it.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hopmill.errors import InputError
from hopmill.layout import DESCRIPTION_NAMES, FILE_SUFFIXES
from hopmill.wording import some
from pipeline.sources.base import Source

# For each table or array, a fingerprint of each of its files, by the file's path in the dataset.
FileHashes = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Vanished:
    path: str  # From the dataset's folder.
    way_out: str | None = None  # How the files themselves can say that it is meant.


VANISHED_DESCRIPTION = Vanished(DESCRIPTION_NAMES[0], "leave an empty dataset.yaml")


def vanished_files(before: FileHashes, now: FileHashes, source: Source) -> Iterator[Vanished]:
    for name, old in before.items():
        files = now.get(name, {})
        if files and files.keys().isdisjoint(old):
            continue
        new = {path: hash_ for path, hash_ in files.items() if path not in old}
        renamed, converted = set(new.values()), set(map(_without_format, new))
        rewritten = _folders(new) - _folders(files.keys() & old.keys())
        for path, hash_ in old.items():
            is_replaced = (
                path in files
                or hash_ in renamed
                or _without_format(path) in converted
                or posixpath.dirname(path) in rewritten
            )
            if not is_replaced and source.would_read(name, path):
                yield Vanished(path, source.way_to_leave_out(name))


def vanished_by_name(
    changed: Collection[str], names_before: Sequence[str], now: FileHashes, source: Source
) -> Iterator[Vanished]:
    """For a store that knows only which tables have changed, and its files' bare names."""
    names_now = Counter(posixpath.basename(path) for files in now.values() for path in files)
    lost = list(Counter(names_before) - names_now)
    for name in changed:
        if files := now.get(name):
            kept = [path for path in files if posixpath.basename(path) in names_before]
            folder = posixpath.dirname(min(kept, default=""))
            paths = (posixpath.join(folder, each) for each in lost if kept)
            found = [posixpath.basename(path) for path in paths if source.would_read(name, path)]
        elif source.would_read(name, None):
            found = [each for each in lost if source.would_read(name, each)] or [name]
        else:
            found = []
        yield from (Vanished(each, source.way_to_leave_out(name)) for each in found)


def refusal(vanished: Sequence[Vanished], folder: str) -> InputError:
    paths = list(dict.fromkeys(each.path for each in vanished))
    subject, them = ("is", "it") if len(paths) == 1 else ("are", "them")
    ways = [*dict.fromkeys(filter(None, (each.way_out for each in vanished)))]
    return InputError(
        f"{folder}: {some(paths)} {subject} missing. The store was made with {them}, and a run "
        f"would replace the only copy of that data. Nothing was changed.\nRestore {them}. Or, to "
        f"do without, {''.join(f'{way}, ' for way in ways)}give another --name to keep both, or "
        "add --set store.check_files=false."
    )


def _without_format(path: str) -> str:
    return re.sub(FILE_SUFFIXES, "", path)


def _folders(paths: Collection[str]) -> set[str]:
    return set(map(posixpath.dirname, paths))
