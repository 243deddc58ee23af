"""One file over HTTP. It goes on from where it stopped, in this run or an earlier one."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hopmill.errors import HopmillError
from hopmill.files import flush, write_text
from hopmill.progress import progress, say
from hopmill.sizes import MEGABYTE

TIMEOUT_S = 60
# Between failures that bring no new bytes. After the last, it gives up.
PAUSES_S = (1, 2, 5, 15, 30)
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


class _NetworkError(Exception):
    """One that may pass. The disk's errors are OSErrors too, and must not be taken for it."""


class Fetch:
    def __init__(self, url: str, path: Path) -> None:
        self.url, self.path = url, path
        self.size_bytes: int | None = None
        # Which version of the file the bytes so far are from.
        self._version_path = path.with_name(f"{path.name}.version")

    def bytes_left(self) -> int:
        """Asks the server, and so also learns the size."""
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
            if response.status != 206:  # The server has started from the top.
                file.truncate(0)
            elif _start_of(response) != self._have_bytes():
                raise _NetworkError("the file has changed, or the server sent another range")
            while data := _network(lambda: response.read1(MEGABYTE)):
                before = file.tell() // MEGABYTE
                file.write(data)
                advance(file.tell() // MEGABYTE - before)
            flush(file)
        if self.size_bytes not in (None, self._have_bytes()):
            raise _NetworkError(f"it stopped after {self._have_bytes():,} bytes")

    def _request(self, start: int) -> http.client.HTTPResponse:
        request = urllib.request.Request(self.url, headers={"User-Agent": "hopmill"})
        if start:
            request.add_header("Range", f"bytes={start}-")
        response: http.client.HTTPResponse = _network(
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
        failures, most_bytes = 0, self._have_bytes()
        while True:
            try:
                return attempt()
            except _NetworkError as error:
                cause = error.__cause__
                if self._have_bytes() > most_bytes:
                    failures, most_bytes = 0, self._have_bytes()
                is_final = getattr(cause, "code", 500) not in PASSING_STATUSES
                if is_final or failures == len(PAUSES_S):
                    raise self._failure(str(error)) from error
                say(f"{self.url}: {error}. Trying again in {PAUSES_S[failures]} s.")
                time.sleep(PAUSES_S[failures])
                failures += 1

    def _have_bytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _failure(self, cause: str) -> HopmillError:
        return HopmillError(
            f"{self.url} cannot be downloaded: {cause}.\nRepeat the command to go on from where "
            f"it stopped, or put the file in {self.path.parent.with_name('raw')} yourself."
        )


def _network(call: Callable[[], T]) -> T:
    try:
        return call()
    except (OSError, http.client.HTTPException) as error:
        reason = error.reason if type(error) is urllib.error.URLError else error
        raise _NetworkError(str(reason) or type(error).__name__) from error


def _start_of(response: http.client.HTTPResponse) -> int | None:
    first = response.headers.get("Content-Range", "").removeprefix("bytes ").partition("-")[0]
    return int(first) if first.isdigit() else None
