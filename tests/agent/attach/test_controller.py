"""The agent's steps for attach pods, on a fake API server and a container in memory."""

import contextlib
import types

import msgspec
import pytest

from agent.attach import controller
from agent.controllers import container_usage
from agent.model import allocations, cards, devices
from agent.node import pod_cache
from agent.prepare import capacity_check
from agent.vendors.nvidia import card_devices
from agent.vendors.simulated import simulated_devices
from gpuslice.api import attachments, names, records, usage_reports
from gpuslice.k8s import kube
from tests import fake_api
from tests.agent import helpers

CARD = devices.Device("nvidia0", 10, 229)
USER = records.User(7, "python")
PODS = "/api/v1/pods"


class Killed(BaseException):
    pass


class Node:
    """It plays the cache of the pods and the container. Each write checks what must always hold."""

    listed = True

    def __init__(self):
        target = msgspec.to_builtins(helpers.pod("notebook", "Running", main=None))
        target["metadata"]["annotations"] = {names.ATTACHABLE: "true"}
        target["spec"]["containers"][0]["env"] = [{"name": names.VISIBLE_DEVICES, "value": "none"}]
        status = {"name": "main", "containerID": "containerd://one", "state": {"running": {}}}
        target["status"]["containerStatuses"] = [status]
        self.target = msgspec.convert(target, pod_cache.Pod)
        self.api, self.entries, self.events = fake_api.Server(), [], []
        self.granted, self.open, self.fault, self.writes_left = False, False, None, None
        self.client, request = self.api.client, self.api.client.request

        def write(*args):  # not a hook of the server, since it is the agent's thread that is killed
            try:
                return request(*args)
            finally:
                self._write()

        self.client.request = write
        self.restart()

    def restart(self):
        reading = cards.Reading((helpers.CARD,))
        machine = (self, simulated_devices.SimulatedDevices(types.SimpleNamespace(read=lambda: reading)))
        self.agent = controller.Reconciler(
            self.client, self, lambda: self.entries, lambda: reading, usage_reports.Usage, self, machine
        )

    def attach(self, mib=1000, *, admitted=True):
        plain = msgspec.to_builtins(helpers.pod(f"holder-{len(self.entries)}", holder=mib))
        intent = records.Intent({}, attach=records.Attachment("notebook", self.target.metadata.uid, "main"))
        plain["metadata"]["annotations"][names.INTENT] = records.encode(intent)
        plain["metadata"]["labels"] = {names.HOLDER: self.target.metadata.uid}
        self.api.put(PODS, plain)
        attach_pod = msgspec.convert(plain, pod_cache.Pod)
        self.entries += helpers.served(attach_pod) if admitted else []
        return attach_pod

    @property
    def attach_pods(self):
        return {pod["metadata"]["uid"]: msgspec.convert(pod, pod_cache.Pod) for pod in self.api.items(PODS)}

    def state_of(self, attach_pod):
        return attachments.state_of(self.attach_pods[attach_pod.metadata.uid])

    def detach(self, attach_pod, request):
        annotations = {names.DETACH: request}
        self.api.patch(kube.pod_path(attach_pod.metadata), {"metadata": {"annotations": annotations}})

    def settle(self):
        for _ in range(8):
            self.agent.step()

    def _write(self):
        assert any(pod.in_use for pod in self.attach_pods.values()) or not (self.granted or self.open)
        if self.writes_left is not None:
            self.writes_left -= 1
            if not self.writes_left:
                raise Killed

    def live(self):
        return [msgspec.convert(msgspec.to_builtins(self.target), pod_cache.Pod), *self.attach_pods.values()]

    def warn(self, pod, reason, message):
        self.events.append((pod.metadata.name, reason))

    def find(self, container_id, pod_uid):
        return self

    def match(self, wanted, unwanted):
        if self.fault and (wanted or self.fault == "all"):
            raise devices.DeviceError(self.fault)
        self.granted = CARD in wanted or (self.granted and CARD not in unwanted)
        self._write()

    def users(self, which, also):
        return [USER] * self.open

    def end(self, which, also):
        assert not self.granted, "a process that is ended first could be followed by another"
        self.open = False
        self._write()


@pytest.mark.parametrize("writes", range(1, 20))
def test_an_agent_that_is_killed_after_any_write_leaves_the_next_enough(writes):
    node = Node()
    attach_pod = node.attach()

    def settle():
        with contextlib.suppress(Killed):
            node.settle()
        node.restart()
        with contextlib.suppress(Killed):
            node.settle()
        node.settle()

    node.writes_left = writes if writes < 8 else None
    settle()
    assert (node.granted, node.state_of(attach_pod).devices) == (True, ("/dev/nvidia0",))
    node.open, node.writes_left = True, writes - 7 if writes >= 8 else None
    node.detach(attach_pod, "force 1")
    settle()
    assert (node.granted, node.open, node.attach_pods) == (False, False, {})


def test_nothing_is_granted_before_the_kubelet_has_admitted_the_attach_pod():
    node = Node()
    attach_pod = node.attach(admitted=False)
    node.settle()
    assert (node.granted, node.attach_pods[attach_pod.metadata.uid].in_use) == (False, False)


def test_an_expired_attach_pod_keeps_its_share_until_the_card_is_closed():
    node = Node()
    attach_pod = node.attach(4000)
    node.settle()
    node.open = True
    node.api.patch(kube.pod_path(attach_pod.metadata), {"status": {"phase": "Failed"}})
    node.settle()
    assert (node.granted, node.state_of(attach_pod).users) == (False, (USER,))
    assert node.events == [("notebook", "CardStillOpen")]
    with pytest.raises(allocations.Refusal, match=r"other pods \(default.holder-0\) already hold"):
        capacity_check.grant(
            helpers.pod("next", main=100), "main", cards=[helpers.CARD], pods=node.live(), entries=[]
        )
    node.open = False
    node.settle()
    assert node.attach_pods == {}


def test_the_card_stays_while_another_attach_pod_has_it_and_both_count_under_the_target():
    node = Node()
    first, _ = node.attach(1000), node.attach(500)
    node.settle()
    (tenant,) = container_usage.tenants(node.live(), node.entries)
    assert (tenant.pod.key, tenant.container_id, tenant.grant.shares) == (
        "default/notebook",
        "one",
        (helpers.share(1500),),
    )
    node.client.delete_pod(first.metadata)
    node.settle()
    assert (node.granted, len(node.attach_pods)) == (True, 1)


@pytest.mark.parametrize("restarted", [False, True])
def test_an_attach_pod_that_vanishes_takes_its_card_along(restarted):
    node = Node()
    attach_pod = node.attach()
    node.settle()
    node.api.remove(kube.pod_path(attach_pod.metadata))
    if restarted:
        node.restart()
    node.settle()
    assert not node.granted


def test_a_failure_is_told_once_and_mended_when_it_can_be():
    node = Node()
    attach_pod, node.fault = node.attach(), "its /dev is nodev"
    node.settle()
    assert (node.state_of(attach_pod).problem, len(node.events)) == ("its /dev is nodev", 1)
    node.fault = None
    node.settle()
    assert node.state_of(attach_pod).state == "attached"


def test_an_attachment_that_fails_can_still_be_detached():
    node = Node()
    attach_pod = node.attach()
    node.settle()
    node.fault = "nvidia-uvm is gone"
    node.detach(attach_pod, "1")
    node.settle()
    assert (node.granted, node.attach_pods) == (False, {})


def test_a_sweep_that_fails_is_tried_again():
    node = Node()
    node.granted, node.fault = True, "all"
    node.settle()
    node.fault = None
    node.settle()
    assert not node.granted


@pytest.mark.parametrize("change", ["annotation", "variable"])
def test_a_pod_that_was_never_attachable_keeps_the_cards_that_it_has(change):
    node = Node()
    node.granted = True
    if change == "annotation":
        node.target.metadata.annotations[names.ATTACHABLE] = "false"
    else:
        node.target.spec.containers[0].env[0].value = "all"
    node.settle()
    assert node.granted


def test_the_container_is_on_record_before_it_is_granted_anything():
    node = Node()
    attach_pod = node.attach()
    while not node.granted:
        assert node.state_of(attach_pod).state == ""
        noted = node.state_of(attach_pod).container_id
        node.agent.step()
    assert noted == "one"


def test_force_kills_nothing_on_a_kept_card_whose_use_is_unknown():
    node = Node()
    first, _ = node.attach(), node.attach()
    node.settle()
    node.open = True
    node.detach(first, "force 1")
    node.settle()
    assert (node.open, len(node.attach_pods)) == (True, 1)


def test_a_card_that_has_failed_is_known_by_where_it_was_put():
    def lost(uuid):
        raise cards.CardsError("GPU is lost")

    real = card_devices.NvidiaDevices(lost)
    real.recall({"GPU-a": "/dev/nvidia5"})
    assert real.of("GPU-a") == ("nvidia5", 195, 5)


def test_a_real_card_is_its_minor_number_and_needs_the_shared_devices(tmp_path):
    drivers = tmp_path / "devices"
    drivers.write_text("Character devices:\n195 nvidia\n510 nvidia-uvm\n\nBlock devices:\n  8 sd\n")
    real = card_devices.NvidiaDevices({"GPU-a": 3}.get, drivers)
    assert [real.of("GPU-a"), *real.shared()] == [
        ("nvidia3", 195, 3),
        ("nvidiactl", 195, 255),
        ("nvidia-uvm", 510, 0),
        ("nvidia-uvm-tools", 510, 1),
    ]
    drivers.write_text("Character devices:\n195 nvidia\n")
    with pytest.raises(devices.DeviceError, match="load it on the node"):
        real.shared()
