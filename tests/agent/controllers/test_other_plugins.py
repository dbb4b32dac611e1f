"""Cards that another device plugin serves."""

import json

import pytest

from agent.controllers import other_plugins
from agent.model import allocations, cards
from agent.node import kubelet
from agent.prepare import capacity_check
from gpuslice.api import names, objects
from tests import fake_api
from tests.agent import helpers

READING = cards.Reading((helpers.CARD, helpers.OTHER_CARD))
GPU = "nvidia.com/gpu.shared"


class Node:
    def __init__(self, root):
        self.paths = kubelet.Paths(root)
        self.paths.plugins.mkdir()
        self.node = objects.Node(objects.Metadata("node"))
        self.now, self.unfinished = 0, set()
        self.restart_agent()

    def restart_agent(self):
        memory = self.paths.root / "rivals.json"
        self.others = other_plugins.OtherPlugins(
            self.paths, memory, lambda: self.node, lambda: self.unfinished, lambda: self.now
        )

    def save(self, ids, held=()):
        entry = {"PodUID": "theirs", "ContainerName": "c", "ResourceName": GPU, "AllocResp": ""}
        data = {
            "PodDeviceEntries": [{**entry, "DeviceIDs": {"0": held}}] if held else None,
            "RegisteredDevices": {names.SLOT: ["slot-0"], GPU: ids, "example.com/nic": ["eth0"]},
        }
        self.paths.checkpoint.write_text(json.dumps({"Data": data}))
        self.node.status.allocatable[GPU] = str(len(ids or ()))

    def offered(self, later=0):
        self.now += later
        return [card.uuid for card in self.others.withhold(READING).offered]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("ids", [["GPU-a"], ["GPU-a::0", "GPU-a::1"]])
def test_a_served_card_is_left_out_with_the_way_to_hand_it_over(node, ids):
    assert node.offered() == ["GPU-a", "GPU-b"]
    node.save(ids)
    assert node.offered() == node.offered(later=9000) == ["GPU-b"]
    (card,) = node.others.withhold(READING).left_out
    assert GPU in card.reason
    assert "nvidia.com/gpu.deploy.device-plugin=false" in card.reason


@pytest.mark.parametrize("emptied", [[], None])
def test_a_restart_of_the_kubelet_and_the_agent_does_not_free_the_card(node, emptied):
    node.save(["GPU-a"])
    node.offered()
    node.save(emptied)
    assert node.offered(later=10) == ["GPU-b"]
    node.restart_agent()
    assert node.offered(later=other_plugins.GRACE_SECONDS - 1) == ["GPU-b"]
    assert node.offered(later=1) == ["GPU-a", "GPU-b"]
    node.restart_agent()
    assert node.offered() == ["GPU-a", "GPU-b"]


def test_a_stale_checkpoint_keeps_a_card_only_while_its_pod_lives(node):
    node.save(["GPU-a", "GPU-b"], held=["GPU-a"])
    node.node.status.allocatable[GPU] = "0"
    node.unfinished = {"theirs"}
    assert node.offered() == []
    assert node.offered(later=other_plugins.GRACE_SECONDS) == ["GPU-b"]
    node.unfinished = None
    assert node.offered() == ["GPU-b"]
    node.unfinished = set()
    assert node.offered() == ["GPU-a", "GPU-b"]


def test_an_unreadable_checkpoint_frees_nothing(node):
    node.save(["GPU-a"])
    node.offered()
    node.paths.checkpoint.write_text("{")
    assert node.offered(later=9000) == ["GPU-b"]


def test_a_pod_bound_just_before_is_refused_unless_it_holds_the_card_already(node):
    node.save(["GPU-a"])
    now, pod = node.others.withhold(READING), helpers.pod("p", one=1, two=2)

    def grant(entries):
        return capacity_check.grant(
            pod, "two", cards=now.cards, pods=[pod], entries=entries, left_out=now.left_out
        )

    with pytest.raises(allocations.Refusal, match=f"GPU-a is not offered.*{GPU}"):
        grant([])
    assert grant(helpers.served(pod, "one")).shares == (helpers.share(2),)


def test_no_card_is_offered_while_the_operators_plugin_is_on_its_way(node):
    node.node.metadata.labels = {"nvidia.com/gpu.deploy.device-plugin": "true"}
    assert node.offered() == []
    node.node.metadata.labels = {"nvidia.com/gpu.deploy.device-plugin": "false"}
    assert node.offered() == ["GPU-a", "GPU-b"]


def test_no_card_is_offered_beside_a_plugin_whose_ids_name_no_card(node):
    node.save(["nvidia0"])
    assert node.offered() == []


def test_a_node_takes_no_pod_and_loses_no_card_until_the_api_says_if_the_operator_has_a_plugin(watches):
    api = fake_api.Server()
    api.put("/apis/apps/v1/daemonsets", {"metadata": {"name": "nvidia-device-plugin-daemonset"}})
    api.fail(fake_api.HANG, "list")
    plugin = other_plugins.OperatorPlugin(api.client)
    assert not plugin.not_ready()
    assert (plugin.is_enabled(), bool(plugin.not_ready())) == (False, True)
    api.recover()
    assert watches[0].synced.wait(300)
    assert (plugin.is_enabled(), plugin.not_ready(), len(watches)) == (True, None, 1)
