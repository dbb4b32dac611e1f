import msgspec
import pytest

from extender.serve import rejected_pods
from gpuslice.api import names, objects, records
from tests import fake_api
from tests.builders import GI, node

PATH = "/api/v1/namespaces/default/pods/p"
NO_DEVICES = (
    f"Allocate failed due to no healthy devices present; cannot allocate unhealthy devices {names.SLOT}"
)


def handle(message, owner=None, *resources):
    api = fake_api.Server()
    api.put("/api/v1/nodes", node("n", GI))
    owners = [{"kind": owner, "controller": True}] if owner else []
    failed = {
        "metadata": {"name": "p", "namespace": "default", "ownerReferences": owners},
        "spec": {
            "nodeName": "n",
            "containers": [{"name": "c", "resources": {"limits": dict.fromkeys(resources, "1")}}],
        },
        "status": {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message},
    }
    api.put("/api/v1/pods", failed)
    seen = msgspec.convert(api.get(PATH), rejected_pods.Pod)
    for _ in ("one replica", "the other"):
        rejected_pods.Handler(api.client).put(seen)
    rejected_pods.Handler(api.client).put(msgspec.convert(api.get(PATH), rejected_pods.Pod))
    inventory = msgspec.convert(api.get("/api/v1/nodes/n"), objects.Node).record(records.Inventory)
    return inventory.draining, len(api.sent("create", "*/events")), bool(api.sent("delete"))


@pytest.mark.parametrize("owner", [None, "Job", "StatefulSet", "ReplicaSet"])
def test_the_node_is_closed_the_pod_is_explained_once_and_only_a_replica_is_deleted(owner):
    assert handle(NO_DEVICES, owner) == (True, 1, owner == "ReplicaSet")


@pytest.mark.parametrize(
    "message",
    [
        f"rpc error: code = FailedPrecondition desc = gpuslice: a container asks for 2 of {names.SLOT}",
        "cannot allocate unhealthy devices example.com/nic",
    ],
)
def test_other_rejections_are_left_alone(message):
    assert handle(message, "ReplicaSet") == (False, 0, False)


@pytest.mark.parametrize(
    ("resources", "ours"), [([names.SLOT], True), ([names.SLOT, "example.com/nic"], False), ([], False)]
)
def test_a_plugin_without_a_name_is_the_agent_only_if_the_pod_uses_no_other(resources, ours):
    assert handle("Allocate failed due to rpc error: code = Unavailable", None, *resources)[0] == ours
