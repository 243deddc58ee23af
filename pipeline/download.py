"""Fetches a known dataset into its raw/ folder, in which a file appears whole or not at all."""

import http.client
import os
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from hopmill import locks
from hopmill.errors import HopmillError, InputError
from hopmill.files import (
    allocated_bytes,
    check_free_disk,
    flush,
    free_bytes,
    is_same_disk,
    rename,
    replacing,
    write_text,
)
from hopmill.layout import DatasetFolder
from hopmill.progress import progress, say
from hopmill.settings import check_known
from hopmill.sizes import MEGABYTE, format_bytes
from pipeline.catalog import KNOWN_DATASETS
from pipeline.raw_hashes import HASHED_BYTES_PER_S
from pipeline.retries import retrying
from pipeline.sources import find_source
from pipeline.sources.archives import FileBytes, zip_members
from pipeline.sources.folders import open_path

MIRROR_VARIABLE = "HOPMILL_MIRROR"
STAGING_NAME = ".download"

DOWNLOAD_BYTES_PER_S, UNPACKED_BYTES_PER_S = 100e6, 500e6  # For a forecast.
TIMEOUT_S = 60
PAUSES_S = (1, 2, 5, 15, 30)  # Between attempts that bring no new bytes.
TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


def is_downloaded(name: str, root: Path) -> bool:
    source = find_source(open_path(root / name))
    return source is not None and not source.missing


def expected_cost(
    name: str, folder: DatasetFolder, stages_bytes: int
) -> tuple[int, dict[str, float]]:
    """The disk that a download and then the stages need, and its times, without asking the server.

    A zip's unpacked size is not known yet, so its own size is used.
    """
    zip_bytes = KNOWN_DATASETS[name].zip_bytes
    left_bytes = zip_bytes - min(allocated_bytes(folder.path / STAGING_NAME), zip_bytes)
    unpacking_bytes = zip_bytes * (left_bytes + zip_bytes <= free_bytes(folder.path))
    seconds = {
        "downloading": left_bytes / DOWNLOAD_BYTES_PER_S,
        "unpacking": unpacking_bytes / UNPACKED_BYTES_PER_S,
        "hashing": zip_bytes / HASHED_BYTES_PER_S,
    }
    # The zip is deleted between the unpacking and the stages.
    return left_bytes + max(unpacking_bytes, stages_bytes), seconds


def download(name: str, root: Path, stages_bytes: int = 0) -> Path:
    """Returns raw/. It refuses to start unless `stages_bytes` of disk would be left afterwards."""
    check_known(name, KNOWN_DATASETS, "dataset")
    raw, staging = DatasetFolder(root / name).raw, root / name / STAGING_NAME
    with locks.writing(staging):
        if is_downloaded(name, root):
            say(f"{name} is already in {raw.parent}.")
            return raw
        mirror = os.environ.get(MIRROR_VARIABLE, "").rstrip("/")
        fetches = [
            _Fetch(f"{mirror}/{name}/{file}" if mirror else url, staging / file)
            for file, url in KNOWN_DATASETS[name].files.items()
            if file.endswith(".zip") or not (raw / file).exists()
        ]
        unpacked = staging / "unpacked"
        shutil.rmtree(unpacked, ignore_errors=True)
        left_bytes = sum(fetch.bytes_left() for fetch in fetches)
        work = f"Downloading {name}{' and running its stages' if stages_bytes else ''}"
        check_free_disk(staging, left_bytes + stages_bytes, work)
        say(f"{name}: downloading {format_bytes(left_bytes)} to {raw}.")
        unpacked.mkdir()
        for fetch in fetches:
            fetch.run()
        for fetch in fetches:
            if fetch.path.suffix != ".zip":
                rename(fetch.path, unpacked / fetch.path.name)
            elif _is_better_packed(fetch.path, raw, stages_bytes):
                say(f"{name}: there is no room to unpack {fetch.path.name}, so it stays packed.")
                raw.mkdir(exist_ok=True)
                rename(fetch.path, raw / fetch.path.name)
            else:
                _unpack(fetch.path, unpacked)
        _publish(unpacked, raw)
        for fetch in fetches:
            fetch.discard()
    return raw


def _is_better_packed(archive: Path, raw: Path, stages_bytes: int) -> bool:
    """Unpacking takes room for both for a while. Only files that raw/ has lost must come out."""
    with _kept_if_bad(archive):
        size_bytes = sum(member.size for member in zip_members(FileBytes(archive)).values())
    needed_bytes = size_bytes + max(stages_bytes - archive.stat().st_size, 0)
    is_new = is_same_disk(archive, raw) and not any(raw.glob("*"))
    return is_new and needed_bytes > free_bytes(archive)


def _publish(unpacked: Path, raw: Path) -> None:
    """Move the files into raw/, keeping any that are already there."""
    if not os.path.lexists(raw):
        rename(unpacked, raw)
        return
    for path in sorted(unpacked.rglob("*")):
        destination = raw / path.relative_to(unpacked)
        if path.is_dir():
            destination.mkdir(exist_ok=True)
        elif not os.path.lexists(destination):
            # raw/ may be a link to another disk, where the move is a copy.
            partial = destination.with_name(f".{destination.name}.partial")
            rename(Path(shutil.move(path, partial)), destination)
    shutil.rmtree(unpacked)


class _NetworkError(Exception):
    """Tells the network's failures from the disk's. Python raises OSError for both."""


class _Fetch:
    """Downloads one file over HTTP, resuming from where this run or an earlier one stopped."""

    def __init__(self, url: str, path: Path) -> None:
        self.url, self.path = url, path
        self.size_bytes: int | None = None
        # Holds the server's ETag and date, so that bytes of two versions are never joined.
        self._version_path = path.with_name(f"{path.name}.version")

    def bytes_left(self) -> int:
        """How much remains to be downloaded. This asks the server, and sets `size_bytes`."""
        self._retrying(lambda: self._request(0).close())
        return max((self.size_bytes or 0) - self._have_bytes(), 0)

    def run(self) -> None:
        megabytes = max((self.size_bytes or 0) - self._have_bytes(), 0) // MEGABYTE
        with progress(f"downloading {self.path.name}", megabytes + 1, "MB") as advance:
            self._retrying(lambda: self._continue(advance))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._version_path.unlink(missing_ok=True)

    def _continue(self, advance: Callable[[int], None]) -> None:
        have_bytes = self._have_bytes()
        if have_bytes == self.size_bytes:
            self.path.touch()
            return
        with self._request(have_bytes) as response, self.path.open("ab") as file:
            sent = response.headers.get("Content-Range", "").removeprefix("bytes ")
            if response.status != 206:  # The server sends the whole file, and not a range.
                file.truncate(0)
            elif not sent.startswith(f"{self._have_bytes()}-"):
                raise _NetworkError(f"{self.url}: it has changed, or the server sent another range")
            while data := self._network(lambda: response.read1(MEGABYTE)):
                before = file.tell() // MEGABYTE
                file.write(data)
                advance(file.tell() // MEGABYTE - before)
            flush(file)
        if self.size_bytes not in (None, self._have_bytes()):
            raise _NetworkError(f"{self.url}: it stopped after {self._have_bytes():,} bytes")

    def _request(self, start: int) -> http.client.HTTPResponse:
        request = urllib.request.Request(self.url, headers={"User-Agent": "hopmill"})
        if start:
            request.add_header("Range", f"bytes={start}-")
        response: http.client.HTTPResponse = self._network(
            lambda: urllib.request.urlopen(request, timeout=TIMEOUT_S)
        )
        headers = response.headers
        if headers.get_content_type() == "text/html":
            response.close()
            raise self._failure("the server sent a web page, as for a login or a quota")
        total = (headers["Content-Range"] or f"/{headers['Content-Length']}").rpartition("/")[2]
        self.size_bytes = int(total) if total.isdigit() else None
        version = f"{self.url} {total} {headers['ETag']} {headers['Last-Modified']}"
        if not self._version_path.exists() or self._version_path.read_text() != version:
            self.path.write_bytes(b"")
            write_text(self._version_path, version)
        return response

    def _retrying(self, attempt: Callable[[], None]) -> None:
        try:
            retrying(attempt, _is_transient, PAUSES_S, self._have_bytes)
        except _NetworkError as error:
            raise self._failure(str(error).removeprefix(f"{self.url}: ")) from error

    def _network(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except (OSError, http.client.HTTPException) as error:
            reason = error.reason if type(error) is urllib.error.URLError else error
            raise _NetworkError(f"{self.url}: {str(reason) or type(error).__name__}") from error

    def _have_bytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _failure(self, cause: str) -> HopmillError:
        return HopmillError(
            f"{self.url} cannot be downloaded: {cause}.\nRepeat the command to go on from where "
            f"it stopped, or put the file in {self.path.parent.with_name('raw')} yourself."
        )


def _is_transient(error: BaseException) -> bool:
    status = getattr(error.__cause__, "code", None)  # None if the server did not answer.
    return isinstance(error, _NetworkError) and status in (None, *TRANSIENT_STATUSES)


def _unpack(archive: Path, folder: Path) -> None:
    """As plain files, all inside the folder."""
    with _kept_if_bad(archive):
        members = zip_members(FileBytes(archive))
        for name in members:
            # A Windows path knows both kinds of slash, and drive letters.
            if (path := PureWindowsPath(name)).anchor or ".." in path.parts or not path.parts:
                raise InputError(f"{archive} has an entry, {name!r}, that would leave its folder.")
    size_bytes = sum(member.size for member in members.values())
    check_free_disk(folder, size_bytes, f"Unpacking {archive.name}")
    title, megabytes = f"unpacking {archive.name}", size_bytes // MEGABYTE + 1
    with _kept_if_bad(archive), progress(title, megabytes, "MB") as advance:
        for name, member in members.items():
            member.check()
            with member.open() as packed, replacing(folder / name) as file:
                while data := packed.read(MEGABYTE):
                    file.write(data)
                    advance(len(data) // MEGABYTE)


@contextmanager
def _kept_if_bad(archive: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        # The download may have taken hours, and the fault may lie in this machine's memory or disk.
        raise HopmillError(
            f"{error}\nThe download has been kept. Repeat the command to try to unpack it once "
            f"more. If that fails too, delete {archive}, and it will be downloaded anew."
        ) from error
