"""Installed away from the checkout, from a wheel and from a git URL, every command runs."""

import contextlib
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

from certs import authority
from tests.certs import mounts
from tests.webhook import helpers, servers

pytestmark = pytest.mark.long

CHECKOUT = pathlib.Path(__file__).parents[1]
# The first four could lead back to the checkout. The last would make every start compile its imports.
UNSET = ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}


def run(*command, cwd: pathlib.Path, stdin: str = "") -> str:
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def outside():
    # Not pytest's directory, whose long name would overflow the 108 bytes of a Unix socket's path.
    with tempfile.TemporaryDirectory(prefix="gpuslice-") as directory:
        yield pathlib.Path(directory)


@pytest.fixture(scope="module")
def repository(outside):
    """The working tree, without ignored files, as a git repository of its own."""
    copy = outside / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message", "Copy"]):
        run(*git, *step, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(outside):
    """One for both ways of installing, so that the dependencies are fetched once."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=outside)
    return outside / "venv"


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, outside, repository, environment):
    """The `bin` directory of an installation."""
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin" / "python")
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", repository, cwd=outside)
        (source,) = (outside / "dist").glob("gpuslice-*.whl")
    else:
        source = f"git+{repository.as_uri()}"
    run(*pip, "install", "--no-compile", source, cwd=outside)
    yield environment / "bin"
    run(*pip, "uninstall", "--yes", "gpuslice", cwd=outside)


@pytest.mark.parametrize("program", ["gpuslice", "kubectl-gpuslice"])
def test_explain(programs, outside, program):
    manifest = json.dumps(helpers.pod(helpers.container(memory="300Mi", core=20)))
    admitted = json.loads(run(programs / program, "explain", "-", "-o", "json", cwd=outside, stdin=manifest))
    assert helpers.intent_of(admitted).containers == {"app": (helpers.mib(300, 20),)}


@pytest.fixture
def server_options(outside):
    """A directory with what the servers need to start, and the options of each."""
    with contextlib.ExitStack() as stack:
        home = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(dir=outside)))
        mounts.write(home / "tls", authority.issue(authority.create_authority("test"), ["127.0.0.1"]))
        (home / "cards.yaml").write_text("cards: [{model: NVIDIA A10, memory: 24Gi}]")
        for service in ("device-plugins", "pod-resources"):
            (home / service).mkdir()
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(str(home / service / "kubelet.sock"))
        cluster = ["--kubeconfig", stack.enter_context(servers.absent_cluster(home))]
        node = ["--node", "node-1", "--kubelet-dir", home, "--state-dir", home / "state"]
        options = {
            "webhook": [*cluster, "--listen", "127.0.0.1:0", "--tls-dir", "tls"],
            "extender": [*cluster, "--listen", "127.0.0.1:0"],
            "agent": [*cluster, *node, "--cards", "cards.yaml"],
        }
        yield home, options


@pytest.mark.parametrize("server", ["webhook", "extender", "agent"])
def test_server_starts(programs, server_options, server):
    home, options = server_options
    (port,) = servers.free_ports(1)
    command, log = [programs / "gpuslice", server, *options[server]], home / "log"
    with servers.running(command, health_port=port, log=log, cwd=home, env=ENVIRONMENT) as process:
        assert servers.get(port, "/healthz") == (200, "ok\n")
        assert servers.get(port, "/readyz")[0] == 503, "there is no cluster to be ready for"
    assert process.returncode == 0, log.read_text()
    assert "Traceback" not in log.read_text()
