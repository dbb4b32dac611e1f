"""Properties that hold for any mix of dialects, pod-level requests and attempts to get round the guards."""

import copy
import json

import hypothesis
import jsonpatch
from hypothesis import strategies as st

from gpuslice.api import names
from gpuslice.text import units
from tests.webhook import helpers
from webhook import dialects
from webhook.parse import native_resources

RESOURCES = sorted({*dialects.RESOURCES, *native_resources.RESOURCES, "nvidia.com/gpu", names.SLOT})
FAMILIES = [
    [name for name in RESOURCES if name.startswith(resource.partition("/")[0])] for resource in RESOURCES
]
QUANTITIES = st.sampled_from(["0", "1", "2", "30", "50", "100", "150", "200", "3k", "4Gi", "4G", "500m"])
LIMITS = st.sampled_from(FAMILIES).flatmap(
    lambda family: st.dictionaries(st.sampled_from(family), QUANTITIES, max_size=2)
)
ANNOTATIONS = {
    names.REQUEST: ["memory=12Gi,core=60", "percent = 30%", "cards=2", "memory"],
    names.SPLIT: ["c0=1", "c0=3,c1=1"],
    names.MODELS: ["A10"],
    names.CONTAINERS: ["together", "apart"],
    names.INTENT: ["{}"],
    names.PLACEMENT: ["{}"],
    names.PREFIX + "asked": ["{}", "[", '{"v":1}'],
    f"{names.DEVICES_PREFIX}c0": ["all"],
    "gpu-fraction": ["0.125", "2"],
    "gpu-memory": ["2000"],
    "nvidia.com/use-gputype": ["A100"],
    "cdi.k8s.io/x": ["nvidia.com/gpu=all"],
    "example.com/a~b": ["kept"],
}
EXTRAS = {
    "env": st.just([{"name": "KEPT", "value": "1"}, {"name": names.VISIBLE_DEVICES, "value": "all"}]),
    "envFrom": st.just([{"secretRef": {"name": "s"}}]),
    "volumeMounts": st.just([{"mountPath": "/var/run/nvidia-container-devices/all"}, {"mountPath": "/kept"}]),
}


@st.composite
def pods(draw):
    containers = [
        helpers.container(f"c{n}", other={"cpu": "1", **draw(st.just({}) | LIMITS)})
        | draw(st.fixed_dictionaries({}, optional=EXTRAS))
        for n in range(draw(st.integers(1, 3)))
    ]
    apps = draw(st.integers(1, len(containers)))
    pod = helpers.pod(*containers[:apps], init=containers[apps:])
    keys = draw(st.sets(st.sampled_from(sorted(ANNOTATIONS)), max_size=3))
    pod["metadata"]["annotations"] = {key: draw(st.sampled_from(ANNOTATIONS[key])) for key in sorted(keys)}
    pod["spec"] |= draw(st.sampled_from([{}, {"nodeName": "n"}]))
    return json.loads(json.dumps(pod))  # no two containers share a list


def containers_of(pod):
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def not_ours(pod):
    pod = copy.deepcopy(pod)
    ours = (names.PREFIX, names.DEVICES_PREFIX, "cdi.k8s.io/")
    pod["metadata"]["annotations"] = {
        k: v for k, v in pod["metadata"]["annotations"].items() if not k.startswith(ours)
    }
    pod["metadata"].setdefault("labels", {}).pop(names.GPU_POD, None)
    for key in ("schedulerName", "nodeName", "affinity", "tolerations"):
        pod["spec"].pop(key, None)
    for member in containers_of(pod):
        member["env"] = [entry for entry in member.get("env", ()) if entry["name"] != names.VISIBLE_DEVICES]
        member["volumeMounts"] = [
            mount for mount in member.get("volumeMounts", ()) if mount["mountPath"] == "/kept"
        ]
        for side in member["resources"].values():
            for name in RESOURCES:
                side.pop(name, None)
    return pod


@hypothesis.settings(max_examples=600)
@hypothesis.given(pods())
def test_a_verdict_and_a_clean_patch_that_is_not_needed_twice(pod):
    response = helpers.respond(pod)
    assert "failed on this pod" not in str(response)
    hypothesis.event(f"allowed: {response['allowed']}")
    if not response["allowed"]:
        return
    admitted = jsonpatch.apply_patch(pod, helpers.patch_of(response))
    assert not_ours(admitted) == not_ours(pod)
    again = helpers.respond(admitted)
    assert (again["allowed"], helpers.patch_of(again)) == (True, [])

    asking = (
        set(helpers.intent_of(admitted).containers)
        if names.INTENT in admitted["metadata"]["annotations"]
        else set()
    )
    assert names.PLACEMENT not in admitted["metadata"]["annotations"]
    for member in containers_of(admitted):
        limits = member["resources"]["limits"]
        assert limits.get(names.SLOT) == ("1" if member["name"] in asking else None)
        assert {"name": names.VISIBLE_DEVICES, "value": "all"} not in member.get("env", ())
        if member["name"] in asking:
            assert all(units.parse_quantity(text).denominator == 1 for text in limits.values())
