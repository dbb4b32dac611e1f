import pytest

from gpuslice.api import records
from tests.builders import GI, ask, card, node
from tests.extender.teams import Teams, pod, pods, queue


def instance(name, slices, gib, parent="p"):
    return card(name, gib * GI, f"A100 MIG {slices}g.{gib}gb", mig=records.Mig(parent, slices))


def seven():
    return node("n", *(instance(f"i{n}", 1, 10) for n in range(7)))


def test_two_pods_share_an_instance_and_a_third_waits_although_the_card_has_room():
    world = Teams(node("n", instance("large", 3, 40), instance("small", 2, 20)))
    *_, third = world.create(*pods("x", 3, share=ask(8 * GI, models=("2g.20gb",))))
    assert (world.running(), list(world.used())) == (["x-0", "x-1"], ["small"])
    assert "not enough free memory" in world.told(third)


def test_a_container_of_several_cards_gets_no_instances():
    world = Teams(seven())
    world.create(pod("two", 2))
    assert world.running() == []


@pytest.mark.parametrize(
    ("policy", "running"),
    [
        ("quota: {core: 100}", 7),
        ("quota: {core: 30}", 2),
        (queue("a", more="limit: {cards: 1}"), 7),
        (queue("a", more="limit: {cards: 0.5}"), 3),
        (queue("a", more="limit: {core: 30}"), 2),
    ],
)
def test_an_instance_counts_as_its_part_of_a_card_also_after_a_restart(policy, running):
    world = Teams(seven(), node("plain", 80 * GI), policy=policy)
    world.names = ["n"]
    world.create(*pods("a/x", 7))
    world.restart()
    assert len(world.running()) == running


def test_a_quota_that_is_too_small_for_a_whole_card_leaves_the_pod_an_instance():
    world = Teams(node("plain", 80 * GI), node("n", instance("i", 3, 40)), policy="quota: {core: 90}")
    first, second = world.create(*pods("x", 2))
    assert (world.node_of(first), world.node_of(second)) == ("n", "")
    assert "compute would exceed the quota" in world.told(second)


def test_guarantees_are_measured_against_physical_cards():
    assert Teams(seven(), policy=queue("a", 2)).scheduler.snapshot().accounts.promised == pytest.approx(2)


@pytest.mark.parametrize(("level", "fits"), [("driver", True), ("preload", True), ("mps", False)])
def test_a_policy_can_require_any_hard_limit(level, fits):
    world = Teams(node("n", card("c", level=level, also=("watched",))), policy="require: {level: hard}")
    world.create(pod("x", share=ask(GI)))
    assert bool(world.running()) == fits


@pytest.mark.parametrize(
    "policy", ["kind: CardPolicy\nwithdraw: [GPU-p]", "require: {excludeUuids: [GPU-p]}"]
)
def test_a_cards_uuid_names_all_of_its_instances(policy):
    world = Teams(node("n", instance("a", 3, 40, "GPU-p"), instance("b", 3, 40, "GPU-q")), policy=policy)
    world.create(*pods("x", 2))
    assert list(world.used()) == ["b"]


@pytest.mark.parametrize("plain_gib", [24, 40])
def test_a_queues_limit_leaves_a_pod_the_instances_whatever_the_size_of_the_plain_cards(plain_gib):
    machines = node("plain", plain_gib * GI), node("n", instance("a", 1, 10), instance("b", 3, 40))
    world = Teams(*machines, policy=queue("a", more="limit: {cards: 0.7}"))
    world.create(*pods("a/x", 3))
    assert sorted(world.used()) == ["a", "b"]


def test_the_first_release_sees_an_instance_as_unhealthy():
    text = records.encode(inventory := records.Inventory((instance("a", 1, 10),)))
    assert ('"healthy":false' in text, records.decode(records.Inventory, text)) == (True, inventory)
