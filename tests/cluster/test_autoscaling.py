"""The chart's extender and stand-in nodes, judged by a model of the two autoscalers. Neither runs here."""

import json

import pytest

from gpuslice.api import names
from tests.cluster import autoscaler_model
from tests.cluster.workspace import container, pod, until

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

POOLS = {"small": {"pool": "small"}, "large": {"pool": "large"}}
CARD = {"model": "NVIDIA L4", "memory": "20Gi"}
GROUPS = [
    {"nodeSelector": POOLS["small"], "cards": 1, "model": "NVIDIA L4", "memory": "4Gi"},
    {"nodeSelector": POOLS["large"], "cards": 2, **CARD},
]
PLACEHOLDERS = f"/api/v1/namespaces/{names.PLACEHOLDER_NAMESPACE}/pods"


def on_l4(name, **amounts):
    return pod(name, container(**amounts), annotations={names.MODELS: "L4"})


def verdict(api):
    """The nodes that the autoscalers would add and remove. They must agree."""
    nodes, pods = (api.get(f"/api/v1/{kind}")["items"] for kind in ("nodes", "pods"))
    first, second = (
        (model.to_add(), model.to_remove())
        for kind in (autoscaler_model.ClusterAutoscaler, autoscaler_model.Karpenter)
        for model in [kind(POOLS, nodes, pods)]
    )
    assert first == second
    return first


def register(api, name):
    """As a cloud's node that is Ready, and whose agent is yet to start."""
    labels = POOLS["large"] | {"kubernetes.io/hostname": name}
    status = {"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "99"}}
    status["capacity"] = status["allocatable"]
    api.create("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})


@pytest.fixture
def autoscaled(cluster):
    cluster.release.apply(f"--set-json=autoscaling.nodeGroups={json.dumps(GROUPS)}")
    cluster.wait_ready()
    yield
    for node in cluster.api.get("/api/v1/nodes", {"labelSelector": "pool"})["items"]:
        cluster.remove_node(node["metadata"]["name"])
    cluster.release.apply()
    cluster.wait_ready()


@pytest.mark.usefixtures("autoscaled")
def test_one_suitable_node_is_added_from_zero_and_for_fragments_and_none_in_use_is_removed(space):
    api, cluster = space.api, space.cluster

    def placeholders():
        return [live["metadata"]["uid"] for live in api.get(PLACEHOLDERS)["items"]]

    def adds(name, *waiting):
        for manifest in waiting:
            space.create(manifest)
            space.why_waiting(manifest["metadata"]["name"])
        assert until(lambda: verdict(api)[0], "a node to be asked for") == ["large"]
        asked = placeholders()
        register(api, name)
        assert verdict(api)[0] == []
        cluster.add_node(name, [CARD, CARD])
        assert set(placeholders()) <= set(asked)
        running = space.wait(*(manifest["metadata"]["name"] for manifest in waiting))
        assert {live["spec"]["nodeName"] for live in running} == {name}
        until(lambda: not placeholders(), "the placeholder to go")
        assert verdict(api) == ([], [])

    space.create(on_l4("too-large", memory="30Gi"))
    adds("first", on_l4("a", memory="12Gi"), on_l4("b", memory="12Gi"))
    adds("second", on_l4("fragmented", memory="12Gi"))  # 16Gi are free, but on two cards
    assert {event["involvedObject"]["name"] for event in space.events(reason="NodeRequested")} == {
        "a",
        "fragmented",
    }
    space.delete("fragmented", force=True)
    assert verdict(api) == ([], ["second"])
