"""Stands between gpuslice's parts and the local API server, and breaks their calls when told to.

POST /fault/cut       ends every watch in mid-air
POST /fault/expire    ends every watch with 410, which forces a new list
POST /fault/lose      lets the next Binding land, and never answers it
"""

import contextlib
import http.client
import http.server
import json
import socket
import ssl
import sys
import threading
import urllib.parse
from pathlib import Path
from typing import Any

import yaml

_GONE = (
    json.dumps({"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}).encode()
    + b"\n"
)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, kubeconfig: Path) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        config = yaml.safe_load(kubeconfig.read_text())
        target = config["clusters"][0]["cluster"]
        self.address = urllib.parse.urlsplit(target["server"]).netloc
        self.context = ssl.create_default_context(cafile=target["certificate-authority"])
        self.token = config["users"][0]["user"]["token"]
        self.watches: set[_Handler] = set()
        self.answers_to_lose = threading.Semaphore(0)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server
    last_words = b""

    def setup(self) -> None:
        super().setup()
        self.upstream = http.client.HTTPSConnection(
            self.server.address, context=self.server.context, timeout=90
        )

    def handle(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(self.upstream):
            super().handle()

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/fault/"):
            self._arm(self.path.removeprefix("/fault/"))
            self._answer(200, b"{}")
            return
        headers = {
            "Authorization": f"Bearer {self.server.token}",
            "Content-Type": self.headers["Content-Type"],
        }
        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        if "watch=true" in self.path and response.status == 200:
            self._stream(response)
        elif (
            self.path.endswith("/binding")
            and response.status < 300
            and self.server.answers_to_lose.acquire(False)
        ):
            self.close_connection = True
        else:
            self._answer(response.status, response.read())

    do_GET = do_POST = do_PATCH = do_DELETE = forward  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:
        """One line for each call would cost more than the call."""

    def _arm(self, fault: str) -> None:
        if fault == "lose":
            self.server.answers_to_lose.release()
            return
        for watch in list(self.server.watches):
            watch.last_words = _GONE if fault == "expire" else b""
            with contextlib.suppress(OSError, AttributeError):
                socket.socket.shutdown(watch.upstream.sock, socket.SHUT_RDWR)

    def _answer(self, status: int, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    def _stream(self, response: http.client.HTTPResponse) -> None:
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
        self.server.watches.add(self)
        try:
            while (line := response.readline()).endswith(b"\n"):
                self._chunk(line)
        finally:
            self.server.watches.discard(self)
            self._chunk(self.last_words)

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


if __name__ == "__main__":
    _Server(int(sys.argv[1]), Path(sys.argv[2])).serve_forever()
