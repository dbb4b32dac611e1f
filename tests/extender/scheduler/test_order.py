"""Who gets the room that comes free, whichever pod kube-scheduler happens to ask about first."""

import hypothesis
from hypothesis import strategies as st

from extender.allocator import backtracking
from extender.scheduler import cycle
from tests.builders import GI, ask, node, pod
from tests.extender.helpers import World


def full_world(*waiting):
    world, holder = World(node("n", 4 * GI)), pod(ask(4 * GI))
    world.place(holder)
    for refused in waiting:
        world.refusal(refused)
    world.scheduler.remove_pod(holder)
    return world


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), min_size=1, max_size=7), st.randoms()
)
def test_of_the_pods_that_fit_the_highest_priority_goes_first_and_then_the_oldest(wishes, rng):
    pods = [pod(ask(size * GI), priority=priority) for priority, size in wishes]
    expected, free = set(), 4
    for index in sorted(range(len(pods)), key=lambda index: -wishes[index][0]):
        if wishes[index][1] <= free:
            expected.add(index)
            free -= wishes[index][1]
    world, served = full_world(*pods), set()
    for index in rng.sample(range(len(pods)), len(pods)):
        if rng.random() < 0.2:
            world.woken()
        if world.filter(pods[index]).nodes:
            world.bind(pods[index], "n")
            served.add(index)
    assert served == expected


def test_a_new_pod_does_not_overtake_and_the_pod_whose_turn_it_is_gets_woken():
    world = full_world(pod(ask(4 * GI), name="old"), pod(ask(4 * GI)))
    assert not world.filter(pod(ask(GI))).nodes
    assert (world.woken(), world.woken()) == (["old"], [])


def test_a_pod_that_does_not_come_for_its_room_loses_its_turn():
    world = full_world(pod(ask(4 * GI), name="old"), pod(ask(4 * GI), name="next"))
    assert world.woken() == ["old"]
    world.now += cycle.TURN_SECONDS
    world.scheduler.expire(world.now)
    assert world.woken() == ["next"]


def test_a_pod_whose_search_gave_up_is_not_searched_at_length_at_each_retry(monkeypatch):
    budgets = []

    def give_up(_view, _demand, budget):
        budgets.append(budget.steps)
        raise backtracking.OutOfSteps

    monkeypatch.setattr(backtracking, "search", give_up)
    world = World(node("n", *[24 * GI] * 64))
    hard = pod(containers={f"c{n}": [ask(4000 + n * 7919 % 4250)] for n in range(256)})

    def longest_search():
        budgets.clear()
        world.place(small := pod(ask(64)))
        world.scheduler.remove_pod(small)
        assert "too many ways" in world.refusal(hard)
        return max(budgets)

    first, second = longest_search(), longest_search()
    world.now += cycle.SEARCH_PAUSE_SECONDS
    assert (first, longest_search()) == (100 * second, 100 * second)


def test_a_pod_with_preferences_keeps_its_turn_until_it_is_bound():
    world = World(node("a", GI), node("b", GI))
    holders, waiting = ([pod(ask(GI)) for _ in range(count)] for count in (2, 3))
    waiting[0].spec.topology_spread_constraints = [{"whenUnsatisfiable": "ScheduleAnyway"}]
    for holder in holders:
        world.place(holder)
    for refused in waiting:
        world.refusal(refused)
    for holder in holders:
        world.scheduler.remove_pod(holder)
    offered = world.filter(waiting[0]).nodes
    assert world.woken() == [waiting[1].metadata.name]
    world.bind(waiting[0], offered[-1])


def test_a_turn_gives_way_to_a_pod_that_is_ahead_and_was_not_offered_that_node_before():
    world = full_world(low := pod(ask(4 * GI), name="low"))
    assert world.woken() == ["low"]
    assert world.filter(pod(ask(4 * GI), priority=900)).nodes == ["n"]
    assert not world.filter(low).nodes
