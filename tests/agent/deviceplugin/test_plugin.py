"""The plugin over real gRPC, driven by the stand-in's device manager as a kubelet before 1.34."""

import contextlib
import pathlib
import socket
import tempfile

import pytest

from agent.deviceplugin import allocate, plugin
from agent.model import cards
from agent.node import kubelet, kubelet_api
from deploy.local.standin import devices
from gpuslice.api import names
from tests import fake_api
from tests.agent import helpers

PATIENCE_SECONDS = 300  # only to end a test that hangs


class Node:
    def __init__(self, root):
        self.paths = kubelet.Paths(root)
        self.pods = helpers.Watched()
        self.api = self.pods.api
        self.timeouts = allocate.Timeouts(for_watch=0, in_all=PATIENCE_SECONDS)
        self.running = contextlib.ExitStack()
        self.plugin = None
        self.restart_kubelet()

    def restart_kubelet(self):
        self.running.close()
        self.kubelet = self.running.enter_context(devices.Manager(self.paths, lists_inactive=True).serving())
        if self.plugin:
            self._register()

    def restart_agent(self):
        if self.plugin:
            self.plugin.stop()
            helpers.until(lambda: not self.kubelet.counts()[names.SLOT][1])
        self.pods.restart()
        cache = self.pods.cache
        self.plugin = plugin.Plugin(
            self.paths,
            lambda: allocate.Allocator(
                kubelet.Kubelet(self.paths), cache, lambda: cards.Reading((helpers.CARD,)), self.timeouts
            ),
        )
        self._register()

    def _register(self):
        def registered():
            self.plugin.keep_registered()
            return not self.plugin.not_ready() and self.kubelet.counts().get(names.SLOT) == (4096, 4096)

        helpers.until(registered)

    def run(self, pod):
        """Admits and starts the pod, and gives the memory of each GPU container."""
        self.kubelet.admit(pod)
        return {
            name: int(self.kubelet.start(pod.metadata.uid, name)[names.MEMORY_VARIABLE])
            for name in pod.gpu_containers
        }

    def reject(self, pod):
        """Lists the pod as the kubelet does after a rejection of its own, which the agent never hears of."""
        self.kubelet._listed[pod.metadata.uid] = pod


@pytest.fixture
def node(monkeypatch, watches):
    for caller in (kubelet, devices):
        monkeypatch.setattr(caller, "_CALL_SECONDS", PATIENCE_SECONDS)
    with tempfile.TemporaryDirectory() as root:  # pytest's own directories are too long for a socket
        made = Node(pathlib.Path(root))
        with made.running:
            made.restart_agent()
            yield made
            made.plugin.stop()


def test_a_burst_is_served_from_the_watch_alone(node):
    burst = [node.pods.put(helpers.pod(f"p{n}", main=n + 1)) for n in range(20)]
    assert [node.run(pod)["main"] for pod in reversed(burst)] == list(range(20, 0, -1))
    assert len(node.api.sent("list")) == 0


def test_a_container_gets_its_card_memory_and_core(node):
    pod = node.pods.put(helpers.pod("p", main=[helpers.share(300, 30)]))
    node.kubelet.admit(pod)
    assert node.kubelet.start(pod.metadata.uid, "main") == {
        "NVIDIA_VISIBLE_DEVICES": "GPU-a",
        "GPUSLICE_CARDS": "GPU-a",
        "GPUSLICE_MEMORY_MIB": "300",
        "GPUSLICE_CORE": "30",
        "GPUSLICE_MEMORY_FRACTION": "0.0366",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_CLIENT_MEM_FRACTION": "",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.0366",
    }


def test_containers_that_share_an_id_restart_after_the_agent_and_the_kubelet_did(node):
    sizes = {"init": 1, "side": 2, "init2": 3, "a": 4, "b": 5}
    pod = node.pods.put(helpers.pod("p", **sizes))
    assert node.run(pod) == sizes
    ids = {entry.container: entry.device_ids for entry in kubelet.Kubelet(node.paths).entries()}
    assert ids["init"] == ids["side"]
    node.restart_agent()
    node.restart_kubelet()
    assert node.run(pod) == sizes
    assert node.run(node.pods.put(helpers.pod("next", main=6))) == {"main": 6}


def test_no_socket_is_made_while_the_kubelet_has_yet_to_empty_the_directory(node):
    node.running.close()
    node.plugin.stop()
    node.paths.registration.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(node.paths.registration))
    waiting = plugin.Plugin(node.paths, lambda: pytest.fail("it began to serve"))
    waiting.keep_registered()
    assert "nothing listens at" in waiting.not_ready()


def test_a_new_agent_carries_on_between_two_containers(node):
    pod = node.pods.put(helpers.pod("p", init=1, main=2))
    allocate = node.kubelet._allocate

    def after_restart(*args):
        node.restart_agent()
        return allocate(*args)

    node.kubelet._allocate = after_restart
    assert node.run(pod) == {"init": 1, "main": 2}


def test_an_answer_that_the_kubelet_did_not_save_is_given_again(node):
    pod = node.pods.put(helpers.pod("p", a=1, b=2))
    node.run(pod)
    node.paths.checkpoint.unlink()
    node.restart_kubelet()
    assert node.run(pod) == {"a": 1, "b": 2}


def test_a_rejection_is_awaited_and_not_guessed_at(node):
    node.timeouts = allocate.Timeouts(0, PATIENCE_SECONDS, PATIENCE_SECONDS)
    node.restart_agent()
    rejected = node.pods.put(helpers.pod("rejected", main=1))
    node.reject(rejected)
    node.api.before = lambda request: (
        request.verb == "list" and len(node.api.sent("list")) == 3 and node.pods.finish(rejected)
    )
    assert node.run(node.pods.put(helpers.pod("p", main=2))) == {"main": 2}
    assert len(node.api.sent("list")) == 3


def test_lasting_ambiguity_fails_with_both_names(node):
    node.timeouts = allocate.Timeouts(0, 0, 0)
    node.restart_agent()
    node.reject(node.pods.put(helpers.pod("a")))
    with pytest.raises(devices.DeviceError, match="default/a and default/b all wait for a card"):
        node.run(node.pods.put(helpers.pod("b")))


def test_a_pod_refused_here_does_not_hold_up_the_next(node):
    with pytest.raises(devices.DeviceError, match=r"gpuslice: container 'main' gets no card: .* 5000Mi"):
        node.run(node.pods.put(helpers.pod("greedy", main=5000)))
    assert node.run(node.pods.put(helpers.pod("p", main=2))) == {"main": 2}


def test_a_stale_watch_does_not_serve_the_placement_of_a_namesake(node):
    old = node.pods.put(helpers.pod("p", main=1))
    node.api.watching = False
    node.pods.remove(old)
    assert node.run(node.pods.put(helpers.pod("p", main=2))) == {"main": 2}


def test_room_is_found_when_the_watch_missed_a_pod_leaving(node):
    first = node.pods.put(helpers.pod("first", main=4096))
    node.run(first)
    pod = node.pods.put(helpers.pod("p", main=4096))
    node.api.watching = False
    node.pods.remove(first)
    assert node.run(pod) == {"main": 4096}


def test_a_pod_that_the_watch_missed_still_counts(node):
    node.api.watching = False
    node.run(node.pods.put(helpers.pod("first", main=4096)))
    node.api.watching = True
    with pytest.raises(devices.DeviceError, match="default/first"):
        node.run(node.pods.put(helpers.pod("p")))


@pytest.mark.parametrize("fate", ["deleted", "terminating", "failed", "never seen"])
def test_a_departed_pod_is_admitted_without_a_card_and_cannot_start(node, fate):
    node.run(node.pods.put(helpers.pod("successor", main=4096)))
    pod = helpers.pod("p", "Failed" if fate == "failed" else "Pending", a=2048, b=2048)
    pod.metadata.deletion_timestamp = "2030-01-01T00:00:00Z" if fate == "terminating" else None
    if fate != "never seen":
        node.pods.put(pod)
    if fate == "deleted":
        node.pods.remove(pod)
    node.kubelet.admit(pod)
    answers = [
        kubelet_api.ContainerAllocateResponse.FromString(saved.answer)
        for saved in kubelet.saved_entries(node.paths)[1:]
    ]
    assert [dict(answer.envs) for answer in answers] == [{names.VISIBLE_DEVICES: "void"}] * 2
    with pytest.raises(devices.DeviceError, match="got no card"):
        node.kubelet.start(pod.metadata.uid, "a")


def test_a_deleted_pod_cannot_start_on_the_share_of_its_namesake(node):
    old = node.pods.put(helpers.pod("p", main=4096))
    node.pods.remove(old)
    new = node.pods.put(helpers.pod("p", main=4000))
    with pytest.raises(devices.DeviceError, match=r"PreStartContainer failed.*holds the share of"):
        node.run(old)
    node.kubelet.release(old.metadata.uid, deleted=True)
    assert node.run(new) == {"main": 4000}


def test_a_short_outage_of_the_api_fails_no_pod(node):
    pod = node.pods.put(helpers.pod("p"))
    node.api.fail(fake_api.CUT, times=4)
    assert node.run(pod) == {"main": 100}
    assert len(node.api.requests) > 4


def test_two_slots_are_refused(node):
    pod = helpers.pod("p")
    pod.spec.containers[0].resources.limits[names.SLOT] = "2"
    with pytest.raises(devices.DeviceError, match=r"asks for 2 of gpuslice\.io/slot, which must be 1"):
        node.run(node.pods.put(pod))


def test_an_unreadable_checkpoint_stops_a_start(node):
    pod = node.pods.put(helpers.pod("p"))
    node.run(pod)
    node.paths.checkpoint.write_text("{")
    with pytest.raises(devices.DeviceError, match="cannot read the kubelet's checkpoint"):
        node.kubelet.start(pod.metadata.uid, "main")


def test_a_container_of_a_deleted_pod_does_not_start(node):
    pod = node.pods.put(helpers.pod("p"))
    node.kubelet.admit(pod)
    node.pods.remove(pod)
    with pytest.raises(devices.DeviceError, match="has been deleted"):
        node.kubelet.start(pod.metadata.uid, "main")
