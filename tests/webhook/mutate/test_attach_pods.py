"""Attachable pods, and the holders that name them."""

import json

import jsonpatch
import msgspec
import pytest

from gpuslice.api import names, records
from tests.builders import card
from tests.extender.helpers import policies
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from webhook.model import pods
from webhook.mutate import admission, attach_pods
from webhook.offline import describe
from webhook.serve import reviews

SERVING = records.Inventory((card("GPU-a"),), attaches=True)
LEFT = records.LeftOut("GPU-a", "A10", "another device plugin serves it; to hand it over, remove that plugin")
NOTEBOOK = pod(container("first"), container("second"), labels={"app": "lab"}, attachable="true")
HOLDER = pod(container("holder", memory="4Gi") | {"image": ""}, attach_to="sample")


def running(manifest=NOTEBOOK, *, admitted=True, phase="Running", **spec):
    live = helpers.admit(manifest) if admitted else manifest
    spec = live["spec"] | {"nodeName": "node-1"} | spec
    return {"metadata": live["metadata"] | {"uid": "target-uid"}, "spec": spec, "status": {"phase": phase}}


def respond(subject=HOLDER, target=None, inventory=SERVING, policy=helpers.NO_POLICIES):
    found = msgspec.convert(target or running(), attach_pods.Target)
    setup = attach_pods.Setup(lambda *_: found, lambda _: inventory, "gpuslice:1", ("hold",))
    return json.loads(reviews.answer(helpers.review(subject), policy, None, "nvidia", None, setup))[
        "response"
    ]


def admit(subject=HOLDER, **options):
    return jsonpatch.apply_patch(subject, helpers.patch_of(respond(subject, **options)))


@pytest.mark.parametrize("opting", [{"attachable": "True"}, {"labels": {names.ATTACHABLE: "true"}}])
def test_an_attachable_pod_gets_the_driver_and_no_card(opting):
    admitted = admit(pod(container(env=[{"name": names.VISIBLE_DEVICES, "value": "all"}]), **opting))
    assert admitted["spec"]["containers"][0]["env"] == [{"name": names.VISIBLE_DEVICES, "value": "none"}]
    assert (admitted["spec"]["runtimeClassName"], admitted["spec"]["schedulerName"]) == (
        "nvidia",
        "default-scheduler",
    )
    assert respond(admitted).keys() == {"uid", "allowed"}


def test_the_agent_is_asked_for_the_driver_by_each_container_that_could_get_a_card_later():
    init = [container("setup"), container("side", sidecar=True)]
    admitted = admit(pod(container("idle"), container("asks", core=5), init=init, attachable="true"))
    found = {
        member["name"]: (
            member["resources"].get("limits", {}).get(names.DRIVER),
            member["env"][0].get("value"),
        )
        for member in admitted["spec"]["initContainers"] + admitted["spec"]["containers"]
    }
    assert found == {
        "setup": (None, "void"),
        "side": ("1", "none"),
        "idle": ("1", "none"),
        "asks": (None, None),
    }
    assert respond(admitted).keys() == {"uid", "allowed"}


def test_only_the_webhook_gives_the_driver_and_only_while_attaching_is_on():
    assert names.DRIVER not in str(admit(pod(container(driver=1))))
    assert names.DRIVER not in str(helpers.admit(pod(container(driver=1), attachable="true")))


def test_an_attachable_pod_stays_with_the_scheduler_that_looks_for_the_driver():
    moving = policies("kind: PlacementPolicy\nname: all\ncpuOnlyPods: true")
    assert admit(pod(container()), policy=moving)["spec"]["schedulerName"] == names.SCHEDULER
    assert admit(NOTEBOOK, policy=moving)["spec"]["schedulerName"] == "default-scheduler"


def test_explain_says_that_a_pod_is_attachable():
    decision = admission.decide(msgspec.convert(NOTEBOOK, pods.Pod), "team", helpers.NO_POLICIES)
    assert describe.describe(decision, with_policy=False)[0].endswith(
        "attached (NVIDIA_VISIBLE_DEVICES=none)"
    )


def test_a_holder_is_owned_pinned_and_has_no_card_itself():
    admitted = admit()
    metadata, spec = admitted["metadata"], admitted["spec"]
    assert helpers.intent_of(admitted).attach == records.Attachment(
        "sample", "target-uid", "first", {"app": "lab"}
    )
    assert (metadata["labels"], metadata["ownerReferences"][0]["uid"]) == (
        {names.HOLDER: "target-uid", names.GPU_POD: "true"},
        "target-uid",
    )
    assert '"values": ["node-1"]' in json.dumps(spec["affinity"])
    (holder,) = spec["containers"]
    assert (holder["image"], holder["args"], holder["env"]) == ("gpuslice:1", ["hold"], [helpers.VOID])
    assert respond(admitted).keys() == {"uid", "allowed"}


def test_a_copy_of_a_holder_has_been_granted_nothing():
    copy = admit()
    copy["metadata"]["finalizers"] = ["other/kept", names.IN_USE]
    copy["metadata"]["annotations"] |= {names.ATTACHED: "{}", names.DETACH: "force 1"}
    copy["spec"]["nodeName"] = "elsewhere"
    expected = admit()
    assert admit(copy) == expected | {"metadata": expected["metadata"] | {"finalizers": ["other/kept"]}}


def test_a_pod_that_asks_for_nothing_is_no_holder_and_is_not_refused():
    subject = pod(container(), labels={names.HOLDER: "x"}, attach_to="missing")
    assert "has no effect" in respond(subject)["warnings"][0]
    assert admit(subject)["metadata"]["labels"] == {}


def test_a_holder_comes_under_its_targets_policy():
    strict = policies("name: lab\nmatch: {podLabels: {app: lab}}\nlimits: {memory: 1Gi}")
    assert "policy 'lab'" in respond(policy=strict)["status"]["message"]


PRIVILEGED = pod(container() | {"securityContext": {"privileged": True}}, attachable="true")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"target": running(pod(container()))},
            'create it with the annotation gpuslice.io/attachable: "true"',
        ),
        ({"target": running(admitted=False)}, "was added after its creation"),
        ({"target": running(phase="Succeeded")}, "pod sample is Succeeded"),
        ({"target": running(hostUsers=False)}, "hostUsers: false"),
        ({"target": running(PRIVILEGED)}, "is privileged"),
        (
            {"target": running(pod(container(other={"nvidia.com/gpu": "1"}), attachable="true"))},
            "NVIDIA's plugin",
        ),
        (
            {"subject": pod(container(cards=1), attach_to="sample", attach_container="secnod")},
            "did you mean 'second'?",
        ),
        (
            {"subject": pod(container("a", cards=1), container("b", cards=1), attach_to="sample")},
            "exactly one",
        ),
        ({"inventory": None}, "nvidia.com/gpu.deploy.device-plugin=false"),
        ({"inventory": records.Inventory((), left_out=(LEFT,), attaches=True)}, "to hand it over"),
        ({"inventory": records.Inventory(SERVING.cards)}, "without --attach"),
    ],
)
def test_a_holder_that_cannot_work_is_refused_with_the_fix(options, message):
    said = respond(**options)["status"]["message"]
    assert (message in said, "nsufficient" in said) == (True, False), said


def test_with_attaching_off_it_says_how_to_turn_it_on():
    assert "attach.enabled=true" in helpers.refusal(HOLDER)
