import hypothesis
import pytest
from hypothesis import strategies

from gpuslice.api import names
from tests.builders import GI, ask, node
from tests.extender.teams import Teams, budget, gang, nodes, pod, pods, queue


def two_teams(*, budgets=(), lender=2, borrower=2, **options):
    world = Teams(*nodes(2, 2), policy=[queue("a", lender), queue("b", borrower, **options)], budgets=budgets)
    world.create(*pods("b/x", 4, priority=100))
    assert len(world.running()) == 4
    return world


def test_the_owner_takes_back_its_guarantee_and_no_more_whatever_the_priority():
    world = two_teams()
    world.create(*pods("a/y", 3))
    assert (len(world.running("a/")), len(world.evicted)) == (2, 2)
    reasons = {reason for found in world.preemptions for reason in found.reasons.values()}
    assert reasons == {"as queue 'a' took back its guarantee"}


def test_a_higher_priority_does_not_evict_a_pod_within_its_guarantee():
    world = two_teams()
    world.create(*pods("a/y", 2), pod("b/again", priority=100))
    world.create(pod("c/urgent", priority=50))
    assert len(world.running("a/")) == len(world.evicted) == 2


def test_a_borrower_is_left_alone_for_its_min_runtime_also_across_a_restart():
    world = two_teams(more="minRuntime: 10m")
    world.create(pod("a/y"))
    world.now = 590
    world.restart()
    assert world.evicted == []
    world.wait(20)
    assert world.running("a/") == ["a/y"]


def test_a_disruption_budget_bounds_the_evictions():
    world = two_teams(budgets=[budget("b", 1)])
    world.create(*pods("a/y", 2))
    assert (len(world.evicted), len(world.running("a/"))) == (1, 1)


def test_one_large_borrower_goes_rather_than_several_small_ones():
    world = Teams(*nodes(2, 1), policy=[queue("a", 1), queue("b")])
    world.create(pod("b/large"), *pods("b/small", 3, share=ask(8 * GI)))
    world.create(pod("a/y"))
    assert world.evicted == ["b/large"]


def test_a_gang_reclaims_for_all_of_its_members_or_for_none():
    world = two_teams(lender=3, borrower=1, budgets=[budget("b", 2)])
    world.create(*gang("a/g", 3))
    assert world.evicted == []
    world.budgets = [budget("b", 3)]
    world.wait(10)
    assert len(world.running("a/")) == 3


def test_a_pod_that_kueue_admitted_is_not_reclaimed():
    world = Teams(*nodes(1, 1), policy=[queue("a", 1), queue("b")])
    world.create(pod("b/x", labels={names.KUEUE_ADMITTED: "cluster"}), pod("a/y"))
    assert world.running() == ["b/x"]


@pytest.mark.parametrize(
    ("share", "fitting"),
    [(ask(6 * GI), 4), (ask(percent=25), 4), (ask(GI, core=50), 2), (ask(8 * GI, core=10), 3)],
)
def test_a_share_counts_as_the_larger_of_its_parts_of_a_card(share, fitting):
    world = Teams(*nodes(1, 4), policy=queue("a", more="limit: {cards: 1}"))
    *_, last = world.create(*pods("a/x", 5, share=share))
    assert len(world.running()) == fitting
    assert world.told(last).startswith("over the limit of queue 'a'")


def test_a_limit_leaves_the_pod_the_cards_of_which_it_is_a_small_enough_part():
    world = Teams(
        node("small", 16 * GI), node("large", 80 * GI), policy=queue("a", more="limit: {cards: 0.25}")
    )
    assert world.node_of(*world.create(pod("a/x", share=ask(16 * GI)))) == "large"


@pytest.mark.parametrize("policy", [queue("a", more="limit: {cards: 2}"), "quota: {memory: 48Gi}"])
def test_at_its_limit_or_quota_a_pod_displaces_its_own_teams_lowest(policy):
    world = Teams(*nodes(2, 4), policy=policy)
    world.create(pod("b/other", priority=-5), pod("a/batch"), pod("a/usual", priority=5), pod("a/equal"))
    assert world.evicted == []
    world.create(pod("a/urgent", priority=9))
    assert (world.evicted, world.running("a/")) == (["a/batch"], ["a/urgent", "a/usual"])


def test_spare_room_goes_by_weight():
    world = Teams(*nodes(1, 8), policy=[queue("a", more="weight: 3"), queue("b")])
    full = world.create(pod("c/full", 8))
    world.create(*pods("b/x", 8), *pods("a/y", 8))
    world.end(*full)
    assert (len(world.running("a/")), len(world.running("b/")), world.evicted) == (6, 2, [])


def test_freed_room_goes_by_guarantee_then_priority_then_age():
    world = Teams(*nodes(1, 1), policy=[queue("a", 1), queue("b", more="minRuntime: 1h")])
    world.create(pod("b/first", priority=99))
    world.create(pod("b/old"), pod("b/young"), pod("b/urgent", priority=5), pod("a/owner"))
    served = []
    for _ in range(4):
        world.end(*(one for one in list(world.live.values()) if one.spec.node_name))
        served += world.running()
    assert served == ["a/owner", "b/urgent", "b/old", "b/young"]


def test_guarantees_beyond_the_cluster_are_scaled_down_alike():
    world = two_teams(lender=6, borrower=2)
    world.create(*pods("a/y", 4))
    assert len(world.running("a/")) == 3


STEPS = strategies.lists(
    strategies.tuples(
        strategies.sampled_from("abc"),
        strategies.sampled_from([1, 1, 2, 3]),  # members
        strategies.sampled_from([1, 1, 2]),  # cards of each
        strategies.sampled_from([0, 0, 5]),
    ),
    min_size=4,
    max_size=12,
)


@hypothesis.settings(max_examples=40, deadline=None, derandomize=True)
@hypothesis.given(STEPS, strategies.sampled_from([1, 2, 99]))
def test_evictions_spare_guarantees_keep_budgets_and_end_although_every_victim_comes_back(steps, allowed):
    guarantees = {"a": 3, "b": 2, "c": 0}
    policy = [queue(name, cards) for name, cards in guarantees.items()]
    world = Teams(*nodes(3, 2), policy=policy, budgets=[budget("b", allowed)])
    jobs = {}

    def held(team):
        return sum(jobs[key.rpartition("-")[0]][2] for key in world.running(f"{team}/"))

    def create(name):
        _, size, cards, priority = jobs[name]
        before, earlier = {other: held(other) for other in guarantees}, len(world.preemptions)
        world.create(*gang(name, size, cards, priority=priority))
        lost = []
        for found in world.preemptions[earlier:]:
            names = {f"{claim.namespace}/{claim.name}".rpartition("-")[0] for claim in found.victims.values()}
            lost += sorted(names)
            for other in {name[0] for name in names} - {found.job.pod.metadata.namespace}:
                # One job that lay across the line may go, since it was partly borrowed.
                largest = max(jobs[name][1] * jobs[name][2] for name in names if name[0] == other)
                assert before[other] > guarantees[other]
                assert held(other) + largest > guarantees[other] or lost != sorted(names)
        return lost

    for number, step in enumerate(steps):
        jobs[name := f"{step[0]}/job{number}"] = step
        pending, created = [name], 0
        while pending:
            pending += create(pending.pop(0))
            assert (created := created + 1) <= 2 * len(jobs), "the evictions go on"
        for name, (_, size, _, _) in jobs.items():
            assert len(world.running(f"{name}-")) in (0, size)
        assert world.budgets[0].status.disruptions_allowed >= 0


def test_a_borrower_of_high_priority_takes_nothing_that_is_partly_guaranteed():
    world = Teams(*nodes(1, 4), policy=queue("b", 2))
    world.create(pod("b/large", 3), pod("b/small"), pod("c/urgent", 4, priority=100))
    assert world.evicted == []


def test_an_owner_evicts_a_gang_that_is_partly_borrowed_but_no_pod_that_would_fit_its_guarantee():
    world = Teams(*nodes(2, 2), policy=[queue("a", 2), queue("b", 2)])
    world.create(*gang("b/g", 3), pod("b/small"), pod("a/y", 2))
    assert world.running() == ["a/y", "b/small"]


def test_the_members_beyond_a_gangs_size_go_by_weight_too():
    world = Teams(*nodes(1, 8), policy=[queue("a", more="weight: 3"), queue("b")])
    full = world.create(pod("c/full", 6))
    world.create(*pods("b/x", 8, annotations={names.GANG: "g", names.GANG_SIZE: "2"}), *pods("a/y", 8))
    world.end(*full)
    assert len(world.running("a/")) == 6


def test_plans_that_were_not_carried_out_do_not_use_up_a_pods_preemptions():
    world, owner = two_teams(), pod("a/y")
    world.live[owner.metadata.uid] = owner
    world.told(owner)
    for world.now in range(0, 50, 10):
        assert world.scheduler.make_room(world.now, list).victims
        assert not world.scheduler.make_room(world.now + 1, list)
    world.wait(10)
    assert world.running("a/") == ["a/y"]


@pytest.mark.parametrize(("holder", "evicted"), [("a/first", []), ("b/first", ["b/first"])])
def test_nobody_is_evicted_unless_the_pods_network_card_is_then_free(holder, evicted):
    def with_network_card(name):
        (made := pod(name)).spec.containers[0].resources.limits["rdma/hca"] = "1"
        return made

    world = Teams(*nodes(1, 2, allocatable={"rdma/hca": "1"}), policy=[queue("a", 2), queue("b")])
    world.create(pod("b/other"), with_network_card(holder), with_network_card("a/y"))
    assert world.evicted == evicted


def test_a_gang_evicts_one_large_borrower_rather_than_a_younger_one_for_each_member():
    world = Teams(*nodes(2, 4), policy=[queue("a", 4), queue("b")])
    world.create(pod("b/large", 4))
    world.wait(100)
    world.create(*pods("b/small", 4), *gang("a/g", 4))
    assert world.evicted == ["b/large"]
