"""Serves the page's files, its feed and the answers of `why`, to this machine only."""

import contextlib
import http
import http.server
import pathlib
import re
import socketserver
import threading
import urllib.parse
from collections.abc import Callable

import msgspec

from cli.page import feed
from gpuslice import errors

_STATIC = pathlib.Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Another site can point its own name at 127.0.0.1, but cannot make the browser send one of these.
# Any port will do, as a tunnel may have another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_POD = re.compile(r"([a-z0-9][a-z0-9-]*)/([a-z0-9][a-z0-9.-]*)")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"  # no string can become HTML
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64  # a browser asks for all the modules at once

    def __init__(self, port: int, source: feed.Feed, why: Callable[[str, str], object] | None = None) -> None:
        """`why` takes a pod's namespace and name."""
        self.feed, self.why = source, why
        self.asking = threading.Lock()  # each answer holds all the cluster's pods
        self.files = {f"/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
        self.files["/"] = self.files["/index.html"]
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OSError(
                f"cannot listen on 127.0.0.1:{port}: {error.strerror}. Choose another --port."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"


class _Handler(http.server.BaseHTTPRequestHandler):
    """Any method but GET is answered 501 by the base class."""

    server: Server
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the page was closed
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._answer(http.HTTPStatus.FORBIDDEN, "text/plain", f"Use {self.server.url}\n".encode())
        elif path == "/events":
            self._stream()
        elif path == "/why" and self.server.why:
            self._why(self.server.why, dict(urllib.parse.parse_qsl(query)).get("pod", ""))
        elif file := self.server.files.get(path):
            self._answer(http.HTTPStatus.OK, _TYPES[file.suffix], file.read_bytes())
        else:
            self._answer(http.HTTPStatus.NOT_FOUND, "text/plain", b"There is no such page.\n")

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _answer(self, status: http.HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.end_headers()
        self.wfile.write(body)

    def _why(self, why: Callable[[str, str], object], pod: str) -> None:
        # Another site could not read the answer, but could keep the API server busy with it.
        if self.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            self._answer(http.HTTPStatus.FORBIDDEN, "text/plain", b"Only the page itself may ask.\n")
        elif not (named := _POD.fullmatch(pod)):
            self._answer(http.HTTPStatus.BAD_REQUEST, "text/plain", b"Give ?pod=NAMESPACE/NAME.\n")
        else:
            try:
                with self.server.asking:
                    found = why(named[1], named[2])
            except errors.UserError as error:
                self._answer(http.HTTPStatus.BAD_GATEWAY, "text/plain", f"{error}\n".encode())
            else:
                self._answer(http.HTTPStatus.OK, "application/json", msgspec.json.encode(found))

    def _stream(self) -> None:
        self._answer(http.HTTPStatus.OK, "text/event-stream", b"")
        for update in self.server.feed.updates():
            self.wfile.write(b"data: %b\n\n" % update if update else b"event: quiet\ndata:\n\n")
