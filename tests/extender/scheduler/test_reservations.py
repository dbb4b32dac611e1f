import pytest

from extender.scheduler import cycle, unschedulable
from gpuslice.api import names, objects
from tests.builders import GI, ask, bound, card, node, pod
from tests.extender import helpers
from tests.extender.helpers import World


@pytest.fixture
def world():
    return World(node("n", 4 * GI))


def send_binding(world, asked):
    world.filter(asked)
    return world.scheduler.begin_bind(asked.metadata.uid, "n", world.now)[1]


def test_a_hold_keeps_the_next_pod_out_until_it_expires(world):
    first, second = pod(ask(4 * GI)), pod(ask(4 * GI), name="second")
    assert world.filter(first).nodes == ["n"]
    assert world.filter(second).nodes == []
    assert world.woken() == []
    world.scheduler.expire(cycle.HOLD_SECONDS)
    assert world.woken() == ["second"]
    world.place(second)
    with pytest.raises(cycle.Refusal, match="expired"):
        world.bind(first, "n")


def test_a_pod_filtered_again_does_not_compete_with_itself(world):
    asked = pod(ask(4 * GI))
    assert world.filter(asked).nodes == world.filter(asked).nodes == ["n"]
    assert world.used()["n-0"].containers == 1


def test_a_rejected_binding_frees_its_hold(world):
    asked = pod(ask(4 * GI))
    send_binding(world, asked)
    world.scheduler.end_bind(asked.metadata.uid, rejected=True)
    assert world.used() == {}


def test_an_unanswered_binding_keeps_its_hold_though_a_retry_is_rejected(world):
    asked = pod(ask(4 * GI))
    first = send_binding(world, asked)
    world.scheduler.end_bind(asked.metadata.uid, rejected=False)
    assert send_binding(world, asked) == first
    world.scheduler.end_bind(asked.metadata.uid, rejected=True)
    assert world.used()["n-0"].memory_mib == 4 * GI


@pytest.mark.parametrize(
    ("live", "kept"), [("bound", True), ("unbound", False), ("gone", False), ("new", False)]
)
def test_only_the_api_server_ends_the_doubt_about_a_binding(world, live, kept):
    asked = pod(ask(4 * GI), name="same")
    choice = send_binding(world, asked)
    later = cycle.DOUBT_SECONDS
    assert world.scheduler.expire(later) == [asked]
    assert world.used()
    answer = {
        "bound": bound(asked, "n", choice.placement),
        "unbound": asked,
        "gone": None,
        "new": bound(pod(ask(GI), name="same"), "n", choice.placement),
    }[live]
    world.scheduler.settle(asked.metadata.uid, answer, later)
    assert bool(world.used()) == kept


def test_bind_notices_a_card_that_failed_since_filter(world):
    asked = pod(ask(GI))
    world.filter(asked)
    world.scheduler.put_node(node("n", card("n-0", 4 * GI, healthy=False)))
    with pytest.raises(cycle.Refusal, match="no longer has room"):
        world.bind(asked, "n")
    assert world.used() == {}


def test_bind_notices_a_pod_that_another_scheduler_bound_since_filter(world):
    asked, rival = pod(ask(3 * GI)), pod(ask(3 * GI))
    world.filter(asked)
    world.scheduler.put_pod(bound(rival, "n", World(node("n", 4 * GI)).place(rival).placement))
    with pytest.raises(cycle.Refusal, match="no longer has room"):
        world.bind(asked, "n")


def test_a_terminating_pod_keeps_its_share_and_a_finished_one_does_not(world):
    asked = pod(ask(4 * GI))
    live = bound(asked, "n", world.place(asked).placement)
    live.metadata.deletion_timestamp = "2030-01-01T00:00:00Z"
    world.scheduler.put_pod(live)
    assert world.used()
    live.status = objects.PodStatus(phase="Succeeded")
    world.scheduler.put_pod(live)
    assert world.used() == {}


def test_a_node_that_comes_back_still_has_its_tenants(world):
    world.place(pod(ask(4 * GI)))
    world.scheduler.remove_node(node("n"))
    assert "no gpuslice agent" in world.refusal(pod(ask(GI)))
    world.scheduler.put_node(node("n", 4 * GI))
    assert "free memory" in world.refusal(pod(ask(GI)))


@pytest.mark.parametrize("preference", ["affinity", "spread", "taint"])
def test_a_pod_with_preferences_keeps_its_say_and_is_checked_at_bind(preference):
    taints = ["PreferNoSchedule"] if preference == "taint" else []
    world = World(
        node("a", 8 * GI, taints=taints), node("b", 4 * GI), node("small", GI), policy="strategy: binpack"
    )
    first, second = pod(ask(4 * GI)), pod(ask(4 * GI))
    for waiting in (first, second):
        if preference == "affinity":
            waiting.spec.affinity = {
                "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}
            }
        if preference == "spread":
            waiting.spec.topology_spread_constraints = [{"whenUnsatisfiable": "ScheduleAnyway"}]
        assert world.filter(waiting).nodes == ["a", "b"]
    assert world.scheduler.prioritize(first, ["a", "b"]) == [0, 10]
    world.bind(first, "b")
    with pytest.raises(cycle.Refusal):
        world.bind(second, "b")


def test_a_policy_edit_wakes_only_the_pods_that_it_helps():
    world = World(node("n", 4 * GI), policy="require: {models: [H100]}")
    world.refusal(pod(ask(GI), name="helped"))
    world.refusal(pod(ask(5 * GI), name="too-large"))
    world.policies = helpers.policies()
    assert world.woken() == ["helped"]
    assert world.woken() == []
    world.now += unschedulable.FORGET_SECONDS + 1
    world.woken()
    assert world.scheduler.waiting_reasons() == {}


def test_a_pod_is_woken_for_a_node_that_the_scheduler_saw_first():
    world = World()
    world.filter(pod(ask(GI), name="early"), ["n"])
    world.scheduler.put_node(node("n", 4 * GI))
    assert world.woken() == ["early"]


def test_a_node_takes_no_pod_while_its_agent_is_away_and_wakes_them_when_it_is_back():
    world = World(node("n", 4 * GI, allocatable={names.SLOT: "0"}))
    assert "not registered" in world.refusal(pod(ask(GI), name="held-up"))
    world.scheduler.put_node(node("n", 4 * GI))
    assert world.woken() == ["held-up"]


def test_a_pod_whose_binding_was_lost_is_woken_for_another_node():
    world = World(node("n", 4 * GI), node("other", 8 * GI))
    asked = pod(ask(4 * GI), name="unlucky")
    send_binding(world, asked)
    assert world.filter(asked, ["other"]).refused == {"other": "the pod is being bound to n"}
    world.scheduler.settle(asked.metadata.uid, asked, cycle.DOUBT_SECONDS)
    assert world.woken() == ["unlucky"]


def test_pods_that_were_gone_before_their_filter_leave_no_growing_trace(monkeypatch):
    monkeypatch.setattr(cycle, "MOST_LEARNED", 3)
    world = World(node("n", 4 * GI))
    for _ in range(10):
        world.filter(pod(ask(GI)))
    world.now = unschedulable.FORGET_SECONDS + 1
    world.scheduler.expire(world.now)
    world.woken()
    assert (len(world.scheduler._learned), len(world.scheduler.waiting_reasons()), world.used()) == (3, 0, {})
