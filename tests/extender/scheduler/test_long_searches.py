"""A pod whose shares need a long search is refused at first, and placed once another thread has searched."""

import pytest

from extender.allocator import allocate
from extender.scheduler import cycle
from gpuslice.api import reasons, records
from tests import builders
from tests.builders import GI, ask
from tests.extender import helpers

UNDECIDED = reasons.Reason.TOO_COMPLEX.value


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(allocate, "_SHORT_SEARCH", 1)
    made = helpers.World()
    made.scheduler, made.names = cycle.Scheduler(lambda: made.policies, defer_searches=True), ["n"]
    made.scheduler.put_node(builders.node("n", 12 * GI, 12 * GI))
    return made


def hard(*gib, **options):
    return builders.pod(
        name="hard",
        strategy="binpack",
        containers={f"c{n}": [ask(size * GI)] for n, size in enumerate(gib)},
        **options,
    )


def test_it_is_placed_after_the_search_and_evicts_nobody_meanwhile(world):
    world.place(builders.pod(ask(1)))
    world.scheduler.put_node(builders.node("n", 12 * GI + 1, 12 * GI + 1))
    pod = hard(5, 5, 4, 4, 3, 3, priority=9)
    assert world.refusal(pod) == UNDECIDED
    assert (world.woken(), world.scheduler.may_preempt(pod)) == ([], False)
    assert [world.scheduler.search(0), world.scheduler.search(0)] == [True, False]
    assert world.woken() == ["hard"]
    assert sorted(world.cards_for(pod)) == ["n-0"] * 3 + ["n-1"] * 3


def test_what_was_found_does_not_hold_once_the_node_has_changed(world):
    pod = hard(5, 5, 4, 4, 3, 3)
    world.refusal(pod)
    world.scheduler.search(0)
    world.scheduler.put_node(builders.node("n", 11 * GI + 512, 12 * GI + 512))
    assert world.refusal(pod) == UNDECIDED
    world.scheduler.search(0)
    assert world.refusal(pod) == reasons.Reason.NO_COMBINATION.value
    assert not world.scheduler.search(0)


def test_a_search_that_gave_up_is_not_repeated_at_once(world, monkeypatch):
    monkeypatch.setattr(allocate, "_LONG_SEARCH", 2)
    pod = hard(5, 5, 4, 4, 3, 3)
    for world.now, searches in ((0, True), (1, False), (cycle.SEARCH_PAUSE_SECONDS, True)):
        assert world.refusal(pod) == UNDECIDED
        assert world.scheduler.search(world.now) == searches


def test_only_its_first_search_holds_up_preemption_and_wakes_a_pod_that_does_not_fit(world):
    world.place(builders.pod(ask(1)))
    pod = hard(5, 5, 4, 4, 3, 3, priority=9)
    for mib, is_first in ((600, True), (601, False)):
        world.scheduler.put_node(builders.node("n", 11 * GI + mib, 12 * GI + mib))
        assert world.refusal(pod) == UNDECIDED
        assert world.scheduler.may_preempt(pod) != is_first
        assert world.scheduler.search(0)
        assert world.woken() == ["hard"] * is_first


def test_room_is_made_for_a_pod_of_a_queue_only_after_its_search(world):
    world.policies = helpers.policies("kind: Queue\nmatch: {namespaces: [default]}\nguarantee: {cards: 2}")
    world.scheduler.put_node(builders.node("n", 25 * GI + 512, 12 * GI + 512))
    world.place(builders.pod(ask(14 * GI)))
    assert world.refusal(hard(5, 5, 4, 4, 3, 3, priority=9)) == UNDECIDED
    assert world.scheduler.make_room(5, list) is None
    world.scheduler.search(5)
    assert len(world.scheduler.make_room(10, list).victims) == 1


def test_the_room_that_a_search_has_found_is_kept_although_a_neighbour_comes(world):
    world.scheduler.put_node(builders.node("n", 12 * GI + 8, 12 * GI + 8))
    pod = hard(5, 5, 4, 4, 3, 3)
    assert world.refusal(pod) == UNDECIDED
    world.scheduler.search(0)
    world.refusal(builders.pod(ask(GI)))
    world.place(builders.pod(ask(1)))
    assert sorted(world.cards_for(pod)) == ["n-0"] * 3 + ["n-1"] * 3


@pytest.mark.parametrize("change", ["a stranger", "a smaller card", "another node"])
def test_the_same_cards_are_not_taken_again_once_they_will_not_do(world, change):
    pod = hard(5, 5, 4, 4, 3, 3)
    world.refusal(pod)
    world.scheduler.search(0)
    if change == "a stranger":
        shares = {"main": (records.Share("n-0", 512, 0),)}
        world.scheduler.put_pod(builders.bound(builders.pod(ask(512)), "n", records.Placement(shares)))
    if change == "a smaller card":
        world.scheduler.put_node(builders.node("n", 11 * GI + 512, 12 * GI + 512))
    if change == "another node":
        world.scheduler.put_node(builders.node("m", 12 * GI, 12 * GI))
        world.names = ["m"]
    world.refusal(pod)
    assert pod.metadata.uid not in world.scheduler.snapshot().ledger.claims


def test_what_was_found_on_a_node_goes_with_it(world):
    world.refusal(hard(5, 5, 4, 4, 3, 3))
    world.scheduler.search(0)
    (found,) = world.scheduler.snapshot().searches.values()
    assert list(found) == ["n"]
    world.scheduler.remove_node(builders.node("n"))
    assert not found
