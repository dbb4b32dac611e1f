"""What `why` says of gangs, queues, kept room and disruption budgets."""

import msgspec

from cli.diagnose import answers, facts, printer
from gpuslice.api import names, objects, records
from tests.cli.diagnose.test_why import REFUSED
from tests.extender.teams import Teams, budget, controlled, gang, nodes, pod, pods, queue

ROOMY = {"allocatable": {"pods": "99"}}


def why(world, one):
    known = facts.Facts(one, REFUSED, world.nodes, list(world.live.values()), world.policies)
    known.budgets = world.budgets
    return "\n".join(printer.lines(answers.answer(known)))


def test_a_gang_is_told_how_many_members_fit_and_never_to_delete_its_own():
    world = Teams(*nodes(2, 2, **ROOMY))
    world.create(pod("other"))
    text = why(world, world.create(*gang("train", 4))[0])
    assert "is waiting: gang 'train' waits: 3 of 4 members fit" in text
    assert [line.strip() for line in text.splitlines() if "$" in line] == [
        "$ kubectl delete pod -n default other"
    ]


def test_a_gang_that_lacks_members_says_so():
    world = Teams(*nodes(2, 2, **ROOMY))
    assert "waits for its members: 2 of 4 exist" in why(world, world.create(*gang("train", 4)[:2])[0])


def test_a_pod_is_not_told_to_delete_a_pod_of_its_own_controller():
    world = Teams(*nodes(1, 1, **ROOMY))
    text = why(world, world.create(*controlled(*pods("job", 2)))[1])
    assert "Wait for default/job-0 to end" in text
    assert "kubectl delete" not in text


def test_a_budget_that_blocks_is_named_and_its_pod_is_not_to_be_deleted():
    world = Teams(*nodes(1, 1, **ROOMY), budgets=[budget("b", 0)])
    text = why(world, world.create(pod("b/kept"), pod("a/urgent", priority=5))[1])
    assert "PodDisruptionBudget b/keep protects them: it allows 0 disruptions now" in text
    assert "kubectl delete" not in text


def test_the_queue_and_the_place_in_line():
    world = Teams(*nodes(1, 2, **ROOMY), policy=[queue("a", 1), queue("b", 1, "minRuntime: 900000h")])
    world.create(*pods("b/x", 2))
    late, owner = world.create(pod("b/late"), pod("a/owner"))
    assert "queue 'b' holds 2 cards; its guarantee is 1 card\n  the pod would have to borrow" in why(
        world, late
    )
    assert "it is number 2 in line for freed room, after a/owner" in why(world, late)
    assert "within the guarantee\n  it is first in line for freed room\n  it will evict" in why(world, owner)


def test_a_limit_comes_with_the_least_that_would_do():
    world = Teams(*nodes(1, 4, **ROOMY), policy=queue("a", more="limit: {cards: 2}"))
    text = why(world, world.create(pod("a/x"), pod("a/y", 2))[1])
    assert "over the limit of queue 'a'" in text
    assert "In Queue 'a', raise limit.cards to 3" in text


def test_kept_room_is_told_to_both_sides():
    world = Teams(*nodes(1, 2, **ROOMY))
    large = pod("large", 2)
    large.metadata.creation_timestamp = "2020-01-01T00:00:00Z"
    world.create(pod("small"), large)
    behind = pod("behind")
    assert "room on n0 is kept for it, as it has waited long" in why(world, large)
    assert "is waiting: the room is kept for another pod" in why(world, behind)
    assert "room on n0 is kept for default/large, which has waited long" in why(world, behind)


def test_a_nomination_that_has_expired_is_not_waited_for():
    world = Teams(*nodes(1, 1, **ROOMY))
    _, waiting = world.create(pod("a"), pod("b"))
    nomination = records.Nomination("n0", records.Placement({"main": (records.Share("n0-0", 1),)}), expires=1)
    annotations = waiting.metadata.annotations | {names.NOMINATION: records.encode(nomination)}
    waiting.metadata = msgspec.structs.replace(waiting.metadata, annotations=annotations)
    assert "has preempted" not in why(world, waiting)


def test_an_owner_is_told_why_it_cannot_evict_for_cpu():
    world = Teams(*nodes(1, 1, allocatable={"cpu": "8", "pods": "9"}), policy=[queue("a", 1), queue("b")])
    borrower, owner = pod("b/x"), pod("a/y")
    for one in (borrower, owner):
        one.spec.containers[0].resources.requests["cpu"] = "6"
    world.create(borrower)
    assert "evicts nobody" not in why(world, owner)
    owner.spec.containers[0].ports = (objects.Port(8080),)
    assert "it evicts nobody on a node that lacks its CPU" in why(world, owner)
