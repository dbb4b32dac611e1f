"""Carries connections from a socket made on the host to a port inside the cluster's network."""

import contextlib
import socket
import threading

CHUNK_BYTES = 1 << 16


def start(listener: socket.socket, port: int) -> None:
    threading.Thread(target=_accept, args=(listener, port), daemon=True).start()


def _accept(listener: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError):  # The listener was shut down.
        while True:
            outside, _ = listener.accept()
            threading.Thread(target=_join, args=(outside, port), daemon=True).start()


def _join(outside: socket.socket, port: int) -> None:
    with outside, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as inside:
        for end in (outside, inside):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
        requests.start()
        _copy(inside, outside)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(CHUNK_BYTES):
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
