import pytest

from gpuslice.api import names, pod_allocations, reasons, records
from tests.builders import GI, ask, bound, card, node, pod, whole
from tests.extender.helpers import World

Reason = reasons.Reason
MIXED = node(
    "n", card("a10"), card("t4", 16 * GI, "Tesla T4"), card("a100", 80 * GI, "NVIDIA A100-SXM4-80GB")
)


def test_a_percent_is_of_the_chosen_card_and_rounds_down():
    choice = World(node("n", 15_361)).place(pod(ask(percent=33, core=10)))
    assert choice.placement.containers == {"main": (records.Share("n-0", 5069, 10),)}


def test_shares_keep_the_order_of_their_asks():
    choice = World(node("n", 8 * GI, 8 * GI)).place(pod(ask(GI), ask(4 * GI)))
    assert [share.memory_mib for share in choice.placement.containers["main"]] == [GI, 4 * GI]


@pytest.mark.parametrize("strategy", ["binpack", "spread"])
def test_two_pods_of_one_and_a_half_cards_fill_three(strategy):
    world = World(node("n", 24 * GI, 24 * GI, 16 * GI), policy=f"strategy: {strategy}")
    for _ in range(2):
        world.place(pod(whole(), ask(percent=50, core=50)))
    assert [load.core for load in world.used().values()] == [100, 100, 100]


def test_a_pod_that_defeats_the_greedy_order_is_still_placed():
    sizes = dict(zip("abcdef", (5, 4, 3, 3, 3, 2), strict=True))
    world = World(node("n", 10 * GI, 10 * GI), policy="strategy: binpack")
    world.place(pod(containers={name: [ask(size * GI)] for name, size in sizes.items()}))
    assert [load.memory_mib for load in world.used().values()] == [10 * GI, 10 * GI]


@pytest.mark.parametrize(
    ("arrangement", "strategy", "cards"),
    [("together", "spread", 1), ("apart", "binpack", 2), ("any", "binpack", 1), ("any", "spread", 2)],
)
@pytest.mark.parametrize("source", ["pod", "policy"])
def test_arrangement_of_containers(arrangement, strategy, cards, source):
    world = World(MIXED, policy=f"containers: {arrangement}" if source == "policy" else ())
    own = arrangement if source == "pod" else None
    asked = pod(containers={"a": [ask(GI)], "b": [ask(2 * GI)]}, arrangement=own, strategy=strategy)
    assert len(set(world.cards_for(asked))) == cards


def test_a_pod_cannot_contradict_its_policys_arrangement():
    world = World(MIXED, policy="containers: together")
    assert "keeps them together" in world.refusal(pod(ask(GI), arrangement="apart"))


@pytest.mark.parametrize("strategy", ["binpack", "spread"])
def test_an_init_container_reuses_its_pods_room(strategy):
    world = World(node("n", 8 * GI, 8 * GI))
    containers = {"side": [ask(GI)], "init": [ask(3 * GI)], "app": [ask(4 * GI)]}
    world.place(pod(containers=containers, roles={"side": "sidecar", "init": "init"}, strategy=strategy))
    assert sum(load.memory_mib for load in world.used().values()) == 5 * GI


def test_an_init_container_counts_where_it_needs_more():
    world = World(node("n", 8 * GI))
    containers = {"side": [ask(GI)], "init": [ask(7 * GI)], "app": [ask(GI, core=40)]}
    world.place(pod(containers=containers, roles={"side": "sidecar", "init": "init"}))
    assert world.used() == {"n-0": pod_allocations.CardAmount(8 * GI, 40, 2)}


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"models": ("a10",)}, "a10"),
        ({"models": ("A100",)}, "a100"),
        ({"exclude_models": ("t4", "A10")}, "a100"),
        ({"uuids": ("GPU-A100",)}, "a100"),
        ({"exclude_uuids": ("t4", "a100")}, "a10"),
    ],
)
def test_selection(select, expected):
    assert World(MIXED).cards_for(pod(ask(GI), select=records.Selector(**select))) == [expected]
    assert World(MIXED).cards_for(pod(ask(GI, **select))) == [expected]


def test_a_pods_selection_narrows_its_policy_and_never_widens_it():
    world = World(MIXED, policy="require: {models: [A10, A100]}")
    assert world.cards_for(pod(ask(GI), select=records.Selector(models=("T4", "A100")))) == ["a100"]
    assert world.refusal(pod(ask(GI), select=records.Selector(models=("T4",)))) == Reason.NO_MATCH.value


def test_binpack_fills_a_card_and_a_node_first_and_spread_takes_the_emptiest():
    def cards(strategy):
        world = World(node("a", 8 * GI, 8 * GI), node("b", 8 * GI, 8 * GI), policy=f"strategy: {strategy}")
        return [world.cards_for(pod(ask(4 * GI)))[0] for _ in range(4)]

    assert cards("binpack") == ["a-0", "a-0", "a-1", "a-1"]
    assert cards("spread") == ["a-0", "b-0", "a-1", "b-1"]


@pytest.mark.parametrize(
    ("tenants", "asked", "reason"),
    [
        ([], pod(ask(GI, models=("H100",))), Reason.NO_MATCH),
        ([], pod(ask(17 * GI)), Reason.TOO_LARGE),
        ([], pod(ask(GI), ask(GI), ask(GI)), Reason.TOO_FEW_CARDS),
        ([], pod(ask(9 * GI)), Reason.UNHEALTHY),
        ([ask(7 * GI)], pod(ask(2 * GI)), Reason.NO_MEMORY),
        ([ask(GI, core=80)], pod(ask(GI, core=30)), Reason.NO_CORE),
        ([ask(1)] * 32, pod(ask(1)), Reason.CROWDED),
        ([], pod(containers={"a": [ask(5 * GI)], "b": [ask(5 * GI)]}), Reason.NO_COMBINATION),
    ],
)
def test_a_refusal_names_what_is_in_the_way(tenants, asked, reason):
    world = World(node("n", 8 * GI, card("broken", 16 * GI, healthy=False)))
    for tenant in tenants:
        world.place(pod(tenant))
    assert world.refusal(asked) == reason.value


def test_a_node_without_a_readable_inventory_takes_nothing():
    silent, garbled, newer = node("silent"), node("garbled"), node("newer")
    silent.metadata.annotations.clear()
    garbled.metadata.annotations[names.INVENTORY] = '{"v":1,"cards":[{'
    newer.metadata.annotations[names.INVENTORY] = '{"v":2,"cards":[]}'
    refused = (
        World(silent, garbled, newer).filter(pod(ask(GI)), ["silent", "garbled", "newer", "unseen"]).refused
    )
    assert [Reason(why) for why in refused.values()] == [
        Reason.NO_AGENT,
        Reason.BAD_INVENTORY,
        Reason.BAD_INVENTORY,
        Reason.NO_AGENT,
    ]


@pytest.mark.parametrize("placement", ["{", '{"v":9}', '{"v":1,"containers":{}}'])
def test_an_unreadable_placement_closes_its_node_and_no_other(placement):
    world = World(node("a", 8 * GI), node("b", 8 * GI))
    corrupt = bound(pod(ask(GI)), "a", placement)
    world.scheduler.put_pod(corrupt)
    assert world.cards_for(pod(ask(8 * GI))) == ["b-0"]
    assert world.filter(pod(ask(GI))).refused["a"] == Reason.BAD_PLACEMENT.value
    world.scheduler.remove_pod(corrupt)
    assert world.cards_for(pod(ask(GI))) == ["a-0"]


@pytest.mark.parametrize("intent", [None, "nonsense", '{"v":1,"containers":{"other":[{"memoryMiB":1}]}}'])
def test_a_pod_without_a_sound_intent_waits_with_the_fix(intent):
    asked = pod(ask(GI))
    asked.metadata.annotations = {names.INTENT: intent} if intent else {}
    assert "create the pod again" in World(MIXED).refusal(asked)


def test_the_best_node_is_taken_only_if_the_scheduler_offers_it():
    world = World(
        node("best", 4 * GI), node("next", 8 * GI), node("last", 16 * GI), policy="strategy: binpack"
    )
    assert world.filter(pod(ask(4 * GI)), ["last", "next"]).nodes == ["next"]
    assert world.filter(pod(ask(4 * GI)), ["last", "best"]).nodes == ["best"]


def test_among_many_alike_nodes_the_odd_one_and_a_named_card_are_found():
    nodes = [node(f"n{n}", 8 * GI if n != 170 else 9 * GI) for n in range(300)]
    assert World(*nodes).cards_for(pod(ask(9 * GI))) == ["n170-0"]
    assert World(*nodes).cards_for(pod(ask(GI, uuids=("n250-0",)))) == ["n250-0"]
