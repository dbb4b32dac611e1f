"""A pod whose shares need a long search is refused at first, and placed once another thread has searched."""

import pytest

from extender.allocator import allocate
from extender.scheduler import cycle
from gpuslice.api import reasons
from tests import builders
from tests.builders import GI, ask
from tests.extender.helpers import World

UNDECIDED = reasons.Reason.TOO_COMPLEX.value


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(allocate, "_SHORT_SEARCH", 1)
    made = World()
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
