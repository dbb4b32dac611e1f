"""Each component's status port, kept apart from its real routes so that it can be reached more widely."""

import http.server
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from gpuslice.server import addresses, loops, metrics


def serve(
    address: addresses.Address,
    not_ready: Callable[[], str | None],
    pages: Mapping[str, Callable[[], object]] | None = None,
    metrics_page: metrics.Page | None = None,
) -> http.server.HTTPServer:
    """Serves the probes, `/metrics` and JSON `pages` on a thread. `not_ready` gives a reason, or None."""
    json_pages = pages or {}
    probes: dict[str, Callable[[], str | None]] = {"/healthz": loops.liveness_failure, "/readyz": not_ready}
    paths = [*probes, *(["/metrics"] if metrics_page else []), *json_pages]

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path in json_pages:
                self.reply(200, msgspec.json.encode(json_pages[path]()), "application/json")
            elif path == "/metrics" and metrics_page:
                self.reply(200, metrics_page(), metrics.CONTENT_TYPE)
            elif path in probes and (reason := probes[path]()):
                self.reply(503, f"{reason}\n".encode())
            elif path in probes:
                self.reply(200, b"ok\n")
            else:
                self.reply(404, f"try {', '.join(paths)}\n".encode())

        def reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes come every few seconds and would drown the log."""

    server = http.server.ThreadingHTTPServer(address, Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = address.listen()
    server.server_address = server.socket.getsockname()
    server.server_port = server.server_address[1]
    threading.Thread(target=server.serve_forever, name="health", daemon=True).start()
    return server
