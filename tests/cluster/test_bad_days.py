"""Restarts, crashes and a reboot of the real node. The components are processes, which can be paused."""

import signal

import pytest

from deploy.local import cluster as local_cluster
from gpuslice.api import names
from tests import lanes
from tests.cluster import workspace
from tests.cluster.workspace import container, pod, until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def cluster():
    with lanes.running(local_cluster.Options(kubelet="real", chart=False)) as running:
        yield running


def deployment(space, replicas):
    manifest = workspace.workload("Deployment", pod("web", container(memory="1Gi")))
    manifest["spec"]["replicas"] = replicas
    space.apply(manifest)


def running(space):
    return space.pods(fieldSelector="status.phase=Running")


def test_a_kubelet_restart_with_a_slow_agent_spares_a_pod_whose_init_container_had_a_card(space, cluster):
    warm = container("warm", "ls /dev/nvidia[0-9]*; " + workspace.FINISH, memory="2Gi", core=10)
    (before,) = space.run(pod("with-init", container(memory="1Gi"), initContainers=[warm]))
    ((uuid, *amounts),) = space.check_placement(before)["warm"]
    assert amounts == [2048, 10]
    (minor,) = (card.minor for card in cluster.inventory().cards if card.uuid == uuid)
    assert cluster.card_nodes(space.name, "with-init", "warm") == {f"/dev/nvidia{minor}"}

    def syncs():
        return cluster.log("kubelet").count("Starting kubelet main sync loop")

    cluster.stop("kubelet")
    earlier = syncs()
    cluster.processes.send("agent", signal.SIGSTOP)
    try:
        cluster.start("kubelet")
        until(lambda: syncs() > earlier, "the kubelet")
        space.run(pod("plain", container()))  # it is admitted after the pods that were there
    finally:
        cluster.processes.send("agent", signal.SIGCONT)
    until(lambda: cluster.is_ready("agent"), "the agent to register again")
    space.wait_for_restarted_kubelet()
    assert space.pods()["with-init"]["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    assert not space.events(reason="UnexpectedAdmissionError")


def test_a_killed_agent_fails_only_the_pods_that_were_on_their_way(space, cluster):
    def slots():
        return space.api.get("/api/v1/nodes/node-1")["status"]["allocatable"][names.SLOT]

    cluster.kill("agent")
    until(lambda: slots() == "0", "the node's status")
    cluster.start("agent")
    cluster.wait_ready()  # just after a report, so that the next is ten seconds away
    cluster.kill("agent")
    try:
        deployment(space, 6)
        until(lambda: slots() == "0", "the node's status")
    finally:
        cluster.start("agent")
    until(lambda: len(running(space)) == len(space.pods()) == 6, "six running pods, and no failed one")
    failed = {event["involvedObject"]["name"] for event in space.events(reason="UnexpectedAdmissionError")}
    assert len(failed) <= 12
    assert {event["involvedObject"]["name"] for event in space.events(reason="AgentUnavailable")} >= failed


def test_what_a_reboot_costs_is_explained_and_cleaned_up(space, cluster):
    deployment(space, 1)
    space.run(pod("bare", container(memory="1Gi")), pod("plain", container()))
    until(lambda: len(running(space)) == 3, "the pods to run")
    cluster.reboot()
    space.wait("bare", phases=("Failed",))
    told = until(lambda: len(events := space.events(reason="AgentUnavailable")) >= 2 and events, "the Events")
    advice = {event["involvedObject"]["name"].split("-")[0]: event["message"] for event in told}
    assert advice["bare"].endswith("Create the pod again.")
    assert "ReplicaSet" in advice["web"]
    gone = {event["involvedObject"]["name"] for event in told} - {"bare"}
    until(lambda: len(running(space)) == 2 and gone.isdisjoint(space.pods()), "the Deployment to run again")
    assert "plain" in running(space)
    cluster.wait_ready()


def test_freed_room_goes_to_the_highest_priority_and_then_to_the_oldest(space):
    space.use_cards("1Gi")
    urgent = {"metadata": {"name": "urgent"}, "value": 900, "preemptionPolicy": "Never"}
    space.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    (holder,) = space.run(pod("first", container(memory="1Gi")))
    for number in range(40):
        extra = {"priorityClassName": "urgent"} if number in (25, 35) else {}
        space.create(pod(f"w{number}", container(memory="1Gi"), **extra))
    for number in range(40):
        space.why_waiting(f"w{number}")
    untouched = space.pods()["w39"]["status"]["conditions"]
    served = [holder["metadata"]["name"]]
    for _ in range(5):
        space.delete(served[-1], force=True)
        served += until(lambda: space.pods(fieldSelector="spec.nodeName=node-1"), "the next pod")
    assert served[1:] == ["w25", "w35", "w0", "w1", "w2"]
    assert space.pods()["w39"]["status"]["conditions"] == untouched
