"""Requests for the pod as a whole, their splits, and copies of such pods."""

import pytest

from gpuslice.api import names
from tests.webhook import helpers

mib, part = helpers.mib, helpers.part


def pod(containers="a", **annotations):
    return helpers.pod(*map(helpers.container, containers), **annotations)


def asks(subject):
    admitted = helpers.admit(subject)
    assert helpers.admit(admitted) == admitted
    return {name: list(asks) for name, asks in helpers.intent_of(admitted).containers.items()}


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("memory=4gb", [mib(3815)]),
        (" Memory = 1.5 GiB , core = 5 % ,", [mib(1536, 5)]),
        ("memory=25%", [part(25)]),
        ("cards=0.125", [part(12, 12)]),
        ("gpuslice.io/cards=2", [part(100, 100)] * 2),
    ],
)
def test_units_as_typed(written, wanted):
    assert asks(pod(request=written)) == {"a": wanted}


@pytest.mark.parametrize(
    ("written", "split", "wanted"),
    [
        ("memory=1Gi,core=10", "a=1,b=1,c=1", {"a": [mib(342, 4)], "b": [mib(341, 3)], "c": [mib(341, 3)]}),
        ("core=40", "a=0.75, b=0.25, c=0", {"a": [part(30, 30)], "b": [part(10, 10)]}),
        ("cards=2", "a=75%,b=25%", {"a": [part(100, 100), part(50, 50)], "b": [part(50, 50)]}),
        ("cards=2,memory=8Gi", "a=1,b=1", {"a": [mib(4096)], "b": [mib(4096)]}),
        ("cards=2,memory=8Gi", "a=3,b=1", {"a": [mib(3072)] * 2, "b": [mib(1024)] * 2}),
    ],
)
def test_the_parts_add_up_to_the_whole(written, split, wanted):
    assert asks(pod("abc", request=written, split=split)) == wanted


@pytest.mark.parametrize(
    ("subject", "fix"),
    [
        (pod("ab", request="core=5"), "a=1,b=1"),
        (pod(request="memroy=4Gi"), "did you mean 'memory'?"),
        (pod(request="4Gi"), "name=value"),
        (pod(request="memory=4096"), "4096Mi"),
        (pod(request="core=1,core=2"), "twice"),
        (pod(request="core=5" + " " * 5000), "4096 characters"),
        (pod(request="core=5", split="z=1"), "no container 'z'"),
        (pod(request="core=5", split="a=-1"), "write a number"),
        (pod(request="core=5", split="a=0"), "above 0"),
        (pod("ab", request="core=1", split="a=9,b=1"), "'b' would get no memory"),
        (pod(request="core=5", modles="A10"), f"did you mean {names.MODELS}?"),
        (pod(reqest="core=5"), f"did you mean {names.REQUEST}?"),
        (pod(memory="4Gi"), "under a container's limits"),
        (helpers.pod(helpers.container(core=9), request="core=5"), "keep one"),
    ],
)
def test_a_refusal_gives_the_fix(subject, fix):
    assert fix in helpers.refusal(subject)


@pytest.mark.parametrize(
    "annotations", [{"modles": "A10"}, {"split": "z=1"}, {"request": "memory=0"}, {"request": ""}]
)
def test_a_pod_that_asks_for_nothing_is_not_refused(annotations):
    assert names.INTENT not in helpers.admit(pod("ab", **annotations))["metadata"]["annotations"]


@pytest.mark.parametrize("annotations", [{names.REQUEST: "memory=1Gi"}, {"gpu-memory": "1024"}])
@pytest.mark.parametrize("garbage", [None, "{", '{"v":2}', "[" * 9999])
def test_an_injected_container_or_a_spoilt_record_changes_nothing(annotations, garbage):
    subject = pod()
    subject["metadata"]["annotations"] = annotations
    admitted = helpers.admit(subject)
    admitted["spec"]["containers"].insert(0, helpers.container("proxy"))
    if garbage:
        admitted["metadata"]["annotations"][names.ASKED] = garbage
    assert asks(admitted) == {"a": [mib(1024)]}


def test_edits_to_a_copy_win():
    copy = helpers.admit(pod("ab", request="memory=2Gi", split="a=1,b=1"))
    copy["spec"]["containers"][0] = helpers.container("a", memory="3Gi")
    assert asks(copy) == {"a": [mib(3072)], "b": [mib(1024)]}
    copy["metadata"]["annotations"] |= helpers.ours({"request": "core=8", "split": "a=1"})
    assert asks(copy) == {"a": [part(8, 8)]}
    copy = helpers.admit(copy)
    copy["metadata"]["annotations"][names.REQUEST] = "core=0"
    assert helpers.admit(copy)["spec"]["containers"][0]["resources"]["limits"] == {}
