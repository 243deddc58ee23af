"""Downloads one file over HTTP, resuming from where this run or an earlier one stopped."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hopmill.errors import HopmillError
from hopmill.files import flush, write_text
from hopmill.progress import progress
from hopmill.sizes import MEGABYTE
from pipeline.retries import retrying

TIMEOUT_S = 60
PAUSES_S = (1, 2, 5, 15, 30)  # Between attempts that bring no new bytes.
TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


class _NetworkError(Exception):
    """Tells the network's failures from the disk's. Python raises OSError for both."""


class Fetch:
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
            if response.status != 206:  # The server sends the whole file, and not a range.
                file.truncate(0)
            elif _start_of(response) != self._have_bytes():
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


def _start_of(response: http.client.HTTPResponse) -> int | None:
    first = response.headers.get("Content-Range", "").removeprefix("bytes ").partition("-")[0]
    return int(first) if first.isdigit() else None
