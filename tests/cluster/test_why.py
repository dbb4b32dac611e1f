"""For each cause: `why` and the pod's Event name it, and the suggested change makes the pod run."""

import json
import shlex

import pytest

from gpuslice.api import names
from tests.cluster.workspace import container, pod, until

pytestmark = pytest.mark.long

A10 = {"model": "NVIDIA A10", "memory": "24Gi"}


def why(space, name="stuck"):
    return json.loads(space.cluster.kubectl("gpuslice", "why", name, "-n", space.name, "-o", "json").stdout)


def stuck(space, manifest, cause, in_event=None):
    space.create(manifest)
    until(
        lambda: any(
            (in_event or cause) in event["message"] for event in space.events(reason="FailedScheduling")
        ),
        space.warnings,
    )
    found = why(space)
    assert cause in found["summary"]
    return [change for plan in found["plans"] for change in plan["changes"]]


def edit_and_run(space, manifest, change):
    patch = ("patch", "--local", "-f", "-", "-p", json.dumps(change["patch"]), "-o", "json")
    edited = json.loads(space.cluster.kubectl(*patch, input=json.dumps(manifest)).stdout)
    space.delete("stuck", force=True)
    space.run(edited)


@pytest.mark.parametrize(
    ("manifest", "cause", "in_event"),
    [
        (
            pod("stuck", container(memory="100Gi")),
            "needs 100Gi, but node-1's largest suitable card has 24Gi",
            None,
        ),
        (
            pod("stuck", container(memory="1Gi"), annotations={names.MODELS: "H100"}),
            "node-1 has NVIDIA A10 24Gi",
            None,
        ),
        (
            pod("stuck", container(memory="1Gi", limits={"cpu": "900"})),
            "needs 900 of cpu",
            "Insufficient cpu",
        ),
    ],
    ids=["too large", "wrong model", "short of CPU"],
)
def test_a_request_that_no_node_can_meet(space, manifest, cause, in_event):
    space.use_cards(A10)
    edit_and_run(space, manifest, stuck(space, manifest, cause, in_event)[0])


def test_fragmented(space):
    first, second = space.use_cards(A10, A10)
    tenants = (("a", "6Gi", first), ("b", "4Gi", first), ("c", "12Gi", second))
    space.run(
        *(pod(name, container(memory=size), annotations={names.UUIDS: card}) for name, size, card in tenants)
    )
    manifest = pod("stuck", container(memory="20Gi"))
    changes = stuck(
        space, manifest, "needs 20Gi, but node-1's best card has 14Gi free and is used by a and b"
    )
    edit_and_run(space, manifest, changes[0])
    printed = space.cluster.kubectl("gpuslice", "why", "pod/stuck", "-n", space.name).stdout
    assert f"has 14Gi of {first} (NVIDIA A10" in printed


def test_over_quota(space):
    match = f"match: {{namespaces: [{space.name}]}}\n"
    space.set_policy(match + "quota: {memory: 1Gi}")
    (change, *_) = stuck(space, pod("stuck", container(memory="8Gi")), "over the quota of policy 'test'")
    assert change["policy"] == {
        "kind": "PlacementPolicy",
        "name": "test",
        "set": {"quota": {"memory": "8Gi"}},
    }
    space.set_policy(match + f"quota: {json.dumps(change['policy']['set']['quota'])}")
    space.wait("stuck")


def test_an_unhealthy_card(space):
    (uuid,) = space.use_cards(A10 | {"healthy": False})
    (change,) = stuck(space, pod("stuck", container(memory="1Gi")), "the cards file says healthy: false")
    assert change["text"].startswith(f"repair card {uuid} of node-1")
    space.use_cards(A10)
    space.wait("stuck")


def test_no_agent(space, real_kubelet):
    cluster = space.cluster
    try:
        cluster.kubectl("label", "node", "node-1", f"{names.PREFIX}node=false")
        until(lambda: cluster.inventory().draining, "the agent to leave")
        (change,) = stuck(space, pod("stuck", container(memory="1Gi")), "the gpuslice agent is stopped")
        cluster.kubectl(*shlex.split(change["command"])[1:])
        space.wait("stuck")
    finally:
        cluster.kubectl("label", "node", "node-1", f"{names.PREFIX}node-")
        cluster.wait_ready()
