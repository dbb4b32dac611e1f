"""Gangs and queues on the real kube-scheduler. The nodes have no kubelet, so pods are only bound."""

import contextlib
import itertools
import json

import pytest

from bench.support import scale
from deploy.local import cluster as local_cluster
from gpuslice.api import names
from tests import lanes
from tests.cluster import workspace
from tests.cluster.workspace import container, until

pytestmark = pytest.mark.long

NODES = 5  # of 8 cards and 96 CPUs
_serial = itertools.count()


@pytest.fixture(scope="module")
def local():
    with lanes.running(local_cluster.Options(node=False)) as started:
        for number in range(NODES):
            started.api.create("/api/v1/nodes", scale.node(number))
        started.api.create(
            "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "high"}, "value": 9}
        )
        yield started


@pytest.fixture
def team(local):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(
            contextlib.closing(workspace.Workspace(local, f"team-{next(_serial)}"))
        )


def pod(name, asks=None, **more):
    return workspace.pod(name, asks or container(cards=8), terminationGracePeriodSeconds=0, **more)


def gang(name, size, asks=None, **more):
    annotations = {names.GANG: name, names.GANG_SIZE: str(size)}
    return [pod(f"{name}-{n}", asks, annotations=annotations, **more) for n in range(size)]


def bound(space, prefix=""):
    return sorted(name for name in space.pods(fieldSelector="spec.nodeName!=") if name.startswith(prefix))


def wait_bound(space, prefix, count):
    until(lambda: len(bound(space, prefix)) == count, lambda: f"{count} of {prefix}: {space.warnings()}", 90)


def why(space, name):
    return space.cluster.kubectl("gpuslice", "why", name, "-n", space.name).stdout


def set_queues(*pairs):
    for space, body in pairs:
        space.set_policy(f"match: {{namespaces: [{space.name}]}}\n{body}", space.name, "Queue", wait=False)
    pairs[0][0].set_policy("", f"{pairs[0][0].name}-last")


@contextlib.contextmanager
def tainted(local, count):
    def set_taints(taints):
        for number in range(count):
            local.api.patch(f"/api/v1/nodes/{scale.node_name(number)}", {"spec": {"taints": taints}})

    set_taints([{"key": "other", "effect": "NoSchedule"}])
    try:
        yield
    finally:
        set_taints(None)


APART = {"labelSelector": {"matchLabels": {"app": "train"}}, "topologyKey": "kubernetes.io/hostname"}
LIMITS = {
    "cards": (3, container(cards=8), {}, 0),
    "cpu": (3, container(memory="1Gi", limits={"cpu": "60"}), {}, 0),
    "taint": (2, container(cards=8), {}, 2),
    "anti-affinity": (
        3,
        container(memory="1Gi"),
        {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}},
        0,
    ),
}


@pytest.mark.parametrize(("size", "asks", "spec", "taints"), LIMITS.values(), ids=LIMITS)
def test_of_two_gangs_that_each_need_most_of_the_cluster_one_runs_whole(
    local, team, size, asks, spec, taints
):
    space = team()
    with tainted(local, taints):
        both = (gang(name, size, asks, labels={"app": "train"}, **spec) for name in "ab")
        for member in itertools.chain(*zip(*both, strict=True)):
            space.create(member)
        wait_bound(space, "", size)
        (winner,) = {name[0] for name in bound(space)}
        loser = "ab".replace(winner, "")
        fit = f"gang '{loser}' waits: {size - 1} of {size} members fit"
        assert fit in why(space, f"{loser}-0")
        until(lambda: f"gang '{loser}'" in space.why_waiting(f"{loser}-{size - 1}"), "the gang's message")
        assert len(space.ledger()) == size

        for name in bound(space):
            space.delete(name)
        wait_bound(space, loser, size)


def test_single_pods_go_on_binding_while_a_gang_of_200_waits_and_then_it_starts(team):
    space, asks = team(), container(memory_percent=20)
    space.create(pod("blocker", container(cards=1)))
    wait_bound(space, "blocker", 1)
    space.create(*gang("wide", 200, asks))
    until(lambda: "195 of 200 members fit" in " ".join(space.warnings()), "the gang's trial")
    space.create(*(pod(f"single-{n}", asks) for n in range(20)))
    wait_bound(space, "single", 20)
    assert bound(space, "wide") == []

    for name in ("blocker", *bound(space, "single")):
        space.delete(name)
    wait_bound(space, "wide", 200)


def test_a_jobs_pods_and_its_launcher_without_a_gpu_start_together(team):
    space = team()
    annotations = {names.GANG: "mpi", names.GANG_SIZE: "3"}
    job = workspace.workload("Job", pod("workers", annotations=annotations))
    job["spec"]["parallelism"] = 2
    space.apply(job)
    until(lambda: "2 of 3 exist" in " ".join(space.warnings()), "the missing member to be named")
    (launcher,) = space.create(pod("launcher", container(), annotations=annotations))
    assert launcher["spec"]["schedulerName"] == "default-scheduler"
    wait_bound(space, "", 3)


def test_the_size_of_a_pod_group_is_read_from_its_object(local, team):
    space, group = team(), "scheduling.x-k8s.io"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "metadata": {
            "name": f"podgroups.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": "podgroups", "kind": "PodGroup"},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }
    local.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    until(lambda: local.api.find(f"/apis/{group}/v1alpha1/podgroups", dict), "the kind to be served")
    members = [pod(f"m-{n}", labels={f"{group}/pod-group": "g"}) for n in range(3)]
    space.create(*members[:2])
    until(lambda: "waits for its PodGroup 'g' to be created" in why(space, "m-0"), "the missing PodGroup")
    space.apply(
        {
            "apiVersion": f"{group}/v1alpha1",
            "kind": "PodGroup",
            "metadata": {"name": "g"},
            "spec": {"minMember": 3},
        }
    )
    assert "2 of 3 exist" in why(space, "m-0")
    assert bound(space) == []
    space.create(members[2])
    wait_bound(space, "m", 3)


def test_an_owner_takes_back_its_guarantee_within_a_disruption_budget(local, team):
    owner, borrower = team(), team()
    set_queues((owner, "guarantee: {cards: 16}"), (borrower, "guarantee: {cards: 8}\nminRuntime: 0"))
    borrower.create(*(pod(f"b-{n}", priorityClassName="high") for n in range(NODES)))
    wait_bound(borrower, "b", NODES)
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for name in bound(borrower):
        local.api.patch(f"{borrower.path}/{name}/status", ready)
    budgets = f"/apis/policy/v1/namespaces/{borrower.name}/poddisruptionbudgets"
    local.api.create(budgets, {"metadata": {"name": "keep"}, "spec": {"selector": {}, "minAvailable": NODES}})

    owner.create(*gang("train", 2))
    until(lambda: f"PodDisruptionBudget {borrower.name}/keep protects" in why(owner, "train-0"), "the budget")
    assert "kubectl delete" not in why(owner, "train-0")
    assert (
        local.kubectl("gpuslice", "queues", "--no-headers").stdout.split()
        == (
            f"{owner.name} 16 cards - 0 cards 0 cards 2 pods (16 cards) "
            f"{borrower.name} 8 cards - 40 cards 32 cards -"
        ).split()
    )

    local.api.delete(f"{budgets}/keep")
    wait_bound(owner, "train", 2)
    assert len(bound(borrower)) == NODES - 2
    events = until(lambda: len(found := borrower.events(reason="Preempted")) == 2 and found, "the Events")
    assert f"gang {owner.name}/train, as queue '{owner.name}' took back" in events[0]["message"]
    shown = json.loads(local.kubectl("gpuslice", "queues", borrower.name, "-o", "json").stdout)["items"]
    assert [queue["borrowed"]["cards"] for queue in shown] == [16]


def test_a_guarantee_is_taken_back_although_the_borrowers_have_all_of_the_cpu(team):
    owner, borrower = team(), team()
    set_queues((owner, "guarantee: {cards: 8}"), (borrower, "minRuntime: 0"))
    asks = container(cards=8, limits={"cpu": "90"})
    borrower.create(*(pod(f"b-{n}", asks) for n in range(NODES)))
    wait_bound(borrower, "b", NODES)
    owner.create(pod("own", asks))
    wait_bound(owner, "own", 1)
    assert len(bound(borrower)) == NODES - 1


def test_at_its_limit_an_urgent_pod_displaces_its_teams_gang_whole(team):
    space = team()
    set_queues((space, "limit: {cards: 16}"))
    space.create(*gang("batch", 2))
    wait_bound(space, "batch", 2)
    space.create(pod("urgent", priorityClassName="high"))
    wait_bound(space, "urgent", 1)
    until(lambda: list(space.pods()) == ["urgent"], "the whole gang to go")


def test_a_pod_of_8_cards_starts_amid_a_stream_of_small_ones(team):
    space, on_one = team(), {"nodeSelector": {"kubernetes.io/hostname": scale.node_name(0)}}
    space.set_policy("reserveAfter: 2s", "settings", "Settings")

    def small(number):
        return pod(f"small-{number}", container(cards=1), **on_one)

    space.create(*map(small, range(8)))
    wait_bound(space, "small", 8)
    space.create(pod("large", **on_one))
    until(lambda: "is kept for it" in why(space, "large"), "room to be kept")
    numbers = itertools.count(8)

    def replace_the_oldest():
        if running := bound(space, "small"):
            space.create(small(next(numbers)))
            space.delete(min(running, key=lambda name: int(name.removeprefix("small-"))))
        return bound(space, "large")

    until(replace_the_oldest, "the large pod", 90)
    assert bound(space) == ["large"]
    assert len(space.pods()) > 8


def test_a_resource_quota_that_the_gang_has_come_to_exceed_stops_all_of_its_members(local, team):
    space = team()
    *first, last = gang("train", 3, container(cards=1))
    space.create(*first)
    local.stop("scheduler")
    try:
        space.create(last)
        quota = {"metadata": {"name": "cards"}, "spec": {"hard": {f"requests.{names.PERCENT}": "200"}}}
        local.api.create(f"{space.root}/resourcequotas", quota)
    finally:
        local.start("scheduler")
    until(lambda: sum("exceeded quota" in text for text in space.warnings()) >= 3, space.warnings, 90)
    assert bound(space) == []
