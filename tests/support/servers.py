"""A web server on loopback, which serves ranges of a folder's files and can be made to fail."""

import re
import threading
import zlib
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        path, server = Path(self.translate_path(self.path)), self.server
        if not path.is_file():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        content, wanted = path.read_bytes(), self.headers["Range"]
        server.requests.append(wanted)
        fault = server.faults.pop(0) if server.faults else None
        if fault in (404, 503):
            return self.send_error(fault)
        start, stop = 0, len(content)
        if is_range := wanted and fault != "no ranges":
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted).groups()
            start, stop = int(first), min(int(last or stop) + 1, stop)
        self.send_response(206 if is_range else 200)
        if is_range:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(content)}")
        self.send_header("Content-Type", "text/html" if fault == "page" else "application/x-data")
        self.send_header("Content-Length", stop - start)
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[start : (start + stop) // 2 if fault == "cut" else stop])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Each of `faults` spoils one request for a file. `requests` has their ranges."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.faults, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
