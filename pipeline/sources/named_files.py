"""A source that is a few files with fixed names, as the published datasets are."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from pipeline.sources.archives import Bytes
from pipeline.sources.base import ARROW_BYTES, ArraySource, RawGraph
from pipeline.sources.folders import Folder

SLOW_BYTES = 10**9

Opener = Callable[[Mapping[str, Bytes]], RawGraph]


class NamedFiles(ArraySource):
    def __init__(
        self, name: str, files: Mapping[str, Bytes], missing: str | None, open_graph: Opener
    ) -> None:
        self.name, self.missing, self._files, self._open = name, missing, files, open_graph
        self.contents = {name: [file.origin] for name, file in files.items()}
        self.library_bytes = ARROW_BYTES * any(name.endswith((".csv", ".index")) for name in files)
        self.is_slow_to_open = any(
            name.endswith(".npz") and file.sequential and file.size > SLOW_BYTES
            for name, file in files.items()
        )

    @classmethod
    def find(cls, folder: Folder, names: Iterable[str], open_graph: Opener) -> "NamedFiles":
        found = {name: folder.file(name) for name in names}
        absent = (f"{folder.name}/{name} is missing" for name in found if found[name] is None)
        files = {name: file for name, file in found.items() if file is not None}
        return cls(folder.name, files, next(absent, None), open_graph)

    @cached_property
    def graph(self) -> RawGraph:
        return self._open(self._files)
