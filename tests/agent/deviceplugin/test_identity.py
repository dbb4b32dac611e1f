import hypothesis
import msgspec
from hypothesis import strategies as st

from agent.deviceplugin import identity
from agent.model import allocations, pod_views
from gpuslice.api import objects
from tests.agent import helpers

SHAPES = [
    {"main": 1},
    {"a": 1, "plain": None, "b": 2},
    {"init": 1, "main": None},
    {"init": 1, "side": 2, "init2": 3, "a": 4, "b": 5},
]
FATES = ["running", "finished", "finishing", "rejected", "rejecting", "deleted", "unseen", "plain"]


@st.composite
def admissions(draw):
    """A kubelet in the middle of admitting a pod, among pods in every other state."""
    lists_inactive = draw(st.booleans())
    target = helpers.pod("target", **draw(st.sampled_from(SHAPES)))
    done = draw(st.integers(0, len(target.gpu_containers) - 1))
    entries = helpers.served(target)[:done]
    listed, live, deleted = [helpers.listed(target, entries)], [target], []
    fates = draw(st.lists(st.sampled_from(FATES), max_size=6))
    for number, fate in enumerate(fates):
        phase = {"running": "Running", "finishing": "Running", "finished": "Succeeded", "rejected": "Failed"}
        shape = {"main": None} if fate == "plain" else draw(st.sampled_from(SHAPES))
        other = helpers.pod(f"p{number}", phase.get(fate, "Pending"), **shape)
        own = helpers.served(other) if fate == "running" else []
        entries += own
        (deleted if fate == "deleted" else live).append(other)
        if fate in ("running", "plain", "deleted") or (lists_inactive and fate != "unseen"):
            listed.append(helpers.listed(other, own))
    view = pod_views.View(draw(st.permutations(live)), deleted)
    ambiguous = lists_inactive and "rejecting" in fates
    return draw(st.permutations(listed)), entries, view, (target, target.gpu_containers[done]), ambiguous


@hypothesis.settings(max_examples=300, derandomize=True)
@hypothesis.given(admissions(), st.booleans())
def test_a_current_view_names_the_container_unless_a_rejection_is_on_its_way(admission, settled):
    listed, entries, view, truth, ambiguous = admission
    found = identity.identify(listed, entries, view, settled=settled)
    assert isinstance(found, identity.Unsure) if ambiguous else found[:2] == truth


@hypothesis.settings(max_examples=300, derandomize=True)
@hypothesis.given(admissions(), st.data())
def test_a_stale_view_never_names_another_pod_without_doubt(admission, data):
    listed, entries, view, truth, _ = admission
    stale = []
    for pod in view.pods:
        lag = data.draw(st.sampled_from(["none", "unknown", "namesake", "pending"]))
        if lag == "namesake" and pod.gpu_containers:
            pod = msgspec.structs.replace(
                pod,
                metadata=helpers.pod(pod.metadata.name).metadata,
                status=objects.PodStatus("Succeeded"),
            )
        elif lag == "pending":
            pod.status.phase = "Pending"
        if lag != "unknown":
            stale.append(pod)
    found = identity.identify(listed, entries, pod_views.View(stale))
    assert not isinstance(found, identity.Admitted) or found.doubt or found[:2] == truth


def test_a_running_pod_is_served_again_when_the_kubelet_lost_its_checkpoint():
    pod = helpers.pod("old", "Running")
    found = identity.identify([helpers.listed(pod)], [], pod_views.View([pod]))
    assert found == identity.Admitted(pod, "main", doubt=True)


def test_a_pod_that_started_without_a_slot_does_not_block_later_ones():
    stuck, new = helpers.pod("stuck"), helpers.pod("new")
    view = pod_views.View([stuck, new], past_admission=frozenset({stuck.metadata.uid}))
    assert identity.identify([helpers.listed(stuck), helpers.listed(new)], [], view).pod is new


def test_a_device_tells_a_deleted_pod_from_its_namesake():
    old, new = helpers.pod("p", a=1, b=1), helpers.pod("p", a=2, b=2)
    entries = helpers.served(old, "a")
    found = identity.identify([helpers.listed(old, entries)], entries, pod_views.View([new], [old]))
    assert found == identity.Departed(("default/p",))


def test_a_namesake_that_the_kubelet_cannot_have_reached_is_ruled_out():
    old, target, new = helpers.pod("p", "Succeeded"), helpers.pod("target"), helpers.pod("p")
    listed = [helpers.listed(old), helpers.listed(target)]

    def identify(*order, settled):
        view = pod_views.View(
            [target, new], [old], changed_at={p.metadata.uid: n for n, p in enumerate(order)}
        )
        return identity.identify(listed, [], view, settled=settled)

    assert identify(target, old, new, settled=True).pod is target
    assert isinstance(identify(target, old, new, settled=False), identity.Unsure)
    assert isinstance(identify(old, target, new, settled=True), identity.Unsure)


def test_a_grant_of_another_version_is_no_grant():
    assert allocations.decode('{"v":2,"uid":"u"}') == allocations.decode("") == allocations.NOTHING
