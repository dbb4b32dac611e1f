"""Each field that the extender reads, against the same pods without it."""

import pytest

from gpuslice.api import objects, reasons, records
from policies.api import policy_set
from tests.builders import GI, ask, card, node, pod, whole
from tests.extender import helpers
from tests.extender.helpers import World

Reason = reasons.Reason
CARDS = "kind: CardPolicy\n"
MIXED = node(
    "n", card("t4", 16 * GI, "Tesla T4"), card("a100", 80 * GI, "NVIDIA A100"), labels={"pool": "dev"}
)


def reachable(policy, **metadata):
    """The cards on which a small pod can be placed."""
    world = World(MIXED, policy=policy)
    return {uuid for uuid in ("t4", "a100") if world.filter(pod(ask(GI, uuids=(uuid,)), **metadata)).nodes}


def how_many(policy, wanted, cards=MIXED, **metadata):
    world = World(cards, policy=policy)
    return sum(bool(world.filter(pod(wanted, **metadata)).nodes) for _ in range(80))


@pytest.mark.parametrize(
    ("policy", "cards"),
    [
        ((), {"t4", "a100"}),
        ("require: {models: [T4]}", {"t4"}),
        ("require: {excludeModels: [T4]}", {"a100"}),
        ("require: {uuids: [t4]}", {"t4"}),
        ("require: {excludeUuids: [t4]}", {"a100"}),
        ("require: {minMemory: 17Gi}", {"a100"}),
        ("require: {maxMemory: 16Gi}", {"t4"}),
        ("require: {models: [T4]}\nmatch: {namespaces: [other]}", {"t4", "a100"}),
        ("require: {models: [T4]}\nmatch: {podLabels: {tier: online}}", {"t4", "a100"}),
        ("require: {models: [T4]}\nmatch: {namespaceLabels: {team: ml}}", {"t4", "a100"}),
        (["require: {models: [T4]}", "priority: 1\nrequire: {models: [A100]}"], {"a100"}),
        (CARDS + "withdraw: [T4]", {"a100"}),
        ([CARDS + "withdraw: [t4]", CARDS + "withdraw: [a100]"], set()),
        (CARDS + "reserve: 80Gi\nmatch: {models: [T4]}", {"a100"}),
        (CARDS + "reserve: 80Gi\nmatch: {uuids: [a100]}", {"t4"}),
        (CARDS + "reserve: 80Gi\nmatch: {nodeLabels: {pool: dev}}", set()),
        (CARDS + "reserve: 80Gi\nmatch: {nodeLabels: {pool: prod}}", {"t4", "a100"}),
        ([CARDS + "reserve: 80Gi", CARDS + "reserve: 0\npriority: 1"], {"t4", "a100"}),
        ([CARDS + "reserve: 16Gi", CARDS + "maxContainers: 5\npriority: 1"], {"a100"}),
    ],
)
def test_which_cards_a_pod_can_reach(policy, cards):
    assert reachable(policy) == cards


def test_namespace_labels_choose_the_policy():
    world = World(MIXED)
    written = helpers.policies("require: {models: [A100]}\nmatch: {namespaceLabels: {team: ml}}")
    world.policies = policy_set.PolicySet(written.all, {"default": {"team": "ml"}})
    assert world.cards_for(pod(ask(GI))) == ["a100"]


@pytest.mark.parametrize(
    ("policy", "wanted", "count"),
    [
        ((), ask(4 * GI), 4),
        (CARDS + "reserve: 1Mi", ask(4 * GI), 3),
        (CARDS + "overcommit: {memory: 1.5}", ask(4 * GI), 6),
        (CARDS + "overcommit: {memory: 2}", ask(17 * GI), 0),
        ((), ask(1, core=40), 2),
        (CARDS + "overcommit: {core: 2.0}", ask(1, core=40), 5),
        (CARDS + "overcommit: {memory: 2, core: 2}", whole(), 1),
        ((), ask(1), 32),
        (CARDS + "maxContainers: 3", ask(1), 3),
        (CARDS + "maxContainers: 40", ask(1), 40),
        ("quota: {memory: 9Gi}", ask(4 * GI), 2),
        ("quota: {memory: 9Gi}", ask(percent=25), 2),
        ("quota: {core: 25}", ask(1, core=10), 2),
        ("quota: {memory: 0}", ask(1), 0),
        ("limits: {memory: 4Gi}", ask(4 * GI), 4),
        ("limits: {memory: 3Gi}", ask(4 * GI), 0),
        ("limits: {memory: 3Gi}", ask(percent=25), 0),
        ("limits: {core: 39}", ask(1, core=40), 0),
        ("limits: {cards: 0}", ask(1), 0),
    ],
)
def test_how_many_pods_one_card_takes(policy, wanted, count):
    assert how_many(policy, wanted, node("n", 16 * GI)) == count


@pytest.mark.parametrize("policy", ["limits: {memory: 10Gi}", "quota: {memory: 10Gi}"])
def test_a_percent_keeps_to_the_cards_on_which_it_stays_within_the_bound(policy):
    world = World(MIXED, policy=policy)
    assert world.refusal(pod(ask(percent=50, models=("A100",)))) == Reason.OVER_LIMIT.value
    assert world.cards_for(pod(ask(percent=50))) == ["t4"]


def test_a_quota_is_per_namespace_says_what_is_held_and_wakes_its_pods():
    world = World(MIXED, policy="quota: {memory: 4Gi}")
    first = pod(ask(3 * GI))
    world.place(first)
    world.place(pod(ask(3 * GI), namespace="other"))
    assert "needs 2Gi of memory, and namespace default holds 3Gi of its 4Gi" in world.refusal(
        pod(ask(2 * GI), name="next")
    )
    world.scheduler.remove_pod(first)
    assert world.woken() == ["next"]


def test_a_pod_that_alone_is_over_the_quota_is_told_that_waiting_does_not_help():
    refusal = World(MIXED, policy="quota: {core: 50}").refusal(pod(ask(GI, core=100)))
    assert "needs 100% of a card's compute, and namespace default holds 0% of its 50%" in refusal
    assert refusal.endswith("the pod alone is over the quota, so ask for less")


def test_a_percent_is_of_what_the_reserve_leaves():
    choice = World(node("n", 16 * GI), policy=CARDS + "reserve: 2Gi").place(pod(ask(percent=50)))
    assert choice.placement.containers["main"][0].memory_mib == 7 * GI


def test_the_placement_tells_the_agent_of_an_overcommit_and_only_then():
    assert World(MIXED).place(pod(ask(GI))).placement.overcommit == {}
    choice = World(node("n", 16 * GI), policy=CARDS + "overcommit: {core: 2}").place(pod(ask(GI)))
    assert choice.placement.overcommit == {"n-0": records.Limit(16 * GI, 200)}


def test_a_card_kept_to_one_namespace_changes_hands_once_it_is_empty():
    world = World(node("n", 16 * GI), policy=CARDS + "oneNamespace: true")
    tenants = [pod(ask(GI)), pod(ask(GI))]
    for running in tenants:
        world.place(running)
    stranger = pod(ask(GI), namespace="other")
    for running in tenants:
        assert world.refusal(stranger) == Reason.OTHER_NAMESPACE.value
        world.scheduler.remove_pod(running)
    world.place(stranger)


def test_tightening_keeps_the_tenants_and_takes_no_more():
    world = World(node("n", 16 * GI))
    world.place(pod(ask(12 * GI)))
    world.policies = helpers.policies(CARDS + "reserve: 8Gi")
    assert world.refusal(pod(ask(1))) == Reason.NO_MEMORY.value
    assert world.used()["n-0"].memory_mib == 12 * GI


def test_a_policys_strategy_wins_over_the_pods():
    world = World(node("n", 16 * GI, 16 * GI), policy="strategy: binpack")
    assert {world.cards_for(pod(ask(GI), strategy="spread"))[0] for _ in range(2)} == {"n-0"}


@pytest.mark.parametrize("strategy", ["least-waste", "binpack", "spread"])
@pytest.mark.parametrize(
    ("links", "chosen"),
    [
        ([(None, 0), (1, 1), (None, 0), (1, 0)], {"1", "3"}),
        ([(None, 0), (None, 1), (None, 2), (None, 1)], {"1", "3"}),
        ([(0, 0), (0, 1), (0, 1), (None, 0)], {"1", "2"}),
    ],
    ids=["NVLink before NUMA", "NUMA", "NUMA within NVLink"],
)
def test_several_cards_are_joined_if_they_can_be(links, chosen, strategy):
    cards = [card(str(n), nvlink=nvlink, numa=numa) for n, (nvlink, numa) in enumerate(links)]
    assert set(World(node("n", *cards)).cards_for(pod(whole(), whole(), strategy=strategy))) == chosen


def test_a_pod_without_a_gpu_keeps_off_gpu_nodes_while_it_can():
    cpu_nodes = [node("cpu-1"), node("cpu-2")]
    for cpu_node in cpu_nodes:
        cpu_node.metadata.annotations.clear()
    world = World(node("gpu", 16 * GI), *cpu_nodes)
    plain = objects.Pod(
        objects.Metadata(name="plain", uid="plain"), objects.PodSpec([objects.Container("app")])
    )
    assert world.filter(plain).nodes == ["cpu-1", "cpu-2"]
    assert world.place(plain, ["gpu"]).placement.containers == {}


def test_a_whole_card_asked_for_in_mib_is_not_shared_either():
    world = World(node("n", 24 * GI), policy=CARDS + "overcommit: {memory: 2, core: 2}")
    world.place(pod(ask(8 * GI, core=30)))
    assert world.refusal(pod(ask(24 * GI, core=100))) == Reason.NO_MEMORY.value


def test_percents_on_several_cards_are_judged_as_if_all_were_of_one_size():
    world = World(node("n", 16 * GI, 40 * GI), policy="quota: {memory: 60Gi}")
    assert world.refusal(pod(whole(), whole())) == Reason.OVER_LIMIT.value


LEVELS = node(
    "n",
    card("old"),
    card("watched", level="watched"),
    card("mps", level="mps", also=("watched",)),
    card("driver", level="driver", also=("watched",)),
    card("both", level="driver", also=("mps", "watched")),
)


@pytest.mark.parametrize(
    ("level", "cards"),
    [
        ("watched", {"watched", "mps", "driver", "both"}),
        ("mps", {"mps", "both"}),
        ("driver", {"driver", "both"}),
    ],
)
def test_a_required_level_must_be_in_force_on_the_card(level, cards):
    world = World(LEVELS, policy=f"require: {{level: {level}}}")
    choices = [world.place(pod(whole())) for _ in cards]
    assert {choice.placement.containers["main"][0].uuid for choice in choices} == cards
    assert {choice.placement.level for choice in choices} == {level}
    assert world.refusal(pod(whole())) == Reason.NO_MEMORY.value


def test_a_missing_level_is_named():
    assert World(MIXED, policy="require: {level: driver}").refusal(pod(ask(GI))) == Reason.NO_LEVEL.value
    assert "MPS cannot cap" in World(LEVELS, policy="require: {level: mps}").refusal(pod(ask(GI), ask(GI)))


def test_a_quota_judges_a_percent_by_the_cards_that_are_there_now():
    world = World(node("n", 8 * GI), policy="quota: {memory: 6Gi}")
    world.scheduler.recount()
    world.scheduler.put_node(node("n", 16 * GI))
    assert "the pod needs 8Gi" in world.refusal(pod(ask(percent=50)))
