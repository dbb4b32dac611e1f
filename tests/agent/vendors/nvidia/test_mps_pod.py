"""`gpuslice mps` as a process, with NVIDIA's real control daemon and the kernel's real mounts."""

import contextlib
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from agent.cgroup import cgroup_paths
from agent.vendors.nvidia import mps, mps_daemon, mps_files
from deploy import manifests
from deploy.local.components import charts
from tests.agent import helpers
from tests.agent.vendors.nvidia import real_mps
from tests.webhook import servers

CARD = helpers.CARD.uuid
as_root = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode,
    reason="needs root, with the right to mount",
)


@pytest.fixture
def directory():
    # pytest's own directories are too long for a socket's path.
    with tempfile.TemporaryDirectory() as made:
        pathlib.Path(made).chmod(0o755)
        yield pathlib.Path(made, "mps")


@pytest.fixture
def program(directory, monkeypatch):
    """Where the test's programs are, which any user may run."""
    monkeypatch.setenv("PATH", f"{directory.parent}{os.pathsep}{os.environ['PATH']}")
    return pathlib.Path(shutil.copy(real_mps.control(), directory.parent))


@contextlib.contextmanager
def pod(directory, *launcher):
    with subprocess.Popen([*launcher, *servers.GPUSLICE, "mps", f"--mps-dir={directory}"]) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def served(directory):
    """The daemon that a new agent gets for the card."""
    agent = mps.Mps(directory, lambda _: True, lambda *_: None)
    helpers.until(lambda: agent.step([helpers.CARD], []) or agent.covers(CARD))
    agent.stop()
    return mps_daemon.Daemon(directory / CARD, CARD)


@pytest.mark.long
@pytest.mark.usefixtures("program")
def test_the_real_daemon_outlasts_agents_is_restarted_and_ends_with_its_pod(directory):
    with pod(directory):
        first = served(directory)
        assert served(directory).identity == first.identity
        assert (first.answers(), first.has_clients()) == (True, False)
        os.kill(mps_daemon.pid_of(first.identity), signal.SIGKILL)
        helpers.until(lambda: not first.alive)
        second = served(directory)
        assert second.answers()
    assert not second.alive


@as_root
@pytest.mark.long
def test_with_the_charts_capabilities_the_real_daemon_runs_a_server_for_another_user(directory, program):
    rendered = charts.render(manifests.helm_environment(), "1.34.0", "--show-only=templates/mps.yaml")
    (spec,) = (item["spec"]["template"]["spec"] for item in rendered if item["kind"] == "DaemonSet")
    added = spec["containers"][0]["securityContext"]["capabilities"]["add"]
    bounding = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
    # The real server ends at once without a card.
    program.with_name("nvidia-cuda-mps-server").write_text("#!/bin/sh\nexec sleep 600\n")
    program.with_name("nvidia-cuda-mps-server").chmod(0o755)
    with pod(directory, "setpriv", "--no-new-privs", f"--bounding-set={bounding}"):
        daemon = served(directory)
        daemon.ask("start_server -uid 1000")
        server = pathlib.Path("/proc", daemon.ask("get_server_list"))
        helpers.until(lambda: (server / "comm").read_text() == "sleep\n")
        assert server.stat().st_uid == 1000
    helpers.until(lambda: not cgroup_paths.read(int(server.name), "cmdline"))


def test_an_idle_pod_loads_no_heavy_library_and_a_second_one_waits(directory, capfd):
    script = "import sys; from cli import main; main.main(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", script, "mps", f"--mps-dir={directory}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            helpers.until(lambda: mps_files.pod_runs(directory))
            with pod(directory):
                helpers.until(lambda: "another MPS pod" in capfd.readouterr().err)
        finally:
            first.terminate()
        loaded = set(first.stdout.read().split())
    assert "agent.vendors.nvidia.mps_service" in loaded
    assert not {"cryptography", "flask", "grpc", "kubernetes", "numpy", "pynvml", "yaml"} & loaded
    assert (first.returncode, mps_files.pod_runs(directory)) == (0, False)


@as_root
def test_shm_has_its_size_and_keeps_its_files_when_it_is_mounted_again(directory):
    script = """
        set -e
        show() { echo $(($(stat -f -c '%b * %S' "$0/shm") >> 20)) $(stat -c %a "$0/shm") $(ls "$0/shm"); }
        "$@" 4Mi; head -c 3M /dev/zero > "$0/shm/kept"; show
        "$@" 1Mi; show
        "$@" 8Mi; show
    """
    command = ["unshare", "--mount", "sh", "-c", script, directory, *mount_command(directory)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["4 1777 kept", "4 1777 kept", "8 1777 kept"], result.stderr
    assert "keeps its size" in json.loads(result.stderr)["message"]


@as_root
def test_shm_is_not_mounted_over_the_directory_that_an_agents_own_daemon_uses(directory):
    (directory / CARD / "pipe").mkdir(parents=True)
    command = ["unshare", "--mount", *mount_command(directory), "1Mi"]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as daemon:
        born = pathlib.Path(f"/proc/{daemon.pid}/stat").read_text().split()[21]
        (directory / CARD / "process").write_text(f"{daemon.pid} {born}")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as mounting:
            try:
                assert "an older agent" in mounting.stderr.readline()
                assert str(directory) not in pathlib.Path(f"/proc/{mounting.pid}/mounts").read_text()
            finally:
                daemon.stdin.close()
    assert mounting.returncode == 0


def mount_command(directory):
    return [*servers.GPUSLICE, "mps", f"--mps-dir={directory}", "--mount-shm"]
