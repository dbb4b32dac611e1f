import collections

import msgspec
import pytest

from gpuslice.api import objects
from tests.builders import GI, ask, node
from tests.extender.allocator.test_mig import instance
from tests.extender.teams import Teams, nodes, pods


def replicas(count, revision="v1", name="web", **options):
    made = pods(f"{name}-{revision}", count, share=ask(GI), labels={"pod-template-hash": revision}, **options)
    for one in made:
        one.metadata.owner_references = [objects.Owner("ReplicaSet", f"{name}-{revision}", revision, True)]
    return made


def pods_per_card(world):
    return sorted(amount.containers for amount in world.used().values())


@pytest.mark.parametrize("strategy", ["least-waste", "binpack"])
@pytest.mark.parametrize(
    ("wish", "expected"), [("any", [6]), ("prefer-apart", [1, 1, 2, 2]), ("apart", [1] * 4)]
)
def test_replicas_go_to_different_cards(strategy, wish, expected):
    world = Teams(*nodes(2, 2), policy=f"strategy: {strategy}")
    world.create(*replicas(6, replicas=wish))
    assert pods_per_card(world) == expected


def test_the_stricter_of_the_pods_wish_and_its_policys_applies():
    world = Teams(*nodes(1, 2), policy="replicas: apart")
    *_, last = world.create(*replicas(3, replicas="prefer-apart"))
    assert "have a replica of the pod" in world.told(last)


def test_a_rollout_keeps_off_the_old_pods_cards_until_they_are_ending():
    world = Teams(*nodes(1, 2), policy="replicas: apart")
    old, _ = world.create(*replicas(2))
    (new,) = world.create(*replicas(1, "v2"))
    assert not world.node_of(new)
    live = world.live[old.metadata.uid]
    ending = msgspec.structs.replace(live.metadata, deletion_timestamp="2030-01-01T00:00:00Z")
    world.scheduler.put_pod(objects.Pod(ending, live.spec))
    world.wait(1)
    assert world.node_of(new)


def test_other_workloads_and_namespaces_are_no_replicas():
    world = Teams(*nodes(1, 1), policy="replicas: apart")
    (elsewhere,) = replicas(1)
    elsewhere.metadata.namespace = "other"
    world.create(*replicas(1), *replicas(1, name="api"), elsewhere, *pods("bare", 2, share=ask(GI)))
    assert pods_per_card(world) == [5]


def test_the_instances_of_one_card_fail_together_and_so_count_as_one():
    cards = [instance(f"{parent}{n}", 1, 10, parent) for parent in "pq" for n in range(2)]
    world = Teams(node("n", *cards))
    world.create(*replicas(3, replicas="apart"))
    assert collections.Counter(uuid[0] for uuid in world.used()) == {"p": 1, "q": 1}
