"""Runs a WSGI app under gunicorn, as one worker with threads, because each app keeps state in memory."""

import contextlib
import gc
import resource
from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIApplication

from gunicorn.app import base

from gpuslice.server import addresses

_ALLOCATIONS_PER_COLLECTION = 20_000
_SETTINGS = {
    "workers": 1,
    "worker_class": "gpuslice.server.worker.Worker",
    "threads": 16,
    "keepalive": 120,  # longer than Go's 90 s, so that no request meets a socket that we are closing
    "graceful_timeout": 10,
    "loglevel": "warning",
    "control_socket_disable": True,
}


def check_free(listen: addresses.Address, health_listen: addresses.Address) -> None:
    """Finds a bad address now, since gunicorn would report it late and with a traceback."""
    with contextlib.ExitStack() as taken:
        for option, address in (("--listen", listen), ("--health-listen", health_listen)):
            try:
                taken.enter_context(address.listen())
            except OSError as error:
                raise OSError(
                    f"cannot listen on {address}: {error.strerror}; choose another {option}"
                ) from error


def serve(
    build: Callable[[], WSGIApplication], address: addresses.Address, *, waiting: int = 0, **settings: Any
) -> None:
    """Serves until SIGTERM. `build` runs in the worker, since threads do not survive the fork.

    `waiting` is the most requests that will have called `worker.step_aside` at one time.
    """
    if waiting:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the soft limit may be 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        settings = {"worker_connections": 1000 + 2 * waiting, **settings}
    descriptor = address.listen().detach()

    class Server(base.BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in {**_SETTINGS, "bind": f"fd://{descriptor}", **settings}.items():
                self.cfg.set(name, value)

        def load(self) -> WSGIApplication:
            app = build()
            # Requests leave next to no cycles, and a full collection over a large ledger would stall one.
            gc.freeze()
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
            return app

    Server().run()
