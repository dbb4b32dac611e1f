import pytest

from gpuslice.api import names
from tests.extender.helpers import policies
from tests.webhook.helpers import admit, container, intent_of, pod, refusal, respond

GPU = container(cards=1)


def owned(manifest, kind):
    manifest["metadata"]["ownerReferences"] = [{"kind": kind, "controller": True}]
    return manifest


def warnings(manifest):
    return " ".join(respond(manifest).get("warnings", ()))


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        (pod(GPU, gang="a"), "gpuslice.io/gang: 'a' has no size; add the number of its members"),
        (pod(GPU, gang_size=4), "gpuslice.io/gang-size: '4' names no gang"),
        (owned(pod(GPU, gang_size=4), "DaemonSet"), "cannot apply to a DaemonSet's pods"),
        *(
            (pod(GPU, gang="a", gang_size=size), f"'{size}' is not a number of members; write a whole number")
            for size in ("0", "-1", "2.5", "four", "1001")
        ),
        (pod(GPU, links="yes"), "gpuslice.io/links: 'yes' is not known"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(manifest, problem):
    assert problem in refusal(manifest)


@pytest.mark.parametrize(
    "manifest", [pod(GPU, gang="a", gang_size=" 4 "), owned(pod(GPU, gang_size=4), "Job")]
)
def test_a_member_is_admitted_without_a_warning(manifest):
    assert intent_of(admit(manifest))
    assert warnings(manifest) == ""


def test_a_member_without_a_gpu_is_never_refused_and_keeps_the_default_scheduler():
    assert "has no size" in warnings(pod(container(), gang="a"))
    opted_in = policies("cpuOnlyPods: true")
    assert admit(pod(container()), opted_in)["spec"]["schedulerName"] == names.SCHEDULER
    assert (
        admit(pod(container(), gang="a", gang_size=2), opted_in)["spec"]["schedulerName"]
        == "default-scheduler"
    )


@pytest.mark.parametrize(("role", "warned"), [("worker", False), ("launcher", True)])
def test_required_affinity_to_another_role_is_warned_of(role, warned):
    manifest = pod(GPU, gang="a", gang_size=2, labels={"role": "worker"})
    term = {"labelSelector": {"matchLabels": {"role": role}}, "topologyKey": "zone"}
    manifest["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    assert ("the gang will never start" in warnings(manifest)) == warned


def test_links_are_required_only_of_several_cards():
    assert intent_of(admit(pod(container(cards=2), links="Required"))).linked
    assert not intent_of(admit(pod(container(cards=2), links="preferred"))).linked
    assert "no container asks for several cards" in warnings(pod(GPU, links="required"))


def test_a_misspelt_annotation_is_named():
    answer = respond(pod(GPU, gang="a", gang_size=2, gangsize=2))
    assert names.GANG_SIZE in str(answer.get("warnings") or answer["status"])
