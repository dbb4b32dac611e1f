"""Idle shares and failed cards, with the clock in the test's hands."""

import msgspec
import pytest

from agent.vendors.nvidia import card_health
from extender.controllers import idle_shares, unhealthy_cards
from extender.preemption import disruption_budgets
from gpuslice.api import names, records, usage_reports
from gpuslice.k8s import evictions
from tests import builders
from tests.builders import GI, ask
from tests.extender.controllers import upkeep
from tests.extender.helpers import World

START, HOUR = 1_000_000, 3600


class Idle(World):
    def __init__(self, action="evict", per_hour=60):
        node = builders.node("n", 24 * GI)
        super().__init__(node, policy=f"idle: {{for: 2h, action: {action}}}")
        self.api, self.uses, self.budgets = upkeep.server(node), {}, []
        evictor = evictions.Evictor(self.api.client, "test", lambda: per_hour, lambda: self.now)
        arguments = self.scheduler, lambda: self.policies, evictor, lambda: True
        self.controller = idle_shares.Controller(self.api.client, "system", *arguments, lambda: self.budgets)

    def add(self, name, since=START, annotations=None, **options):
        pod = builders.pod(ask(GI), name=name, **options)
        pod.metadata.annotations.update(annotations or {})
        self.scheduler.put_pod(upkeep.running(self.api, pod, "n-0"))
        self.uses[name] = usage_reports.Use("n-0", pod.key, pod.metadata.uid, "main", GI, idle_since=since)
        return pod

    def at(self, hours, *, report=True):
        self.now = START + hours * HOUR
        if report:
            upkeep.report(self.api, "n", usage_reports.Usage(("n-0",), tuple(self.uses.values())), self.now)
        self.controller.step(self.now)
        return [name for name, _ in upkeep.told(self.api, idle_shares.WARNED)], upkeep.evicted(self.api)


def test_an_idle_pod_is_warned_and_then_evicted_and_a_busy_one_is_left_alone():
    world = Idle()
    world.add("idle")
    world.add("busy", since=0)
    assert world.at(1.7) == ([], [])
    assert world.at(1.75) == world.at(1.99) == (["idle"], [])
    assert world.at(2) == world.at(2.001) == (["idle"], ["idle"])
    assert "evicts the pod in 15m" in upkeep.told(world.api, idle_shares.WARNED)[0][1]
    assert (
        "of 1Gi has used under 5% of its compute for 2h" in upkeep.told(world.api, idle_shares.EVICTED)[0][1]
    )


def test_a_late_warning_still_gives_the_whole_notice():
    world = Idle()
    world.add("idle")
    assert world.at(9) == world.at(9.2) == (["idle"], [])
    assert world.at(9.25)[1] == ["idle"]


def test_no_eviction_without_a_warning_that_was_stored():
    world = Idle()
    world.add("idle")
    world.api.fail(500, path="*/events")
    assert world.at(2) == world.at(3) == ([], [])


def test_use_after_the_warning_starts_the_time_anew():
    world = Idle()
    pod = world.add("idle")
    world.at(1.75)
    world.uses["idle"] = usage_reports.Use(
        "n-0", pod.key, pod.metadata.uid, "main", idle_since=START + 2 * HOUR
    )
    assert world.at(2.5) == (["idle"], [])


def test_an_old_report_evicts_nobody():
    world = Idle()
    world.add("idle")
    world.at(1.75)
    assert world.at(2, report=False)[1] == []


def test_a_report_from_before_the_notice_ended_evicts_nobody():
    world = Idle()
    world.add("idle")
    world.at(1.75)
    world.at(1.99)
    assert world.at(2, report=False)[1] == []
    assert world.at(2)[1] == ["idle"]


def test_a_gang_stays_whole_if_its_budget_lets_only_one_member_go():
    world = Idle()
    for name in ("a", "b"):
        world.add(name, annotations={names.GANG: "g", names.GANG_SIZE: "2"})
    budget = {
        "metadata": {"namespace": "default"},
        "spec": {"selector": {}},
        "status": {"disruptionsAllowed": 1},
    }
    world.budgets = [msgspec.convert(budget, disruption_budgets.Budget)]
    world.at(1.75)
    assert world.at(2)[1] == []
    world.budgets = []
    assert world.at(2.1)[1] == ["a", "b"]


def test_an_eviction_that_failed_does_not_count_against_the_rate_limit():
    world = Idle(per_hour=1)
    world.add("idle")
    world.at(1.75)

    def fail_after_the_dry_run(request):
        if request.path.endswith("/eviction"):
            world.api.before = lambda _: world.api.fail(500, path="*/eviction")

    world.api.before = fail_after_the_dry_run
    assert world.at(2)[1] == []
    world.api.before = lambda _: None
    world.api.recover()
    assert world.at(2.1)[1] == ["idle"]


def test_a_card_that_failed_to_answer_once_is_healthy_again_before_its_pods_are_evicted():
    assert 2 * card_health.Timing().settle <= unhealthy_cards.GRACE_SECONDS


def test_report_only_warns():
    world = Idle("report")
    world.add("idle")
    assert world.at(1.9) == ([], [])
    assert world.at(2) == world.at(50) == (["idle"], [])


def test_annotations_budgets_and_the_rate_limit_hold():
    world = Idle(per_hour=1)
    world.add("protected", annotations={names.DO_NOT_DISRUPT: "true"})
    for name in ("budgeted", "first", "second"):
        world.add(name)
    world.api.fail(429, path="*/budgeted/eviction")
    world.at(1.75)
    assert world.at(2)[1] == world.at(2.9)[1] == ["first"]
    del world.uses["first"]
    assert world.at(3)[1] == ["first", "second"]
    assert names.DO_NOT_DISRUPT in dict(upkeep.told(world.api, idle_shares.WARNED))["protected"]


def test_a_gang_goes_only_once_all_of_it_is_idle():
    world, gang = Idle(), {names.GANG: "g", names.GANG_SIZE: "2"}
    world.add("early", annotations=gang)
    world.add("late", START + HOUR, gang)
    world.at(1.75)
    assert world.at(2.75)[1] == []
    assert world.at(3)[1] == ["early", "late"]


def test_an_attached_share_is_detached_and_its_pod_is_told():
    world = Idle()
    world.add("holder", labels={names.HOLDER: "uid-nb"}, attach=records.Attachment("nb", "uid-nb", "work"))
    world.uses = {"nb": usage_reports.Use("n-0", "default/nb", "uid-nb", "work", GI, idle_since=START)}
    world.at(1.75)
    assert world.at(2) == (["nb"], ["holder"])
    assert {name for name, _ in upkeep.told(world.api, idle_shares.DETACHED)} == {"nb", "holder"}


@pytest.mark.parametrize("choice", ["report", "evict"])
def test_the_pods_of_a_failed_card_are_evicted_only_where_a_policy_says_so(choice):
    def node(healthy):
        return builders.node("n", builders.card("n-0", healthy=healthy, problem="Xid 79"), 24 * GI)

    world, api = World(node(False), policy=f"kind: CardPolicy\nonUnhealthy: {choice}"), upkeep.server()
    for name, uuid in (("budgeted", "n-0"), ("protected", "n-0"), ("fine", "n-1")):
        pod = upkeep.owned(builders.pod(ask(GI), name=name), annotations={names.SAFE_TO_EVICT: "false"})
        world.scheduler.put_pod(upkeep.running(api, pod, uuid))
    api.fail(429, path="*/budgeted/eviction", times=2)
    evictor = evictions.Evictor(api.client, "test", lambda: 0)
    step = unhealthy_cards.Controller(
        api.client, world.scheduler, lambda: world.policies, evictor, lambda: True
    ).step
    for now, healthy in ((0, False), (9, True), (10, False), (69, False)):
        world.scheduler.put_node(node(healthy))
        step(now)
    assert upkeep.evicted(api) == []
    for now in (70, 80, 90):
        step(now)
    acts = choice == "evict"
    assert upkeep.evicted(api) == ["protected", "budgeted"] * acts
    assert [name for name, _ in upkeep.told(api, unhealthy_cards.BLOCKED)] == ["budgeted"] * acts
    assert all("Xid 79" in message for _, message in upkeep.told(api, unhealthy_cards.EVICTED))
