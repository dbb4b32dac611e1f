"""What the agent says when it cannot run."""

import fcntl
import threading

import pytest

from agent import main
from agent.node import kubelet, rpc
from tests.agent import helpers


def test_a_missing_pod_resources_socket_is_named_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "_SOCKET_SECONDS", 0)
    with pytest.raises(main.StartError, match=r"pod-resources/kubelet\.sock is missing; set --kubelet-dir"):
        main._require_sockets(kubelet.Paths(tmp_path), threading.Event())


def test_a_socket_path_that_is_too_long_is_named(tmp_path):
    with pytest.raises(rpc.RpcError, match="use a shorter --kubelet-dir"):
        rpc.Server(tmp_path / ("x" * 120), "service", {})


def test_a_second_agent_waits_for_the_first(tmp_path, caplog):
    serving = threading.Event()

    def second():
        with main._sole_agent(tmp_path, threading.Event()):
            serving.set()

    with (tmp_path / "agent.lock").open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        threading.Thread(target=second, daemon=True).start()
        helpers.until(lambda: "another agent holds" in caplog.text)
        assert not serving.is_set()
    helpers.until(serving.is_set)
