"""Runs the real servers as processes, on loopback, with no cluster behind them."""

import contextlib
import http.client
import json
import pathlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

GPUSLICE = (sys.executable, "-c", "from cli import main; main.main(prog_name='gpuslice')")
# Where the tests run in the background, SIGINT is inherited as ignored.
_HEED_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
INTERRUPTIBLE = [*GPUSLICE[:2], f"{_HEED_SIGINT}; {GPUSLICE[2]}"]
_PATIENCE_SECONDS = 300  # only to end a test that hangs


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextlib.contextmanager
def absent_cluster(directory: pathlib.Path) -> Iterator[pathlib.Path]:
    """A kubeconfig for a port that refuses connections, held so that nothing else can take it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        }
        path = directory / "kubeconfig"
        path.write_text(json.dumps(config))
        yield path


def get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)
    ) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


@contextlib.contextmanager
def running(command, *, health_port: int, log: pathlib.Path, **options) -> Iterator[subprocess.Popen]:
    """Yields once the server answers on its status port."""
    arguments = [*map(str, command), "--health-listen", f"127.0.0.1:{health_port}"]
    with log.open("wb") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _is_up(health_port):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_PATIENCE_SECONDS)
        finally:
            process.kill()


def _is_up(port: int) -> bool:
    try:
        return get(port, "/healthz")[0] == 200
    except OSError:
        return False
