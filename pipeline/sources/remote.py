"""Folders and files at an fsspec URL. They are read in ranges, and never downloaded whole."""

import copy
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

from hopmill.errors import HopmillError, InputError
from pipeline.sources.archives import Bytes, ChangedFileError
from pipeline.sources.folders import Entry, Folder

# Files are fetched a window at a time, into one cache for them all. fsspec's caches are not used:
# each belongs to one file, so their memory would grow with a table's number of files.
WINDOW_BYTES = 1 << 22
WINDOWS_KEPT = 16
# The memory of the windows, and of the client library, of which botocore is the largest.
LIBRARY_BYTES = 2 * WINDOWS_KEPT * WINDOW_BYTES + 100_000_000
# What the file systems call a file's version, from the most exact down.
VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "modify", "created")


def open_url(url: str) -> "Entry | None":
    import fsspec

    parts = urlsplit(url)
    if parts.password or parts.query or "::" in url:
        # The address is kept in the store and shown in messages.
        raise InputError(
            f"The address of a dataset on {parts.hostname} may not hold a password, a query or "
            "`::`. Give credentials in the environment, as fsspec's documentation describes."
        )
    try:
        system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        advice = "Install the extra hopmill[s3]" if parts.scheme.startswith("s3") else error
        raise InputError(f"{url} cannot be opened. {advice}.") from error
    return _open(system, path.rstrip("/"), url.rstrip("/"))


def folder_around(entry: "RemoteFolder | RemoteBytes") -> "RemoteFolder":
    """A web server need not be able to list it."""
    return RemoteFolder(entry.system, entry.path.rpartition("/")[0], entry.name.rpartition("/")[0])


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file system raises its own client's errors.
        cause = error.__cause__ or error
        raise HopmillError(
            f"{url} cannot be read: {str(cause) or type(cause).__name__}\n"
            "Finished work is kept. Check the address and the credentials, and run it again."
        ) from error


def _details(system: Any, path: str, url: str) -> dict[str, Any] | None:
    with _explained(url):
        try:
            return dict(system.info(path))
        except FileNotFoundError as error:
            # Over HTTP every failure is reported as this, with the real one as its cause.
            if url.startswith("http") and getattr(error.__cause__, "status", None) != 404:
                raise
            return None


def _open(system: Any, path: str, url: str) -> "Entry | None":
    if (details := _details(system, path, url)) is None:
        return None
    if details["type"] == "directory" or details.get("mimetype") == "text/html":
        return RemoteFolder(system, path, url)
    return RemoteBytes(system, path, url, details)


@dataclass
class RemoteFolder(Folder):
    system: Any
    path: str
    name: str  # Its URL.

    @cached_property
    def names(self) -> list[str]:
        with _explained(self.name):
            try:
                paths = self.system.ls(f"{self.path}/", detail=False)
            except FileNotFoundError:
                return []
        names = {path.removeprefix(self.path).strip("/") for path in paths}
        return sorted(name for name in names if name and not set(name) & set("/?"))

    def child(self, name: str) -> "Entry | None":
        return _open(self.system, f"{self.path}/{name}", f"{self.name}/{name}")

    def parents(self) -> list[Folder]:
        return [folder_around(self)]


class RemoteBytes(Bytes):
    _reads_ahead = True

    def __init__(self, system: Any, path: str, url: str, details: dict[str, Any]) -> None:
        if details.get("size") is None or not any(map(details.get, VERSION_KEYS)):
            raise InputError(
                f"{url} has no size, or no ETag or time by which to tell that it has changed. "
                "Download it, and give its path."
            )
        self.system, self.path, self.name = system, path, url
        self.size, self.origin = details["size"], _version(details)

    def exactly(self) -> Bytes:
        same = copy.copy(self)
        same._reads_ahead = False
        return same

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if self._reads_ahead:
                window, skip = divmod(offset, WINDOW_BYTES)
                piece = memoryview(_window(self, window))[skip : skip + len(buffer)]
            else:
                piece = memoryview(_fetch(self, offset, len(buffer)))
            if not piece:
                raise ChangedFileError(self.name)
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)


def _version(details: dict[str, Any]) -> str:
    return f"{details['size']} {next(filter(None, map(details.get, VERSION_KEYS)), None)}"


@lru_cache(WINDOWS_KEPT)
def _window(remote: RemoteBytes, index: int) -> bytes:
    return _fetch(remote, index * WINDOW_BYTES, WINDOW_BYTES)


def _fetch(remote: RemoteBytes, offset: int, size_bytes: int) -> bytes:
    try:
        with _explained(remote.name), remote.system.open(remote.path, cache_type="none") as file:
            file.seek(offset)
            data: bytes = file.read(min(size_bytes, remote.size - offset))
        details = _details(remote.system, remote.path, remote.name)
    except HopmillError as error:  # It was readable a moment ago, so report a transient error.
        raise OSError(errno.EIO, str(error).splitlines()[0]) from error
    if details is None or _version(details) != remote.origin:
        raise ChangedFileError(remote.name)
    return data
