"""The keeper and the supervisor, with small programs in place of Kubernetes."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.local import layout, messages
from deploy.local.sandbox import port_forward, ports, runner

# Prints the number of a worker that ignores SIGTERM.
SERVER = ["sh", "-c", "(trap '' TERM; exec sleep 600) & echo $!; wait"]
OWNER = f"""
import time
from deploy.local import layout, runner
processes = runner.Runner(path=layout.search_path(), isolated=False)
processes.launch("server", {SERVER!r})
processes.wait("a worker", lambda: processes.log("server"), "server")
print(processes.state.directory, processes.log("server").strip(), flush=True)
time.sleep(600)
"""


@pytest.fixture
def processes(tmp_path):
    with contextlib.closing(
        runner.Runner(path=layout.search_path(), isolated=False, keep_logs=tmp_path)
    ) as made:
        yield made


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""
    except OSError:
        return False


def start_server(processes):
    processes.launch("server", SERVER)
    processes.wait("a worker", lambda: processes.log("server"), "server")
    return int(processes.log("server"))


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_ending_a_process_ends_its_workers_and_it_can_start_again(processes, how):
    worker = start_server(processes)
    getattr(processes, how)("server")
    processes.wait("the worker to end", lambda: not is_alive(worker))
    assert not processes.is_running("server")
    processes.start("server")
    assert processes.is_running("server")


def test_a_failed_start_shows_the_end_of_the_log(processes):
    processes.launch("broken", ["sh", "-c", "seq 100; echo no such flag >&2; exit 3"])
    with pytest.raises(messages.ClusterError, match=r"(?s)broken ended with status 3.*100\nno such flag"):
        processes.wait("it to serve", lambda: False, "broken")


def test_an_unknown_name_is_refused_with_the_known_ones(processes):
    start_server(processes)
    with pytest.raises(messages.ClusterError, match="no 'servr': it has server"):
        processes.kill("servr")


def test_closing_removes_the_state_and_keeps_the_logs(processes, tmp_path):
    worker = start_server(processes)
    processes.close()
    assert not processes.state.directory.exists()
    assert (tmp_path / processes.state.directory.name / "server.log").read_text() == f"{worker}\n"


def test_a_killed_owner_leaves_nothing_behind(processes):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER],
        cwd=layout.CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as owner:
        state, worker = owner.stdout.readline().split()
        owner.kill()
        assert owner.stderr.read() == ""  # The keeper holds this pipe until it is done.
    assert not Path(state).exists()
    processes.wait("the worker to end", lambda: not is_alive(worker))


def test_a_reserved_port_takes_a_server_but_no_second_reservation():
    with ports.reserve() as reservation, socket.socket() as rival:
        with pytest.raises(OSError, match="in use"):
            rival.bind(reservation.getsockname())
        with socket.create_server(reservation.getsockname()) as server:
            assert server.getsockname() == reservation.getsockname()


def test_a_forwarded_port_carries_an_answer_back_after_the_client_has_finished_sending():
    with socket.create_server(("127.0.0.1", 0)) as inside, socket.create_server(("127.0.0.1", 0)) as outside:
        port_forward.start(outside, inside.getsockname()[1])
        with socket.create_connection(outside.getsockname()) as client:
            client.sendall(b"ping")
            client.shutdown(socket.SHUT_WR)
            with inside.accept()[0] as served:
                served.sendall(served.recv(100, socket.MSG_WAITALL).upper())
            assert client.recv(100, socket.MSG_WAITALL) == b"PING"
        outside.shutdown(socket.SHUT_RDWR)
