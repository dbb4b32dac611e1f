"""The command starts quickly, and says plainly why a server cannot start."""

import importlib.metadata
import socket
import subprocess
import sys

import pytest

from certs import authority
from tests.certs import mounts
from tests.webhook import servers


def run(*arguments) -> subprocess.CompletedProcess:
    command = [*servers.GPUSLICE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_version():
    assert run("--version").stdout == f"gpuslice {importlib.metadata.version('gpuslice')}\n"


def test_help_loads_no_heavy_library():
    script = "import sys; from cli import main; main.main(['-h'], standalone_mode=False); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert {"explain", "webhook"} <= words
    assert not {"cryptography", "flask", "grpc", "kubernetes", "numpy", "pynvml", "yaml"} & words


@pytest.mark.parametrize(("size", "words"), [("lots", "is not a quantity"), ("0", "is under 1Mi")])
def test_a_bad_size_of_shm_is_a_usage_error(tmp_path, size, words):
    result = run("mps", "--mps-dir", tmp_path, "--mount-shm", size)
    assert result.returncode == 2
    assert f"--mount-shm: '{size}' {words}" in result.stderr


@pytest.fixture
def options(tmp_path):
    mounts.write(tmp_path / "tls", authority.issue(authority.create_authority("test"), ["127.0.0.1"]))
    with servers.absent_cluster(tmp_path) as kubeconfig:
        yield ["--listen", "127.0.0.1:0", "--tls-dir", tmp_path / "tls", "--kubeconfig", kubeconfig]


@pytest.mark.parametrize("option", ["--tls-dir", "--kubeconfig", "--listen", "--health-listen"])
def test_a_webhook_that_cannot_start_says_why_in_one_line(tmp_path, options, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        value = f"127.0.0.1:{taken.getsockname()[1]}" if "listen" in option else tmp_path / "absent"
        result = run("webhook", *options, "--health-listen", "127.0.0.1:0", option, value)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert str(value) in result.stderr


def test_a_bad_address_is_a_usage_error():
    result = run("webhook", "--listen", "everywhere")
    assert result.returncode == 2
    assert "HOST:PORT" in result.stderr


def test_the_webhook_is_not_ready_without_its_policies_and_stops_cleanly(tmp_path, options):
    (port,) = servers.free_ports(1)
    command = [*servers.GPUSLICE, "webhook", *options, "--namespace", "cards"]
    with servers.running(command, health_port=port, log=tmp_path / "log") as process:
        assert servers.get(port, "/readyz") == (
            503,
            "the policies in namespace cards have not been read yet\n",
        )
    assert process.returncode == 0
