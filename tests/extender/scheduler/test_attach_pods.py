"""An attach pod's share stays taken while its target has the card open."""

import msgspec

from gpuslice.api import names, objects, records
from tests import builders
from tests.builders import GI, ask, node, pod
from tests.extender.helpers import World

replace = msgspec.structs.replace
TARGET = records.Attachment("notebook", "target", "main", {"app": "lab"})


def attach_pod(mib=4 * GI):
    return pod(ask(mib), labels={names.HOLDER: "target"}, attach=TARGET)


def ended(world):
    unbound = attach_pod()
    bound = builders.bound(unbound, *world.place(unbound))
    metadata = replace(bound.metadata, finalizers=(names.IN_USE,), deletion_timestamp="now")
    return replace(bound, metadata=metadata, status=objects.PodStatus("Succeeded"))


def test_a_finished_attach_pod_counts_until_its_finalizer_goes_also_after_a_restart():
    finished = ended(World(node("n", 4 * GI)))
    world = World(node("n", 4 * GI))
    world.scheduler.put_attach_pod(finished)
    world.scheduler.remove_pod(finished)  # as the watch of unfinished pods reports it
    assert world.refusal(pod(ask(GI))) == "there is not enough free memory on any one card"
    world.scheduler.put_attach_pod(replace(finished, metadata=replace(finished.metadata, finalizers=())))
    assert (world.used(), world.scheduler.allocations()) == ({}, [])


def test_a_deleted_attach_pod_is_an_orphan_once_its_node_is_gone():
    world = World(gone := node("n", 4 * GI))
    world.scheduler.put_attach_pod(finished := ended(world))
    assert world.scheduler.orphaned_attach_pods() == []
    world.scheduler.remove_node(gone)
    assert world.scheduler.orphaned_attach_pods() == [finished]


def test_an_attach_pod_meets_the_quota_of_its_targets_policy():
    world = World(node("n", 8 * GI), policy="name: lab\nmatch: {podLabels: {app: lab}}\nquota: {memory: 1Gi}")
    assert "over the quota of policy 'lab'" in world.refusal(attach_pod())


def test_a_limit_bounds_all_that_the_container_has():
    world = World(node("n", 24 * GI), policy="limits: {memory: 8Gi}")
    started_with = replace(TARGET, own=(records.Share("n-0", 2 * GI),))
    world.place(attach_pod())
    world.place(pod(ask(8 * GI), labels={names.HOLDER: "target"}, attach=replace(TARGET, container="other")))
    third = pod(ask(3 * GI), labels={names.HOLDER: "target"}, attach=started_with)
    assert "with what it has already, container 'main' asks for memory: 9Gi" in world.refusal(third)
    world.place(attach_pod())


def test_preemption_does_not_count_on_an_attach_pod_whose_card_is_still_open():
    world = World(node("n", 4 * GI))
    world.scheduler.put_pod(ended(world))
    assert world.scheduler.plan_preemption(pod(ask(GI), priority=10), {"n": ()}, []) is None
