"""What can be checked of `make test-vm` without a guest."""

import socket
import subprocess

import pytest

from deploy.local import messages
from deploy.vm import checks, guest

ID = "ab" * 32


@pytest.fixture
def shell():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(["sh"], stdin=theirs, stdout=theirs, stderr=theirs)
    with process, ours:
        yield guest.Shell(ours)


def test_a_script_gives_its_output_and_cannot_read_the_next(shell):
    assert shell.run("cat; printf 'no newline'") == "no newline"
    assert shell.run("seq 100000").split() == [str(n) for n in range(1, 100001)]


def test_the_first_failure_ends_a_script_but_not_the_shell(shell):
    with pytest.raises(messages.ClusterError, match=r"failed:\nwhy\Z"):
        shell.run("echo why >&2\nfalse\necho later")
    assert shell.run("echo next") == "next"


def test_a_guest_that_stops_is_an_error(shell):
    with pytest.raises(messages.ClusterError, match="did not answer"):
        shell.run("kill $$")


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (
            f"0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_a.slice/cri-containerd-{ID}.scope",
            True,
        ),
        (f"0::/kubepods/burstable/pod1-a/{ID}", False),
        (f"0::/system.slice/cri-containerd-{ID}.scope", False),
        ("0::", False),
    ],
)
def test_only_a_scope_in_a_pods_slice_shows_the_systemd_driver(group, expected):
    assert checks.is_container_scope(group) is expected


def test_a_claim_that_does_not_hold_is_an_error(capsys):
    with pytest.raises(messages.ClusterError, match="that it is v2: found 'tmpfs', and not 'cgroup2fs'"):
        checks.expect("it is v2", "tmpfs", "cgroup2fs")
    assert capsys.readouterr().out == ""
