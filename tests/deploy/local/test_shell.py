import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.local import layout, shell

WITH_A_RUNNING_POD = """
kubectl run box --image=local/box:1 >&2 && kubectl wait --for=condition=Ready pod/box --timeout=120s >&2
echo "$KUBECONFIG"
sleep 600
"""


def processes_of(state):
    """Every process that works in the state directory, or lives in the cluster's cgroups."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if state.name in (process / "cgroup").read_text() + str((process / "cwd").readlink()):
                found.append((process / "comm").read_text().strip())
        except OSError:
            continue
    return found


@pytest.mark.parametrize(("command", "status"), [("true", 0), ("exit 7", 7), ("kill -TERM $$", 143)])
def test_the_status_is_the_commands(command, status):
    assert shell.run(command, os.environ) == status


def test_make_hands_over_the_command_verbatim(tmp_path):
    command = """echo "$HOME" '$(id)' $$ `date` \\n # 100%;\nexit ${X:-1}"""
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf %s "$5"\n')
    python.chmod(0o755)
    make = ["make", "-f", layout.CHECKOUT / "Makefile", "--old-file=.venv/.has-cluster", "shell"]
    plain = {"PATH": os.environ["PATH"]}  # Not that of a `make test` around us.
    result = subprocess.run(
        [*make, f"CMD={command}"], cwd=tmp_path, env=plain, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == (command, "")


@pytest.mark.cluster
def test_ctrl_c_leaves_nothing_behind():
    with subprocess.Popen(
        [sys.executable, "-m", "deploy.local", "shell", "--bare", WITH_A_RUNNING_POD],
        cwd=layout.CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,  # as under `2>&1 | tee`, where /dev/stderr is a link to a pipe
        text=True,
        start_new_session=True,
    ) as owner:
        try:
            kubeconfig = owner.stdout.readline().strip()
            assert kubeconfig, "the cluster did not start"
            state = Path(kubeconfig).parent
            assert "kube-apiserver" in processes_of(state)
        finally:
            os.killpg(owner.pid, signal.SIGINT)
            print(owner.communicate()[1])
    assert owner.returncode == 128 + signal.SIGINT
    assert processes_of(state) == []
    assert not state.exists()
    assert state.name not in Path("/proc/self/mountinfo").read_text()
    assert [group for group, _, _ in os.walk("/sys/fs/cgroup") if state.name in group] == []
