import pytest

from gpuslice.api import names
from tests.extender.teams import Teams, gang, nodes, pod, pods

AFTER = "kind: Settings\nreserveAfter: 10m"
SAFE = {names.SAFE_TO_EVICT: "true"}


def starved(policy=AFTER):
    world = Teams(*nodes(1, 4), policy=policy)
    small = list(world.create(*pods("small", 4)))
    world.create(pod("large", 4))
    return world, small


@pytest.mark.parametrize(("policy", "minutes"), [(AFTER, 13), ((), None)])
def test_a_large_pod_amid_a_stream_of_small_ones_starts_after_the_longest_small_run(policy, minutes):
    world, small = starved(policy)
    started = None
    for minute in range(1, 30):  # each small pod runs for four minutes
        world.wait(60)
        world.end(small.pop(0))
        small += world.create(pod(f"new-{minute}"))
        started = started or (minute if world.running("large") else None)
    assert (started, world.evicted) == (minutes, [])


def test_kept_room_is_lent_to_a_pod_that_may_be_evicted_and_taken_back_when_the_rest_is_free():
    world, small = starved()
    world.wait(600)
    world.end(small[0])
    assert world.told(*world.create(pod("plain"))) == "the room is kept for another pod or gang that waits"
    world.create(pod("lent", annotations=SAFE))
    world.end(*small[1:3])
    assert (world.running(), world.evicted) == (["lent", "small-3"], [])
    world.end(small[3])
    assert (world.running(), world.evicted) == (["large"], ["lent"])


@pytest.mark.parametrize(("deadline", "runs"), [(600, True), (601, False)])
def test_kept_room_is_lent_to_a_pod_that_must_end_soon(deadline, runs):
    world, small = starved()
    world.wait(600)
    world.end(small[0])
    short = pod("short")
    short.spec.active_deadline_seconds = deadline
    world.create(short)
    assert bool(world.running("short")) == runs


def test_a_higher_priority_may_take_kept_room():
    world, small = starved()
    world.wait(600)
    world.end(small[0])
    world.create(pod("urgent", priority=1))
    assert world.running("urgent")


def test_no_room_is_kept_for_a_pod_that_would_not_fit_an_empty_cluster():
    world = Teams(*nodes(1, 2), policy=AFTER)
    world.create(pod("huge", 3), *gang("g", 3))
    world.wait(600)
    world.create(pod("small"))
    assert world.running() == ["small"]


def test_a_node_that_comes_free_is_kept_before_a_pod_behind_takes_it():
    world = Teams(*nodes(4, 1), policy=AFTER)
    running = world.create(*pods("old", 4))
    world.create(*gang("g", 2))
    world.wait(600)
    world.create(*pods("behind", 2))
    kept = world.scheduler.snapshot().kept.cards
    for one in [one for one in running if world.node_of(one) not in kept]:
        world.end(one)
    assert (world.running("g"), world.running("behind")) == (["g-0", "g-1"], [])


def test_room_is_not_kept_for_ever_beside_pods_that_never_end():
    world, small = starved()
    world.wait(600)
    world.end(small[0])
    world.create(pod("behind"))
    assert not world.running("behind")
    world.wait(3600)
    assert world.running("behind")


def test_two_large_pods_do_not_take_turns_at_keeping_room_beside_a_pod_that_never_ends():
    world = Teams(*nodes(1, 4), policy=AFTER)
    world.create(pod("service"), *pods("large", 2, 4))
    hours_kept = 0
    for _ in range(100):
        world.wait(3600)
        hours_kept += bool(world.scheduler.snapshot().kept)
    assert 1 <= hours_kept <= 5


def test_a_stream_of_loans_ends_once_the_pods_that_were_there_first_have_gone():
    world, small = starved()
    for minute in range(1, 20):
        world.wait(60)
        world.end(small.pop(0))
        (short := pod(f"new-{minute}")).spec.active_deadline_seconds = 600
        small += world.create(short)
    assert world.running("large")
