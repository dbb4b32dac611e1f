"""Node totals are never the limit that binds."""

import random

import pytest

from agent.controllers import capacity_publisher
from gpuslice.api import names, reasons
from gpuslice.text import units
from policies.api import node_capacity
from tests.builders import GI, ask, bound, card, node, pod
from tests.extender import helpers


def asking(rng):
    """An ask, and the resources that a user would have written for it."""
    percent, mib = rng.choice([1, 3, 10, 33, 50, 100]), rng.choice([1, 100, 700])
    return rng.choice(
        [
            (ask(percent=percent), {names.MEMORY_PERCENT: percent, names.CARDS: 1}),
            (ask(percent=percent, core=percent), {names.PERCENT: percent}),
            (ask(mib, core=percent), {names.MEMORY: mib * units.MIB, names.CORE: percent, names.CARDS: 1}),
        ]
    )


@pytest.mark.parametrize(
    "policy", ["", "reserve: 51Mi\nmaxContainers: 200", "overcommit: {memory: 1.5, core: 3}"]
)
def test_whatever_the_extender_grants_is_within_the_totals(policy):
    cards = [card("a", 199), card("b", 2 * GI)]
    for seed in range(10):
        rng, granted = random.Random(seed), dict.fromkeys(node_capacity.RESOURCES, 0)
        world = helpers.World(node("n", *cards), policy=f"kind: CardPolicy\n{policy}")
        kinds = [asking(rng) for _ in range(2)]
        while kinds:
            request, written = kind = rng.choice(kinds)
            if not world.filter(pod(request, strategy="binpack")).nodes:
                kinds.remove(kind)
                continue
            granted |= {name: granted[name] + amount for name, amount in written.items()}
        advertised = node_capacity.of_cards(cards, {}, world.policies)
        assert all(granted[name] <= advertised[name] for name in granted), (granted, advertised)


def test_a_total_makes_room_for_the_pods_of_a_vanished_card_and_falls_only_on_an_empty_node():
    both = node("n", 4 * GI, 4 * GI)
    running = pod(ask(3 * GI, uuids=("n-1",)))
    running.spec.containers[0].resources.limits[names.MEMORY] = "3Gi"
    live = [bound(running, *helpers.World(both).place(running))]

    def memory(pods):
        return (
            capacity_publisher.wanted(both, [card("n-0", 4 * GI)], pods, helpers.policies())[names.MEMORY]
            // 2**30
        )

    assert memory(live) == 7
    both.status.capacity = {names.MEMORY: "8Gi"}
    assert (memory(live), memory([])) == (8, 4)
    assert capacity_publisher.changes(both, {}) == {names.MEMORY: None}


def test_the_extender_waits_for_the_totals_to_follow_an_overcommit():
    advertising = node("n", 4 * GI, allocatable={names.MEMORY: "4Gi"})
    world = helpers.World(advertising, policy="kind: CardPolicy\novercommit: {memory: 2}")
    assert world.refusal(pod(ask(GI), name="early")) == reasons.Reason.TOTALS_BEHIND.value
    world.scheduler.put_node(node("n", 4 * GI, allocatable={names.MEMORY: "8Gi"}))
    assert world.woken() == ["early"]
