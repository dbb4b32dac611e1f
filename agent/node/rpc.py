"""Makes and serves gRPC calls on Unix sockets. No other module imports gRPC."""

import contextlib
import os
import pathlib
import socket as sockets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import grpc

from agent.node import kubelet_api

Reply = TypeVar("Reply", bound=kubelet_api.Message)

_LONGEST_SOCKET_PATH = 107
_THREADS = 16
_OPTIONS = (
    ("grpc.default_authority", "localhost"),  # Go servers may refuse the socket's path as an authority
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the back-off of a failed one
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 * 2**20),
)


class RpcError(Exception):
    """A call failed, or a socket cannot be served. A handler raises it to fail a call with its text."""


class Unary(NamedTuple):
    request: Any
    handle: Callable[[Any], Any]


class Stream(NamedTuple):
    """`handle` also gets an event that is set when the caller has gone."""

    request: Any
    handle: Callable[[Any, threading.Event], Iterator[Any]]


Methods = Mapping[str, Unary | Stream]


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())


@contextlib.contextmanager
def _channel(socket: pathlib.Path) -> Iterator[grpc.Channel]:
    try:
        with grpc.insecure_channel(f"unix:{socket}", _OPTIONS) as channel:
            yield channel
    except grpc.RpcError as error:
        raise RpcError(error.details()) from error


def listens(socket: pathlib.Path) -> bool:
    """False also for the socket file that a killed server leaves behind."""
    _check_length(socket)
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(os.fspath(socket)) == 0


def _check_length(socket: pathlib.Path) -> None:
    if len(os.fsencode(socket)) > _LONGEST_SOCKET_PATH:
        raise RpcError(f"{socket} is over {_LONGEST_SOCKET_PATH} bytes long; use a shorter --kubelet-dir")


def call(
    socket: pathlib.Path, service: str, method: str, request: Any, reply: type[Reply], *, seconds: float
) -> Reply:
    """Connects anew each time, which is cheap on a Unix socket and never meets a dead peer's connection."""
    with _channel(socket) as channel:
        return channel.unary_unary(f"/{service}/{method}", _serialize, reply.FromString)(request, seconds)


def follow(socket: pathlib.Path, service: str, method: str, request: Any, reply: Any) -> Iterator[Any]:
    with _channel(socket) as channel:
        yield from channel.unary_stream(f"/{service}/{method}", _serialize, reply.FromString)(request)


def _handler(method: Unary | Stream) -> "grpc.RpcMethodHandler[Any, Any]":
    if isinstance(method, Stream):

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            gone = threading.Event()
            if context.add_callback(gone.set):
                yield from method.handle(request, gone)

        return grpc.unary_stream_rpc_method_handler(stream, method.request.FromString, _serialize)

    def unary(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return method.handle(request)
        except RpcError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    return grpc.unary_unary_rpc_method_handler(unary, method.request.FromString, _serialize)


class Server:
    """Serves from the moment it is made, in place of whatever was at `socket`."""

    def __init__(
        self, socket: pathlib.Path, service: str, methods: Methods, *more: tuple[str, Methods]
    ) -> None:
        _check_length(socket)
        handlers = [
            grpc.method_handlers_generic_handler(
                its, {name: _handler(method) for name, method in served.items()}
            )
            for its, served in ((service, methods), *more)
        ]
        self._threads = futures.ThreadPoolExecutor(_THREADS)
        self._server = grpc.server(self._threads, handlers)
        try:
            socket.unlink(missing_ok=True)
            self._server.add_insecure_port(f"unix:{socket}")
        except (OSError, RuntimeError) as error:
            raise RpcError(f"cannot listen on {socket}; its directory must exist and be writable") from error
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None).wait()
        self._threads.shutdown(wait=False)
