"""Invariants 4 and 5, and that no part of a request is lost."""

import copy

import hypothesis
import jsonpatch
from hypothesis import strategies as st

from gpuslice.api import names
from gpuslice.text import units
from tests.webhook import helpers
from webhook.model import refusals
from webhook.parse import native_resources, requested_amounts

seeded = hypothesis.settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)

percents = st.integers(1, 400) | st.integers(1000, 99_999).map("{}m".format)
memories = st.builds("{}{}".format, st.sampled_from([7, 1000, 1024, 1.5, 2.3]), st.sampled_from(["Gi", "G"]))
good_amounts = st.one_of(
    st.fixed_dictionaries({"memory": memories}, optional={"core": percents}),
    st.fixed_dictionaries({"memory": memories, "cards": st.integers(1, 8)}),
    st.fixed_dictionaries({"memory_percent": st.integers(4, 400)}, optional={"core": percents}),
    st.fixed_dictionaries({"percent": percents}),
    st.fixed_dictionaries({"cards": st.integers(10, 4000).map(lambda thousandths: thousandths / 1000)}),
)
no_amounts = st.dictionaries(
    st.sampled_from(["memory", "core", "cards", "percent", "memroy"]), st.sampled_from(["0", "0Gi", "0.0"])
)
variables = st.fixed_dictionaries(
    {"name": st.sampled_from([names.VISIBLE_DEVICES, "OTHER"]), "value": st.sampled_from(["void", "all", ""])}
)
records_left_over = st.dictionaries(st.sampled_from(["intent", "placement"]), st.text(max_size=5))
any_annotations = st.dictionaries(
    st.sampled_from(["containers", "models", "uuids", "strategy", "intent", "placement"]), st.text(max_size=8)
)


@st.composite
def pods(draw, amounts, annotations):
    containers = [
        helpers.container(
            f"c{index}",
            env=draw(st.none() | st.lists(variables, max_size=3)),
            other=draw(st.sampled_from([{}, {"cpu": "500m"}, {names.SLOT: "2"}])),
            **draw(amounts),
        )
        for index in range(draw(st.integers(1, 4)))
    ]
    apps = draw(st.integers(1, len(containers)))
    scheduler = draw(st.sampled_from([None, "default-scheduler", "batch"]))
    return helpers.pod(*containers[:apps], init=containers[apps:], scheduler=scheduler, **draw(annotations))


def containers_of(pod):
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def respelled(pod):
    """The same quantities in other words, as after the API server has stored them."""
    pod = copy.deepcopy(pod)
    for container in containers_of(pod):
        for side in container["resources"].values():
            for name in side.keys() & set(native_resources.RESOURCES):
                value = units.parse_quantity(side[name])
                assert value.denominator == 1, "Kubernetes takes only whole extended resources"
                side[name] = f"{value // 1000}k" if value and value % 1000 == 0 else str(value)
    return pod


@seeded
@hypothesis.given(pods(no_amounts, any_annotations))
def test_a_pod_that_asks_for_no_gpu_is_never_refused_or_sent_to_our_scheduler(pod):
    admitted = helpers.admit(pod)
    assert admitted["spec"].get("schedulerName") == pod["spec"].get("schedulerName")
    assert not {names.INTENT, names.PLACEMENT} & set(admitted["metadata"].get("annotations", ()))
    for container in containers_of(admitted):
        assert names.SLOT not in container["resources"].get("limits", ())
        assert {
            variable["value"] for variable in container["env"] if variable["name"] == names.VISIBLE_DEVICES
        } == {"void"}


@seeded
@hypothesis.given(pods(good_amounts | no_amounts, records_left_over))
def test_admitting_twice_equals_admitting_once(pod):
    admitted = helpers.admit(pod)
    for again in (admitted, respelled(admitted)):
        response = helpers.respond(again)
        assert (response["allowed"], helpers.patch_of(response)) == (True, [])


@seeded
@hypothesis.given(pods(good_amounts | no_amounts, records_left_over))
def test_nothing_else_is_touched(pod):
    def not_ours(subject):
        subject = copy.deepcopy(subject)
        subject["metadata"].pop("annotations", None)
        subject["metadata"].setdefault("labels", {}).pop(names.GPU_POD, None)
        subject["spec"].pop("schedulerName", None)
        subject["spec"]["tolerations"] = [
            toleration
            for toleration in subject["spec"].get("tolerations", ())
            if toleration.get("key") != "nvidia.com/gpu"
        ]
        for container in containers_of(subject):
            container["env"] = [
                variable for variable in container.get("env", ()) if variable["name"] == "OTHER"
            ]
            container["resources"] = {
                side: amounts.get("cpu") for side, amounts in container["resources"].items()
            }
        return subject

    assert jsonpatch.make_patch(not_ours(pod), not_ours(helpers.admit(pod))).patch == []


@hypothesis.settings(seeded, max_examples=500)
@hypothesis.given(
    memory=st.integers(1, 700) | st.integers(1, 6400),
    in_mib=st.booleans(),
    core=st.integers(0, 400) | st.integers(0, 6400),
    cards=st.just(0) | st.integers(1, 64),
)
def test_the_parts_add_up_to_the_whole(memory, in_mib, core, cards):
    whole = requested_amounts.Totals(memory * in_mib, memory * (not in_mib), core, cards)
    cards_needed = max(1, -(-max(core, whole.memory_percent) // 100))
    count = cards or cards_needed
    possible = cards_needed <= count <= memory
    try:
        asks = requested_amounts.to_asks(whole)
    except refusals.Refusal:
        assert not possible
        return
    assert possible
    assert len(asks) == count
    for amount in ("memory_mib", "memory_percent", "core"):
        parts = [getattr(ask, amount) for ask in asks]
        assert sum(parts) == getattr(whole, amount)
        assert amount == "memory_mib" or max(parts) <= 100
        assert not cards or max(parts) - min(parts) <= 1


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
CONTAINER = "/spec/containers/0"
PLACES = ["/metadata", "/metadata/annotations", "/spec", "/spec/initContainers", CONTAINER] + [
    f"{CONTAINER}/{field}" for field in ("name", "env", "resources", "resources/limits/gpuslice.io~1core")
]


@seeded
@hypothesis.given(st.sampled_from(PLACES), json_values)
def test_a_damaged_pod_gets_a_verdict_and_a_patch_that_applies(place, value):
    whole = helpers.pod(helpers.container(core=5, env=[]), init=[helpers.container("first")], models="A10")
    pod = jsonpatch.apply_patch(whole, [{"op": "replace", "path": place, "value": value}])
    response = helpers.respond(pod)
    assert response["uid"] == "review-1"
    assert "failed on this pod" not in str(response)
    jsonpatch.apply_patch(pod, helpers.patch_of(response))
