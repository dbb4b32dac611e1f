"""Stands between gpuslice's components and the local API server, and breaks their calls when told to.

POST /fault/cut       ends every watch in the middle of a line
POST /fault/expire    ends every watch with 410, which forces a new list
POST /fault/throttle  ends every watch, and answers all calls with 429 for a few seconds
POST /fault/lose      lets the next Binding land and time out, while the watches lag; answers whether one came
POST /fault/sever     lets one Binding of a gang land, and drops all after it; answers once one was dropped
POST /fault/strand    drops the Bindings of pods whose claims are allocated from now; answers once one was
POST /fault/mend      ends both
"""

import contextlib
import http.client
import http.server
import json
import socket
import ssl
import sys
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any

import yaml

_GONE = (
    json.dumps({"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}).encode()
    + b"\n"
)
_HANG_SECONDS = 31  # longer than the extender waits
_LAG_SECONDS = _THROTTLE_SECONDS = 2


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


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
        self.lost = threading.Event()
        self.severing = self.stranding = False
        self.stranded: set[str] = set()  # the UIDs of pods
        self.last_binding = threading.Semaphore(0)
        self.dropped = threading.Event()
        self.lagging_until = self.throttled_until = 0.0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server
    last_chunk = _chunk(b"")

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
            self._answer(200, json.dumps(self._inject(self.path.removeprefix("/fault/"))).encode())
            return
        if time.monotonic() < self.server.throttled_until:
            self.wfile.write(b"HTTP/1.1 429 -\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")
            return
        if self._drops(body):
            self.server.dropped.set()
            self.close_connection = True
            return
        headers = {
            "Authorization": f"Bearer {self.server.token}",
            "Content-Type": self.headers["Content-Type"],
        }
        loses_answer = self.path.endswith("/binding") and self.server.answers_to_lose.acquire(blocking=False)
        if loses_answer:
            self.server.lagging_until = time.monotonic() + _LAG_SECONDS
        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        if "watch=true" in self.path and response.status == 200:
            self._stream(response)
        elif loses_answer and response.status < 300:
            self.server.lost.set()
            time.sleep(_HANG_SECONDS)
            self.close_connection = True
        else:
            self._answer(response.status, response.read())

    do_GET = do_POST = do_PATCH = do_DELETE = forward  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:
        """One line for each call would cost more than the call."""

    def _drops(self, body: bytes) -> bool:
        server = self.server
        if server.stranding and b'"reservedFor":[' in body:
            server.stranded.add(json.loads(body)["status"]["reservedFor"][0]["uid"])
        if server.stranding and self.path.endswith("/binding"):
            return json.loads(body)["metadata"]["uid"] in server.stranded
        return server.severing and b"nextMember" in body and not server.last_binding.acquire(blocking=False)

    def _inject(self, fault: str) -> bool:
        if fault == "lose":
            self.server.lost.clear()
            self.server.answers_to_lose.release()
            happened = self.server.lost.wait(3)
            self.server.answers_to_lose.acquire(blocking=False)
            return happened
        if fault in ("sever", "strand", "mend"):
            self.server.dropped.clear()
            self.server.last_binding, self.server.severing = threading.Semaphore(1), fault == "sever"
            self.server.stranded, self.server.stranding = set(), fault == "strand"
            return fault != "mend" and self.server.dropped.wait(20)
        if fault == "throttle":
            self.server.throttled_until = time.monotonic() + _THROTTLE_SECONDS
        watches = list(self.server.watches)
        for watch in watches:
            watch.last_chunk = _chunk(_GONE) if fault == "expire" else _chunk(_GONE)[:20]
            with contextlib.suppress(OSError, AttributeError, TypeError):
                socket.socket.shutdown(watch.upstream.sock, socket.SHUT_RDWR)
        return bool(watches)

    def _answer(self, status: int, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    def _stream(self, response: http.client.HTTPResponse) -> None:
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
        self.server.watches.add(self)
        try:
            while (line := response.readline()).endswith(b"\n"):
                time.sleep(max(self.server.lagging_until - time.monotonic(), 0))
                self.wfile.write(_chunk(line))
        finally:
            self.server.watches.discard(self)
            self.wfile.write(self.last_chunk)


if __name__ == "__main__":
    _Server(int(sys.argv[1]), Path(sys.argv[2])).serve_forever()
