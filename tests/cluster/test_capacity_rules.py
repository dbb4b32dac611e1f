"""Quota, overcommit and preemption through the real scheduler."""

import pytest

from gpuslice.api import names
from gpuslice.k8s import kube
from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = pytest.mark.long


@pytest.fixture
def urgent(space):
    """The name of a high priority class."""
    classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
    space.api.create(classes, {"metadata": {"name": space.name}, "value": 1000})
    yield space.name
    space.api.delete(f"{classes}/{space.name}")


def preempted(space, count):
    """The Event is written after the eviction, and may come after the preemptor's start too."""

    def victims():
        return {event["involvedObject"]["name"] for event in space.events(reason="Preempted")}

    workspace.until(lambda: len(victims()) >= count, "the Events")
    return victims()


def test_a_policys_quota_holds_a_percent_back_until_it_is_raised(space):
    space.use_cards("16Gi")
    space.set_policy("quota: {memory: 10Gi}\ncpuOnlyPods: true")
    _, plain = space.run(pod("first", container(memory="4Gi")), pod("plain", container()))
    assert (plain["spec"]["schedulerName"], space.sees("plain")) == (names.SCHEDULER, [])
    space.create(pod("second", container(percent=50)))
    assert "over the quota of policy 'test': the pod needs 8Gi" in space.why_waiting("second")
    space.set_policy("quota: {memory: 12Gi}")
    assert space.check_placement(*space.wait("second"))["main"][0][1] == 8192


def test_a_resource_quota_adds_up_every_way_of_asking(space):
    quota = {"metadata": {"name": "gpu"}, "spec": {"hard": {f"requests.{names.MEMORY}": "4Gi"}}}
    space.api.create(f"{space.root}/resourcequotas", quota)
    workspace.until(
        lambda: space.api.get(f"{space.root}/resourcequotas/gpu")["status"].get("used"), "the quota"
    )
    space.create(pod("native", container(memory="2Gi")))
    space.create(pod("dialect", container(limits={"aliyun.com/gpu-mem": 2})))
    with pytest.raises(kube.ApiError, match="exceeded quota"):
        space.create(pod("third", container(), annotations={names.REQUEST: "memory=1Mi"}))


def test_the_agent_serves_an_overcommitted_card(space):
    (uuid,) = space.use_cards("4Gi")
    space.set_policy("overcommit: {memory: 1.5}", kind="CardPolicy")
    space.run(pod("a", container(memory="3Gi")), pod("b", container(memory="3Gi")))
    assert space.sees("a") == space.sees("b") == [(uuid, 3072, 0)]


def test_preemption_on_a_fragmented_node_spares_a_budget_and_keeps_the_room(space, urgent):
    uuids = space.use_cards("8Gi", "8Gi")
    budgets = f"/apis/policy/v1/namespaces/{space.name}/poddisruptionbudgets"
    space.api.create(
        budgets,
        {
            "metadata": {"name": "keep"},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": {"keep": "yes"}}},
        },
    )
    space.run(
        pod(
            "protected", container(memory="4Gi"), labels={"keep": "yes"}, annotations={names.UUIDS: uuids[0]}
        ),
        pod("victim", container(memory="4Gi"), annotations={names.UUIDS: uuids[1]}),
    )
    space.create(pod("rival", container(memory="6Gi")))
    space.why_waiting("rival")
    space.run(pod("urgent", container(memory="6Gi"), priorityClassName=urgent))
    assert space.sees("urgent") == [(uuids[1], 6144, 0)]
    left = {name: workspace.phase(live) for name, live in space.pods().items() if name != "victim"}
    assert left == {"protected": "Running", "rival": "Pending", "urgent": "Running"}
    assert preempted(space, 1) == {"victim"}


def test_preemption_for_cpu_also_frees_the_card(space, urgent):
    space.use_cards("8Gi")
    cpu = space.api.get("/api/v1/nodes/node-1")["status"]["allocatable"]["cpu"]
    most = {"cpu": f"{int(cpu) * 550}m"}
    space.run(
        pod("cpu", container(limits=most)),
        pod("gpu", container(memory="6Gi")),
        pod("small", container(memory="1Gi")),
    )
    space.check_placement(
        *space.run(pod("urgent", container(memory="6Gi", limits=most), priorityClassName=urgent))
    )
    assert preempted(space, 2) == {"cpu", "gpu"}
