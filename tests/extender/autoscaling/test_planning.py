import json

import msgspec
import pytest

from extender.autoscaling import placeholders, planning
from extender.serve import scale_up
from gpuslice import errors
from gpuslice.api import names, node_groups
from tests import fake_api
from tests.builders import GI, ask, node, pod, whole
from tests.extender import teams
from tests.extender.helpers import World

T4 = node_groups.NodeGroup({"pool": "t4"}, 1, "Tesla T4", "15Gi")
A100 = node_groups.NodeGroup({"pool": "a100"}, 4, "NVIDIA A100", "40Gi")
PLACEHOLDERS = f"/api/v1/namespaces/{names.PLACEHOLDER_NAMESPACE}/pods"


def waiting(*asks, spec=None, **options):
    body = msgspec.to_builtins(pod(*asks, **options))
    body["spec"] |= {"schedulerName": names.SCHEDULER, **(spec or {})}
    body["status"] = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
    return body


def plan(*pods, policy=()):
    typed = filter(planning.could_use_a_node, (msgspec.convert(body, planning.Pod) for body in pods))
    return planning.plan(World(policy=policy).scheduler.snapshot(), typed, [T4, A100])


PINNED = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
AFFINITY = {
    "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [PINNED]}}
}


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([waiting(ask(GI))], [[A100, T4]]),
        ([waiting(ask(20 * GI)) for _ in range(8)], [[A100]]),
        ([waiting(ask(21 * GI)) for _ in range(5)], [[A100], [A100]]),
        ([waiting(whole(), whole())], [[A100]]),
        ([waiting(ask(GI, models=("T4",)))], [[T4]]),
        ([waiting(ask(GI), spec={"nodeSelector": {"pool": "t4", "zone": "a"}})], [[T4]]),
        ([waiting(ask(41 * GI))], []),
        ([waiting(ask(GI, uuids=("GPU-1",)))], []),
        ([waiting(ask(GI), priority=-11)], []),
        ([waiting(ask(GI), spec={"affinity": AFFINITY})], []),
    ],
)
def test_waiting_pods_are_packed_into_nodes_that_suit_them(pods, expected):
    assert [new.groups for new in plan(*pods)] == expected


def test_no_node_is_asked_for_beyond_a_quota():
    nodes = plan(*(waiting(ask(30 * GI)) for _ in range(9)), policy="quota: {memory: 100Gi}")
    assert [len(new.pods) for new in nodes] == [3]


def test_a_placeholder_has_the_pods_constraints_and_no_gpu():
    tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    needs = waiting(ask(GI), spec={"nodeSelector": {"zone": "a"}, "tolerations": tolerations})
    needs["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "3", "memory": "2Gi"}
    (made,) = placeholders.manifests(plan(needs), "image").values()
    assert (made["spec"]["nodeSelector"], made["spec"]["tolerations"]) == ({"zone": "a"}, tolerations)
    assert made["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "3000m", "memory": "2048Mi"}}
    assert not World(node("n", GI)).filter(msgspec.convert(made, planning.Pod)).nodes


def test_a_pod_that_no_node_could_run_does_not_hold_up_the_others():
    pods = [waiting(ask(GI)) for _ in range(3)]
    for body, cpu in zip(pods, ("500", "2", "3"), strict=True):
        body["spec"]["containers"][0]["resources"]["requests"] = {"cpu": cpu}
    (made,) = placeholders.manifests(plan(*pods), "image").values()
    assert made["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "2000m"


def test_one_placeholder_is_kept_and_a_pod_that_no_daemon_set_owns_repels_it():
    api, world = fake_api.Server(), World(node("n", 8 * GI, labels=T4.node_selector))
    for running in (pod(ask(GI), labels={"pod-template-generation": "1"}), pod(ask(GI), name="app")):
        world.place(running)
        api.put("/api/v1/pods", running)
    api.put("/api/v1/pods", waiting(ask(10 * GI)))
    controller = scale_up.Controller(api.client, world.scheduler, [T4], "image")
    controller.step()
    controller.step()
    assert len(api.sent("create", PLACEHOLDERS)) == 1
    assert {request.path.rpartition("/")[2] for request in api.sent("patch")} == {"app"}


@pytest.mark.parametrize(("obstacle", "placeholders_made"), [(None, 1), ("its claim is missing", 0)])
def test_no_node_is_asked_for_a_pod_that_its_claim_holds_up(obstacle, placeholders_made):
    api, body = (
        fake_api.Server(),
        waiting(
            ask(GI),
            spec={
                "schedulerName": names.CLAIMS_SCHEDULER,
                "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}],
            },
        ),
    )
    api.put("/api/v1/pods", body)
    scale_up.Controller(
        api.client, World().scheduler, [T4], "image", claim_obstacle=lambda _: obstacle
    ).step()
    assert len(api.sent("create", PLACEHOLDERS)) == placeholders_made


@pytest.mark.parametrize(
    ("field", "value"), [("memory", "24"), ("memory", "lots"), ("cards", 0), ("gpus", 1)]
)
def test_a_bad_group_is_refused_with_its_place(field, value):
    with pytest.raises(errors.UserError, match=r"--node-groups is not valid: .*\$\[0\].*write a list"):
        node_groups.parse(json.dumps([msgspec.to_builtins(T4) | {field: value}]))


def test_no_node_is_asked_for_the_pods_beyond_a_queues_limit():
    world = teams.Teams(*teams.nodes(1, 1), policy=teams.queue("default", more="limit: {cards: 3}"))
    world.create(teams.pod("running"))
    pods = [msgspec.convert(waiting(whole()), planning.Pod) for _ in range(4)]
    assert len(planning.plan(world.scheduler.snapshot(), pods, [T4])) == 2


def test_replicas_that_must_be_apart_get_a_card_each():
    pods = [waiting(ask(GI), replicas="apart") for _ in range(10)]
    for body in pods:
        body["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": "web", "controller": True}]
    assert [len(new.pods) for new in plan(*pods)] == [4, 4, 2]
