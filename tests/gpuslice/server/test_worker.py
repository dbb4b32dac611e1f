"""The real gunicorn with our worker, against clients that stall."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess
import sys
import time

import pytest

from certs import authority
from gpuslice.server import worker
from tests.cluster.workspace import until
from tests.webhook import servers

SERVER = """
import pathlib, socket, sys, threading
from gunicorn import sock
from certs import rotation
from gpuslice.server import addresses, worker, wsgi

worker.DEADLINE_SECONDS, worker.STALLED_SECONDS = float(sys.argv[3]), 0.1
release = threading.Event()
sock.TCPSocket.set_options = sock.BaseSocket.set_options  # as for a client that connects before this has run

def app(environ, start):
    body = environ["wsgi.input"].read()
    if environ["PATH_INFO"] == "/nodelay":
        body = b"%d" % environ["gunicorn.socket"].getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    if environ["PATH_INFO"] == "/block":
        while not worker.stalled() and not release.wait(0.01):
            pass
        release.set()
    start("200 OK", [("Content-Length", str(len(body)))])
    return [body]

def plain(body, query):
    if body == b"fails":
        raise FileNotFoundError
    return None if body == b"declined" else b"plain " + body[:9] + query.encode()

app.extensions = {worker.PLAIN_HANDLERS: {"/plain": plain}}
tls = rotation.Rotation(pathlib.Path(sys.argv[2])).gunicorn_settings()
wsgi.serve(lambda: app, addresses.parse(sys.argv[1]), worker_connections=200, **tls)
"""
HEAD = b"POST / HTTP/1.1\r\nHost: x\r\n"
STALLS = {
    "silent": (False, b""),
    "mid-handshake": (False, b"\x16\x03\x01"),
    "after the handshake": (True, b""),
    "mid-header": (True, HEAD),
    "mid-body": (True, HEAD + b"Content-Length: 9\r\n\r\nhalf"),
    "mid-chunk": (True, HEAD + b"Transfer-Encoding: chunked\r\n\r\n9\r\nhalf"),
}


class Server:
    def __init__(self, port, context):
        self.port, self.context = port, context

    def stall(self, how):
        shakes_hands, data = STALLS[how]
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=300)
        if shakes_hands:
            connection = self.context.wrap_socket(connection, server_hostname="127.0.0.1")
        connection.sendall(data)
        return connection

    def client(self, host="127.0.0.1"):
        return contextlib.closing(
            http.client.HTTPSConnection(host, self.port, context=self.context, timeout=300)
        )

    def echo(self, body=b"hello", host="127.0.0.1"):
        with self.client(host) as client:
            client.request("POST", "/", body)
            return client.getresponse().read()


@contextlib.contextmanager
def serving(directory, deadline):
    issuer = authority.create_authority("test")
    leaf = authority.issue(issuer, ["127.0.0.1", "::1"])
    (directory / "tls.crt").write_bytes(leaf.certificate)
    (directory / "tls.key").write_bytes(leaf.key)
    (port,) = servers.free_ports(1)
    with subprocess.Popen([sys.executable, "-c", SERVER, f":{port}", directory, str(deadline)]) as process:
        try:
            with socket.socket() as probe:
                until(lambda: process.poll() is not None or not probe.connect_ex(("127.0.0.1", port)), "it")
            yield Server(port, ssl.create_default_context(cadata=issuer.certificate.decode()))
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """No deadline comes to its help."""
    with serving(tmp_path_factory.mktemp("tls"), 3000) as server:
        yield server


@pytest.mark.parametrize("how", STALLS)
def test_stalled_connections_take_no_thread_and_keep_out_no_one(patient, how):
    with contextlib.ExitStack() as stack:
        for _ in range(220):  # more than it has threads, and more than it takes connections
            stack.enter_context(patient.stall(how))
        assert patient.echo() == b"hello"


def test_a_request_that_only_looks_whole_takes_no_thread(patient):
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            connection = stack.enter_context(patient.stall("mid-header"))
            connection.sendall(b"Transfer-Encoding: chunked\r\n\r\nffff\r\n\r\n0\r\n\r\n")
        assert patient.echo() == b"hello"


def test_unfinished_requests_take_only_so_much_memory(patient):
    def is_closed(connection):
        connection.setblocking(False)
        try:
            return connection.recv(1) == b""
        except OSError as error:
            return not isinstance(error, ssl.SSLWantReadError)

    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(patient.stall("mid-header")) for _ in range(5)]
        for connection in connections:
            with contextlib.suppress(OSError):  # it may be closed before all is sent, or after
                connection.sendall(b"Content-Length: 16777216\r\n\r\n" + bytes(15 * 2**20))
        until(lambda: any(map(is_closed, connections)), "one of them to be closed")
    assert patient.echo() == b"hello"


def test_a_stalled_connection_is_closed_at_the_deadline(tmp_path):
    with serving(tmp_path, 1) as server, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(server.stall(how)) for how in STALLS if how != "after the handshake"]
        assert [connection.recv(1) for connection in stalled] == [b""] * len(stalled)


@pytest.mark.parametrize("size", [0, 1, 70_000, 5 * 2**20])
def test_requests_of_any_size_follow_each_other_on_one_connection(patient, size):
    with patient.client() as client:
        for body in (b"a" * size, iter([b"b" * size, b"c"]), b"d"):
            client.request("POST", "/", body)
            expected = body if isinstance(body, bytes) else b"b" * size + b"c"
            assert client.getresponse().read() == expected


def test_plain_requests_and_others_follow_each_other_on_one_connection(patient):
    cases = [
        ("/plain?a=b", b"x", b"plain xa=b"),
        ("/plain", b"y" * 70_000, b"plain yyyyyyyyy"),
        ("/plain", b"declined", b"declined"),
        ("/plain", b"xy", b"plain xy"),
        ("/", b"other", b"other"),
        ("/plain", b"xy", b"plain xy"),
        ("/plain", iter([b"chunked"]), b"chunked"),
        ("/plain", b"z" * 2**21, b"z" * 2**21),
    ]
    with patient.client() as client:
        for path, body, expected in cases:
            client.request("POST", path, body)
            assert client.getresponse().read() == expected
        client.request("POST", "/plain", b"fails")
        failed = client.getresponse()
        assert (failed.status, list(json.load(failed))) == (500, ["Error"])


def test_idle_connections_after_plain_requests_keep_out_no_one(tmp_path):
    with serving(tmp_path, 3000) as server, contextlib.ExitStack() as stack:
        for _ in range(220):  # more than it takes
            client = stack.enter_context(server.client())
            client.request("POST", "/plain", b"x")
            answer = client.getresponse()
            assert answer.read().endswith(b"x")
            if answer.will_close:
                return
        pytest.fail("every connection was kept open")


def test_a_request_that_stalls_after_a_plain_one_is_still_answered(patient):
    with patient.client() as client:
        client.request("POST", "/plain", b"xy")
        client.getresponse().read()
        client.putrequest("POST", "/plain")
        client.putheader("Content-Length", "4")
        client.endheaders(b"ab")
        time.sleep(0.8)  # longer than a thread stays with the connection
        client.send(b"cd")
        assert client.getresponse().read() == b"plain abcd"


def test_no_answer_waits_for_a_delayed_acknowledgement(patient):
    with patient.client() as client:
        client.request("POST", "/nodelay", b"")
        assert client.getresponse().read() == b"1"


def test_it_knows_when_every_thread_is_busy(patient):
    """The requests end only once `stalled` has given a reason."""
    assert worker.stalled() is None
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(patient.client()) for _ in range(17)]
        for client in clients:
            client.request("POST", "/block", b"x")
        assert [client.getresponse().read() for client in clients] == [b"x"] * 17


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this kernel has no IPv6")
def test_a_bare_port_serves_both_families(patient):
    assert patient.echo(host="::1") == patient.echo(host="127.0.0.1") == b"hello"
