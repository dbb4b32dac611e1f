"""Which pods are moved for a waiting one, and where to."""

import itertools
import math
import random

import pytest

from extender.preemption import defragmenting
from extender.scheduler import replacements
from gpuslice.api import names, objects, records
from tests import builders
from tests.builders import GI, ask, whole
from tests.extender import teams
from tests.extender.controllers.upkeep import owned
from tests.extender.helpers import World


class Fragmented(World):
    """`cards` has the GiB of the pods on each card of 24Gi, by node."""

    def __init__(self, *nodes, edit=lambda pod: pod, allocatable=None, policy=()):
        made = [
            builders.node(f"n{n}", *[24 * GI] * len(its), allocatable=allocatable)
            for n, its in enumerate(nodes)
        ]
        super().__init__(*made, policy=policy)
        self.pods = {}
        for n, cards in enumerate(nodes):
            for card, sizes in enumerate(cards):
                for number, gib in enumerate(sizes):
                    pod = owned(builders.pod(ask(gib * GI), name=f"{n}/{card}/{number}"))
                    edit(pod)
                    placement = records.Placement({"main": (records.Share(f"n{n}-{card}", gib * GI),)})
                    self.pods[pod.metadata.uid] = builders.bound(pod, f"n{n}", placement)
                    self.scheduler.put_pod(self.pods[pod.metadata.uid])

    def plan(self, *waiting, budgets=()):
        for pod in waiting:
            self.scheduler.put_pod(pod)
        for pod in waiting:
            assert not self.filter(pod).nodes
        self.now += 100
        cluster, (job,) = self.scheduler.to_defragment(self.now, unasked=False)
        finder = replacements.finder(cluster.snapshot, lambda uid, _: self.pods[uid])
        self.blocking = defragmenting.blocking_budgets(cluster, job, finder, budgets)
        return defragmenting.plan(cluster, job, finder, budgets)

    def moved(self, *waiting, **options):
        plan = self.plan(*waiting, **options)
        return plan and sorted(move.claim.name for move in plan.moves)


def test_one_of_eight_small_pods_moves_for_a_whole_card():
    assert len(Fragmented([[10]] * 8).moved(builders.pod(whole()))) == 1


def test_one_large_pod_moves_rather_than_two_small_ones():
    assert Fragmented([[1, 1], [12], [4, 4, 4]]).moved(builders.pod(whole())) == ["0/1/0"]


def test_nothing_moves_without_a_new_place_for_each():
    assert Fragmented([[13], [13], [6, 14]]).moved(builders.pod(whole())) is None


def test_a_pod_of_two_cards_gets_both_on_one_node():
    assert Fragmented([[20], [2]], [[3], [4]]).moved(builders.pod(whole(), whole())) in (
        ["0/0/0", "0/1/0"],
        ["1/0/0", "1/1/0"],
    )


def test_a_gang_gets_room_for_all_of_its_members_or_nothing_moves():
    assert len(Fragmented([[8]] * 3).moved(*teams.gang("g", 2))) == 2
    assert Fragmented([[10]] * 3).moved(*teams.gang("g", 2)) is None


def cpu(amount):
    return lambda pod: pod.spec.containers[0].resources.requests.update(cpu=amount) or pod


def test_the_new_place_and_the_room_that_is_made_both_have_the_cpu():
    def moved(cpus):
        world = Fragmented([[10]], [[10]], edit=cpu("3"), allocatable={"cpu": cpus})
        return world.moved(cpu("4")(builders.pod(whole())))

    assert len(moved("6")) == 1
    assert moved("5") is None


def annotated(annotations):
    return lambda pod: pod.metadata.annotations.update(annotations)


@pytest.mark.parametrize(
    ("edit", "moves"),
    [
        (lambda pod: setattr(pod.metadata, "owner_references", ()), False),
        (lambda pod: owned(pod, "DaemonSet", {names.SAFE_TO_EVICT: "true"}), False),
        (lambda pod: owned(pod, "Job"), False),
        (lambda pod: owned(pod, "Job", {names.SAFE_TO_EVICT: "true"}), True),
        (lambda pod: owned(pod, "StatefulSet"), True),
        (annotated({names.SAFE_TO_EVICT: "false"}), False),
        (annotated({names.DO_NOT_DISRUPT: "true"}), False),
        (annotated({names.DO_NOT_DISRUPT: "false"}), True),
        (annotated({names.DO_NOT_DISRUPT: "true", names.BLOCKS_SCALE_DOWN: names.DO_NOT_DISRUPT}), True),
        (annotated({names.SAFE_TO_EVICT: "false", names.BLOCKS_SCALE_DOWN: names.DO_NOT_DISRUPT}), False),
        (annotated({names.GANG: "theirs", names.GANG_SIZE: "2"}), False),
        (lambda pod: pod.metadata.labels.update({names.KUEUE_ADMITTED: "main"}), False),
        (lambda pod: setattr(pod.spec, "priority", 1), False),
    ],
)
def test_which_pods_may_be_moved(edit, moves):
    assert bool(Fragmented([[10], [10]], edit=edit).moved(builders.pod(whole()))) == moves


def test_a_pod_whose_volume_may_not_follow_moves_only_within_its_node():
    def with_volume(pod):
        pod.spec.volumes = (objects.Volume(objects._VolumeClaim("data")),)

    assert Fragmented([[10]], [[10]], edit=with_volume).moved(builders.pod(whole())) is None
    assert Fragmented([[10], [10]], edit=with_volume).moved(builders.pod(whole()))


def test_replicas_that_must_be_apart_stay_apart():
    world = Fragmented([[10], [10]], policy="replicas: apart")
    assert world.moved(builders.pod(whole())) is None


def test_a_budget_counts_all_moves_together():
    world = Fragmented([[2, 2], [2, 2]])
    assert world.moved(builders.pod(whole()), budgets=[teams.budget("default", 1)]) is None
    assert [budget.key for budget in world.blocking] == ["default/keep"]
    assert (
        len(Fragmented([[2, 2], [2, 2]]).moved(builders.pod(whole()), budgets=[teams.budget("default", 2)]))
        == 2
    )


def test_the_new_place_is_held_for_the_controllers_next_pod_alone():
    world = Fragmented([[12], [12]])
    plan = world.plan(waiting := builders.pod(whole()))
    assert world.scheduler.hold_replacements(plan, math.inf, world.now, unasked=False)
    ((_, its),), (move,) = plan.preemption.plans, plan.moves
    assert world.scheduler.nominate(waiting, records.Nomination(*its.choice, math.inf), its)
    world.scheduler.remove_pod(world.pods[move.uid])

    assert not world.filter(builders.pod(ask(GI))).nodes
    assert not world.filter(owned(builders.pod(ask(2 * GI)))).nodes  # of another template
    assert world.cards_for(owned(builders.pod(ask(12 * GI)))) != world.cards_for(waiting)
    assert not world.filter(owned(builders.pod(ask(12 * GI)))).nodes
    assert [kind for *_, kind in world.scheduler.allocations()] == [None] * 3


def fewest_by_trying_all(cards, wanted):
    """For one pod on one card, sharing no code with the search."""

    def can_place(sizes, free):
        return not sizes or any(
            room >= sizes[0] and can_place(sizes[1:], [*free[:n], room - sizes[0], *free[n + 1 :]])
            for n, room in enumerate(free)
        )

    for count in range(1, defragmenting.MOST_MOVES + 1):
        for n, sizes in enumerate(cards):
            for going in itertools.combinations(sizes, count):
                free = [24 - sum(its) for its in cards]
                free[n] += sum(going) - wanted
                if free[n] >= 0 and can_place(going, free):
                    return count
    return None


def test_the_moves_are_the_fewest_and_overcommit_no_card():
    rng, counts = random.Random(5), []
    for _ in range(150):
        cards = [[rng.randint(3, 8) for _ in range(rng.randint(2, 3))] for _ in range(3)]
        if (wanted := 24 - min(map(sum, cards)) + rng.randint(1, 10)) > 24:
            continue
        plan = Fragmented(cards[:2], cards[2:]).plan(builders.pod(ask(wanted * GI)))
        counts.append(plan and len(plan.moves))
        assert counts[-1] == fewest_by_trying_all(cards, wanted), (cards, wanted)
        assert not plan or all(map(plan.after.ledger.is_sound, plan.after.ledger.claims))
    assert {None, 1, 2} <= set(counts)
