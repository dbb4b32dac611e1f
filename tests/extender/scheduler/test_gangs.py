import itertools

import pytest

from extender.scheduler import coscheduling, cycle, pod_groups
from gpuslice.api import gangs, names, objects
from tests.builders import GI, node
from tests.extender.teams import Teams, controlled, gang, nodes, pod, pods

LWS = "leaderworkerset.sigs.k8s.io/"


def test_of_two_interleaved_gangs_one_runs_whole_and_the_other_holds_nothing():
    world = Teams(*nodes(3, 2))
    first, second = gang("a", 4), gang("b", 4)
    world.create(*itertools.chain(*zip(first, second, strict=True)))
    assert world.running() == ["a-0", "a-1", "a-2", "a-3"]
    assert len(world.used()) == 4
    assert world.told(second[0]) == "gang 'b' waits: 2 of 4 members fit"

    world.create(pod("alone"))
    assert "alone" in world.running()
    world.end(*first)
    assert world.running("b") == ["b-0", "b-1", "b-2", "b-3"]


def test_a_gang_holds_nothing_until_all_members_exist():
    world, members = Teams(*nodes(1, 4)), gang("a", 3)
    world.create(*members[:2])
    assert (world.told(members[0]), world.used()) == ("gang 'a' waits for its members: 2 of 3 exist", {})
    world.create(members[2])
    assert len(world.running()) == 3


def test_gangs_of_one_name_in_two_namespaces_are_two():
    world = Teams(*nodes(1, 4))
    annotations = {names.GANG: "train", names.GANG_SIZE: "2"}
    world.create(pod("a/x", annotations=annotations), pod("b/x", annotations=annotations))
    assert world.running() == []


def test_the_size_alone_groups_the_pods_of_one_controller():
    world = Teams(*nodes(1, 2))
    members = controlled(*pods("a", 3, annotations={names.GANG_SIZE: "3"}))
    world.create(*members)
    assert world.told(members[0]) == "gang 'job' waits: 2 of 3 members fit"


def test_a_member_without_a_gpu_counts_once_it_has_a_node():
    world, (*workers, launcher) = Teams(*nodes(1, 4)), gang("a", 3)
    launcher.spec.containers.clear()
    world.scheduler.put_pod(launcher)
    world.create(*workers)
    assert "not counting those without a GPU" in world.told(workers[0])
    world.scheduler.put_pod(objects.Pod(launcher.metadata, objects.PodSpec(node_name="cpu")))
    world.settle()
    assert world.running() == ["a-0", "a-1"]


def test_a_replacement_in_a_gang_that_has_started_is_placed_alone():
    world = Teams(*nodes(1, 3))
    members = world.create(*gang("a", 3))
    world.end(*members[:2])
    world.create(pod("late", annotations={names.GANG: "a", names.GANG_SIZE: "3"}))
    assert world.running() == ["a-2", "late"]


def test_equal_members_that_all_exist_get_their_nodes_without_a_refusal():
    world, members = Teams(*nodes(2, 2)), gang("a", 3)
    for member in members:
        world.scheduler.put_pod(member)
    assert [len(world.filter(member).nodes) for member in members] == [1, 1, 1]
    assert len(world.used()) == 3


@pytest.mark.parametrize("unknown", ["another selector", "a host port"])
def test_nothing_is_reserved_before_the_scheduler_has_tried_a_member_whose_nodes_are_unknown(unknown):
    world, members = Teams(*nodes(2, 2)), gang("a", 2)
    if unknown == "another selector":
        members[1].spec.node_selector = {"zone": "b"}
    for member in members:
        member.spec.containers[0].ports = (objects.Port(80),) * (unknown == "a host port")
        world.scheduler.put_pod(member)
    assert set(world.filter(members[0]).refused.values()) == {
        "gang 'a' waits for the scheduler to try all of its 2 members"
    }
    assert world.used() == {}


def test_a_member_that_never_comes_to_bind_frees_the_room_of_all():
    world, members = Teams(*nodes(1, 2)), gang("a", 2)
    for member in members:
        world.scheduler.put_pod(member)
        verdict = world.filter(member)
    with pytest.raises(coscheduling.Waits) as waits:
        world.scheduler.begin_bind(members[1].metadata.uid, verdict.nodes[0], 0)
    assert len(world.used()) == 2

    world.scheduler.expire(coscheduling.WAIT_SECONDS)
    assert waits.value.attempt.decided.is_set()
    assert "a-0 did not come to be bound" in waits.value.attempt.problem
    assert world.used() == {}
    with pytest.raises(cycle.Refusal):
        world.scheduler.begin_bind(members[1].metadata.uid, verdict.nodes[0], coscheduling.WAIT_SECONDS)


def test_a_gang_that_a_crash_left_bound_in_part_is_completed_before_older_pods():
    world = Teams(*nodes(1, 3))
    world.bindings_left = 1
    world.create(*gang("a", 3))
    assert len(world.running()) == 1
    older = pod("older")
    world.live = {older.metadata.uid: older, **world.live}
    world.restart()
    assert world.running() == ["a-0", "a-1", "a-2"]


def test_a_gang_bound_in_part_is_undone_if_the_rest_finds_no_room():
    world = Teams(*nodes(2, 1))
    world.bindings_left = 1
    members = world.create(*controlled(*gang("a", 2)))
    (bound,) = (member for member in members if world.node_of(member))
    world.nodes = [node for node in world.nodes if node.metadata.name == world.node_of(bound)]
    world.restart()
    assert world.scheduler.gang_members_to_undo(0) == []
    undone = world.scheduler.gang_members_to_undo(coscheduling.UNDO_SECONDS)
    assert [one.key for one in undone] == [bound.key]


def test_a_gang_is_preempted_whole_and_preempts_only_if_all_of_it_then_fits():
    world = Teams(*nodes(2, 2))
    world.create(*gang("low", 3), pod("top", priority=9))
    too_large = world.create(*gang("large", 4, priority=5))
    assert world.evicted == []
    world.end(*too_large)
    world.create(pod("urgent", priority=5))
    assert (sorted(world.evicted), world.running()) == (["low-0", "low-1", "low-2"], ["top", "urgent"])


def test_a_gang_tries_one_nvlink_clique_first():
    sizes = {"a": 1, "b": 2, "c": 1, "d": 1}
    cliques = {"a": "x", "b": "y", "c": "z", "d": "y"}
    world = Teams(
        *(node(name, *[24 * GI] * n, labels={names.CLIQUE: cliques[name]}) for name, n in sizes.items())
    )
    assert set(map(world.node_of, world.create(*gang("g", 3)))) == {"b", "d"}


@pytest.mark.parametrize(
    ("labels", "annotations", "details"),
    [
        ({"scheduling.x-k8s.io/pod-group": "g"}, {}, pod_groups.Details(size=3)),
        ({}, {"scheduling.k8s.io/group-name": "g"}, pod_groups.Details(size=3)),
        ({}, {"scheduling.volcano.sh/group-name": "g", "scheduling.volcano.sh/group-min-member": "3"}, None),
        ({"kueue.x-k8s.io/pod-group-name": "g"}, {"kueue.x-k8s.io/pod-group-total-count": "3"}, None),
        ({LWS + "group-key": "k", LWS + "name": "g"}, {LWS + "size": "3"}, pod_groups.Details()),
    ],
)
def test_the_groups_of_other_schedulers_are_gangs(labels, annotations, details):
    world = Teams(*nodes(1, 3))
    (other,) = world.create(pod("other"))
    members = world.create(*pods("m", 3, labels=labels, annotations=annotations))
    if details:
        assert "waits for gpuslice to read its" in world.told(members[0])
        world.scheduler.put_gang_details(members[0], details)
    world.wait(1)
    assert world.told(members[0]).endswith("2 of 3 members fit")
    world.end(other)
    assert len(world.running("m")) == 3


def test_a_leader_that_must_start_before_its_workers_is_placed_alone():
    world = Teams(*nodes(1, 1))
    (leader,) = world.create(pod("leader", labels={LWS + "group-key": "k"}, annotations={LWS + "size": "3"}))
    world.scheduler.put_gang_details(leader, pod_groups.Details(leader_first=True))
    world.settle()
    assert world.running() == ["leader"]


def test_a_jobs_name_alone_makes_no_gang():
    assert gangs.of(objects.Metadata(labels={"training.kubeflow.org/job-name": "x"})) is None


def test_a_gang_keeps_off_the_nodes_of_running_pods_that_its_anti_affinity_names():
    world = Teams(*(node(name, 24 * GI, 24 * GI, labels={"host": name}) for name in "abc"))
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "host"}
    both = [*gang("a", 2, labels={"app": "x"}), *gang("b", 2, labels={"app": "x"})]
    for member in both:
        member.spec.affinity = {"podAntiAffinity": {objects.REQUIRED_AFFINITY: [term]}}
    world.create(*both)
    assert len({world.node_of(member) for member in both[:2]}) == 2
    assert world.told(both[2]) == "gang 'b' waits: 1 of 2 members fit"


def test_the_pods_of_a_group_of_one_are_evicted_one_by_one():
    world = Teams(*nodes(2, 2))
    members = world.create(*pods("m", 4, labels={"scheduling.x-k8s.io/pod-group": "g"}))
    world.scheduler.put_gang_details(members[0], pod_groups.Details(size=1))
    world.wait(1)
    world.create(pod("urgent", priority=5))
    assert len(world.evicted) == 1


def test_a_gang_stays_bound_in_part_although_its_missing_member_is_replaced():
    world = Teams(*nodes(2, 1))
    world.bindings_left = 1
    members = world.create(*controlled(*gang("a", 2)))
    bound, missing = sorted(members, key=world.node_of, reverse=True)
    world.nodes = [node for node in world.nodes if node.metadata.name == world.node_of(bound)]
    world.restart()
    world.end(missing)
    world.create(*controlled(pod("again", annotations={names.GANG: "a", names.GANG_SIZE: "2"})))
    world.scheduler.gang_members_to_undo(0)
    assert len(world.scheduler.gang_members_to_undo(coscheduling.UNDO_SECONDS)) == 1


def test_the_pod_group_of_a_gang_without_room_is_read_again():
    world, size = Teams(*nodes(1, 3)), pod_groups.Details(size=4)
    members = world.create(*pods("m", 4, labels={"scheduling.x-k8s.io/pod-group": "g"}))
    world.scheduler.put_gang_details(members[0], size)
    world.wait(1)
    assert world.scheduler.unread() == ([(members[0], size)], [])


def test_a_binding_that_is_still_being_sent_knows_its_gang_although_the_others_are_tried_again():
    world = Teams(*nodes(1, 3))
    world.bindings_left = 0
    slow, *refused = members = world.create(*gang("a", 3))
    for member in refused:
        for _ in range(9):
            world.scheduler.end_bind(member.metadata.uid, rejected=True)
        world.filter(member)
    others = {member.metadata.uid for member in members} - {slow.metadata.uid}
    assert world.scheduler.bound_together(slow.metadata.uid) == others
