"""Runs a WSGI app under gunicorn, as one worker with threads, because each app keeps state in memory."""

from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIApplication

from gunicorn.app import base

from gpuslice import addresses

_SETTINGS = {
    "workers": 1,
    "worker_class": "gthread",
    "threads": 16,
    "keepalive": 120,  # longer than Go's 90 s, so that no request meets a socket that we are closing
    "graceful_timeout": 10,
    "loglevel": "warning",
    "control_socket_disable": True,
}


def serve(build: Callable[[], WSGIApplication], address: addresses.Address, **settings: Any) -> None:
    """Serves until SIGTERM. `build` runs in the worker, since threads do not survive the fork."""

    class Server(base.BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in {**_SETTINGS, "bind": str(address), **settings}.items():
                self.cfg.set(name, value)

        def load(self) -> WSGIApplication:
            return build()

    Server().run()
