"""gunicorn's threaded worker, changed so that a connection gets a thread only once its request has arrived.

The stock one shakes hands and reads in a thread, with no deadline, so a few stalled clients take all threads.
It also calls an app's plain handlers directly, as WSGI and Flask cost more than the work of those routes.
"""

import contextlib
import dataclasses
import functools
import re
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from gunicorn import http, sock
from gunicorn.workers import gthread

DEADLINE_SECONDS = 10.0  # for a handshake, for a request from its first byte, and for each write
STALLED_SECONDS = 5.0
_MOST_BUFFERED = 17 * 2**20  # more than either server accepts, so the application refuses it
# Requests larger than this wait for their rest only while all that wait take less than that together.
_SMALL, _MOST_IN_ALL = 2**16, 64 * 2**20
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*0*(\d{1,18})", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:", re.IGNORECASE)

# Of a plain request, as Go's client sends it. Any other goes through gunicorn's parser and the app.
_PLAIN = re.compile(rb"POST (/[\w-]+)\??([\w=&]*) HTTP/1\.1\r\n")
_NOT_PLAIN = re.compile(rb"\r\n(?:transfer-encoding|connection|expect):", re.IGNORECASE)
_MOST_PLAIN = 2**20
_LINGER_SECONDS = 0.3  # for which a thread waits for its connection's next plain request
_ANSWER = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_FAILED = b"500 Internal Server Error", b'{"Error":"an internal error; the server\'s log has the details"}'

# The key, in a Flask app's `extensions`, of the handlers by path.
PLAIN_HANDLERS = "plain_handlers"
# From a body and a query to JSON. None passes the request on to the app, so it must have changed nothing.
Handler = Callable[[bytes, str], bytes | None]

_queued_at: dict[object, float] = {}  # by connection, oldest first: requests that wait for a thread
_thread = threading.local()


@dataclasses.dataclass
class _Arrival:
    data: bytearray
    deadline: float
    began: bool = False


def stalled() -> str | None:
    """Why this process cannot answer in time, or None."""
    oldest = min(_queued_at.copy().values(), default=time.monotonic())
    late = time.monotonic() - oldest > STALLED_SECONDS
    return f"every thread is busy, and a request has waited for over {STALLED_SECONDS:g} s" if late else None


def step_aside() -> None:
    """For a request that is going to wait for others: its thread no longer counts against `threads`."""
    if permit := vars(_thread).pop("permit", None):
        permit.release()


class Worker(gthread.ThreadWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._at_work = threading.Semaphore(self.cfg.threads)
        self._arriving: dict[Any, _Arrival] = {}
        self.max_keepalived = self.worker_connections // 2  # so that idle connections never keep out new ones

    def enqueue_req(self, conn: Any) -> None:
        """Called for a new connection, and for a kept one that has become readable."""
        conn.sock.setblocking(False)
        ahead = conn.parser.unreader.take_buffered() if conn.parser else b""
        self._receive(conn, _Arrival(bytearray(ahead), time.monotonic() + self.cfg.keepalive))

    def handle(self, conn: Any) -> object:
        try:
            self._take_turn(conn)
            return self._serve_plain(conn) or super().handle(conn)
        except OSError:
            return False
        finally:
            step_aside()

    def get_thread_pool(self) -> futures.ThreadPoolExecutor:
        """Threads are made only when none is idle. `threads` bounds those that have not stepped aside."""
        return futures.ThreadPoolExecutor(self.worker_connections)

    def handle_request(self, req: Any, conn: Any) -> object:
        conn.sock.settimeout(DEADLINE_SECONDS)
        return super().handle_request(req, conn)

    def murder_pending(self) -> None:
        """Closes what is overdue. Near the limit on connections, the oldest also make room for new ones."""
        now = time.monotonic()
        for conn, arrival in list(self._arriving.items()):
            full = self.nr_conns > 0.9 * self.worker_connections
            if arrival.deadline < now or full or not (self.alive or arrival.data):
                self.poller.unregister(conn.sock)
                del self._arriving[conn]
                self._drop(conn)

    def _take_turn(self, conn: Any) -> None:
        self._at_work.acquire()
        _thread.permit = self._at_work
        _queued_at.pop(conn, None)

    def _serve_plain(self, conn: Any) -> bool:
        """Answers plain requests while they keep coming. False if the first is not one. Raises `OSError`."""
        if not (handlers := getattr(self.wsgi, "extensions", {}).get(PLAIN_HANDLERS)):
            return False
        data, served = conn.parser.unreader.take_buffered(), False
        # With too many connections gunicorn answers, since it then closes them.
        while self.alive and self.nr_conns <= self.max_keepalived:
            if not (found := _plain(data)) or found[0] not in handlers:
                break
            if served:
                _queued_at[conn] = time.monotonic()
                self._take_turn(conn)
            try:
                status, answer = b"200 OK", handlers[found[0]](*found[1:])
            except Exception:
                self.log.exception("cannot answer %s", found[0])
                status, answer = _FAILED
            if answer is None:
                break
            conn.sock.settimeout(DEADLINE_SECONDS)
            conn.sock.sendall(_ANSWER % (status, len(answer), answer))
            step_aside()
            data, served = _next_request(conn.sock), True
        conn.parser.unreader.unread(data)  # for the main loop, or for gunicorn's parser
        return served

    def _resume(self, conn: Any, _socket: object) -> None:
        self.poller.unregister(conn.sock)
        self._receive(conn, self._arriving.pop(conn))

    def _receive(self, conn: Any, arrival: _Arrival) -> None:
        try:
            if not conn.initialized:
                self._open(conn)
            while not _is_whole(arrival.data):
                if not (chunk := conn.sock.recv(2**18)):
                    raise ConnectionResetError
                arrival.data += chunk
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
            self._wait(conn, arrival, writing=isinstance(wanted, ssl.SSLWantWriteError))
        except OSError:
            self._drop(conn)
        else:
            conn.parser.unreader.unread(bytes(arrival.data))
            _queued_at[conn] = time.monotonic()
            super().enqueue_req(conn)

    def _wait(self, conn: Any, arrival: _Arrival, *, writing: bool) -> None:
        began = bool(arrival.data) or not conn.initialized
        if began != arrival.began:  # a client may open a connection now, and use it much later
            arrival.began = began
            arrival.deadline = time.monotonic() + (DEADLINE_SECONDS if began else self.cfg.keepalive)
        others = (len(other.data) for other in self._arriving.values())
        if len(arrival.data) > _SMALL and len(arrival.data) + sum(others) > _MOST_IN_ALL:
            self._drop(conn)
            return
        self._arriving[conn] = arrival
        event = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self.poller.register(conn.sock, event, functools.partial(self._resume, conn))

    def _open(self, conn: Any) -> None:
        # A connection made while the server started has not inherited this, and each answer would take 40 ms.
        conn.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.cfg.is_ssl:
            if not isinstance(conn.sock, ssl.SSLSocket):
                conn.sock = sock.ssl_wrap_socket(conn.sock, self.cfg)
            conn.sock.do_handshake()
        conn.parser, conn.initialized = http.get_parser(self.cfg, conn.sock, conn.client), True
        conn.parser.unreader.chunk = lambda _size=None: (
            b""
        )  # a thread reads only what has arrived, so no client can hold it
        # gunicorn's graceful close would make the main loop wait for the client.
        conn.close = lambda graceful=False: conn.sock.close()

    def _drop(self, conn: Any) -> None:
        self.nr_conns -= 1
        with contextlib.suppress(OSError):
            conn.sock.close()


def _plain(data: bytes) -> tuple[str, bytes, str] | None:
    """The path, the body and the query, if this is exactly one plain request."""
    end = data.find(b"\r\n\r\n")
    if end < 0 or len(data) > _MOST_PLAIN or _NOT_PLAIN.search(data, 0, end):
        return None
    line, lengths = _PLAIN.match(data), _LENGTH.findall(data, 0, end)
    if not line or list(map(int, lengths)) != [len(data) - end - 4]:
        return None
    return line[1].decode(), data[end + 4 :], line[2].decode()


def _next_request(client: socket.socket) -> bytes:
    """What arrives within a moment. Handing the connection back and forth would wake two more threads."""
    data, deadline = b"", time.monotonic() + _LINGER_SECONDS
    client.settimeout(_LINGER_SECONDS)
    with contextlib.suppress(TimeoutError):
        while len(data) < _MOST_PLAIN and not _is_whole(data) and time.monotonic() < deadline:
            if not (chunk := client.recv(2**16)):
                raise ConnectionResetError
            data += chunk
    return data


def _is_whole(data: bytes | bytearray) -> bool:
    """Whether a request has arrived, or enough of one to refuse it. gunicorn's parser judges its form."""
    if len(data) >= _MOST_BUFFERED:
        return True
    if (end := data.find(b"\r\n\r\n")) < 0:
        return False
    if _CHUNKED.search(data, 0, end):
        return data.endswith(b"\r\n0\r\n\r\n")
    length = _LENGTH.search(data, 0, end)
    return len(data) >= end + 4 + (int(length[1]) if length else 0)
