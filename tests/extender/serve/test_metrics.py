import logging

import msgspec
import pytest

from extender.serve import leader, metrics, pending_metrics
from gpuslice.api import names
from tests import fake_api
from tests.builders import GI, ask, card, node, pod
from tests.extender import teams
from tests.extender.helpers import World
from tests.extender.serve import test_routes
from tests.scraping import values

ROOMY = {"cpu": "8", "memory": "8Gi"}
CREATED = 1000  # in seconds since 1970


def page(world, unbound=None, leads=True):
    return metrics.page(world.scheduler, unbound or pending_metrics.Pods(), dict, lambda: leads)


def nonzero(*arguments):
    return {key: value for key, value in values(*arguments).items() if value}


def watched(built, reason=None, message="", **spec):
    live = msgspec.to_builtins(built)
    live["metadata"]["creationTimestamp"] = "1970-01-01T00:16:40Z"
    live["spec"] |= {"schedulerName": names.SCHEDULER, **spec}
    if reason:
        live["status"]["conditions"] = [{"type": "PodScheduled", "reason": reason, "message": message}]
    return msgspec.json.decode(msgspec.json.encode(live), type=pending_metrics.Pod)


@pytest.mark.parametrize(
    ("asked", "host", "policy", "memory_mib", "compute"),
    [
        (ask(GI, core=50), ROOMY, (), {}, {}),
        (ask(GI, core=100), ROOMY, (), {"no_compute": 3 * GI}, {}),
        (ask(4 * GI - 100, core=25), ROOMY, (), {"no_memory": 100}, {"no_memory": 0.75}),
        (ask(GI, core=100), ROOMY | {"cpu": "50m"}, (), {"node_full": 3 * GI}, {}),
        (ask(GI), ROOMY | {"memory": "1Mi"}, (), {"node_full": 3 * GI}, {"node_full": 1}),
        (
            ask(GI),
            ROOMY,
            "kind: CardPolicy\nmaxContainers: 1",
            {"container_limit": 3 * GI},
            {"container_limit": 1},
        ),
    ],
)
def test_what_is_stranded_counts_under_one_cause(asked, host, policy, memory_mib, compute):
    world = World(node("n", 4 * GI, allocatable=host), policy=policy)
    world.place(pod(asked))
    memory = nonzero(page(world), "fleet_memory_stranded_bytes", "cause")
    assert {cause: size / 2**20 for cause, size in memory.items()} == memory_mib
    assert nonzero(page(world), "fleet_compute_stranded_cards", "cause") == compute


def test_sums_are_by_model_of_usable_cards_and_end_with_the_model():
    other = node("m", card("t", GI, "T4"))
    world = World(node("n", 4 * GI, 2 * GI, card("sick", healthy=False)), other)
    assert values(page(world), "fleet_memory_free_bytes", "model") == {"NVIDIA A10": 6 * 2**30, "T4": 2**30}
    world.scheduler.remove_node(other)
    assert values(page(world), "fleet_memory_largest_free_bytes", "model") == {"NVIDIA A10": 4 * 2**30}


def test_a_standby_says_nothing_of_the_cluster():
    standby = page(World(node("n", GI)), leads=False)
    assert values(standby, "extender_leader") == {"": 0}
    assert b"gpuslice_waiting" not in standby()
    assert b"gpuslice_fleet" not in standby()


@pytest.mark.parametrize(
    ("offered", "condition", "reason"),
    [
        (None, (), "queued"),
        (None, ("SchedulingGated",), "gated"),
        (None, ("Unschedulable", "1 Insufficient cpu"), "kube_scheduler"),
        ("n", ("Unschedulable", "1 gpuslice: no card is large enough"), "too_large"),
        ("n", ("Unschedulable", "1 Insufficient cpu"), "kube_scheduler"),
        ("cardless", ("Unschedulable", "1 Insufficient cpu, 1 gpuslice: no agent"), "kube_scheduler"),
    ],
)
def test_a_waiting_pod_has_one_reason_until_it_goes(offered, condition, reason):
    world, unbound, large = World(node("n", GI)), pending_metrics.Pods(), pod(ask(2 * GI))
    if offered:
        world.filter(large, [offered])
    unbound.put(watched(large, *condition), CREATED)
    assert nonzero(page(world, unbound), "waiting_pods", "reason") == {reason: 1}
    assert nonzero(page(world, unbound), "waiting_longest_seconds", "reason").keys() == {reason}
    unbound.remove(large.metadata.uid)
    assert nonzero(page(world, unbound), "waiting_pods", "reason") == {}


def test_without_any_cards_the_reason_is_the_missing_agent():
    world, unbound, small = World(), pending_metrics.Pods(), pod(ask(GI))
    world.filter(small, ["cardless"])
    unbound.put(watched(small), CREATED)
    unbound.put(watched(pod(ask(GI)), schedulerName="default-scheduler"), CREATED)
    assert nonzero(page(world, unbound), "waiting_pods", "reason") == {"no_agent": 1}


@pytest.mark.parametrize(
    ("seen", "bound", "ours", "waited"), [(0.5, 0.75, True, 0.25), (60, 61, True, 60), (0, 1, False, None)]
)
def test_creation_to_bind_is_finer_than_the_timestamp_and_counted_once(seen, bound, ours, waited):
    unbound, small = pending_metrics.Pods(), pod(ask(GI))
    unbound.put(watched(small), CREATED + seen)
    if ours:
        unbound.begin_bind(small.metadata.uid)
    assert [unbound.put(watched(small, nodeName="n"), CREATED + bound) for _ in "12"] == [waited, None]


def test_the_lease_says_who_leads_and_its_last_word_stands(monkeypatch):
    monkeypatch.setattr(leader, "_TIMEOUT_SECONDS", 300)
    api, answers = fake_api.Server(), []
    leadership = leader.Leadership(api.client, "ns", "a")
    for holder in ("a_1", "ab_1"):
        lease = {"metadata": {"name": leader.LEASE}, "spec": {"holderIdentity": holder}}
        api.put("/apis/coordination.k8s.io/v1/namespaces/ns/leases", lease)
        answers.append(leadership.leads())
        api.fail(fake_api.CUT, times=1)
        answers.append(leadership.leads())
    assert (answers, len(api.requests)) == ([True, True, False, False], 4)


def test_a_refused_bind_is_counted():
    http, world = test_routes.client(not_ready="still reading")
    before = values(page(world), "bind_duration_seconds_count", "outcome")
    http.post("/bind", json={"PodUID": "u", "Node": "n"})
    after = values(page(world), "bind_duration_seconds_count", "outcome")
    assert after == before | {"failed": before["failed"] + 1}


def test_a_pod_that_keeps_waiting_for_one_reason_is_logged_once(caplog):
    caplog.set_level(logging.INFO)
    (http, _), large = test_routes.client(), pod(ask(5 * GI))
    for _ in range(3):
        http.post("/filter?detail=true", json=test_routes.candidates(large))
    assert [(record.uid, record.message[:6]) for record in caplog.records] == [(large.metadata.uid, "waits:")]


def test_a_queue_shows_its_guarantee_and_what_it_uses_borrows_and_waits_for():
    world = teams.Teams(*teams.nodes(1, 3), policy=teams.queue("a", 2))
    world.create(*teams.pods("a/x", 4))
    cards = nonzero(page(world), "queue_cards", "queue", "state")
    assert cards == {"a/guarantee": 2, "a/used": 3, "a/borrowed": 1, "a/waiting": 1}
    assert nonzero(page(world), "queue_waiting_pods", "queue") == {"a": 1}


def test_each_namespace_that_holds_cards_names_its_queue():
    world = teams.Teams(*teams.nodes(1, 3), policy=teams.queue("a", 2))
    world.create(*teams.pods("a/x", 1), *teams.pods("b/x", 1))
    assert values(page(world), "namespace_queue_info", "namespace", "queue") == {"a/a": 1, "b/": 1}
