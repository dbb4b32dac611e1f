"""How admission makes a pod outlive a kubelet restart, an autoscaler, an injector and its Binding."""

import json

import jsonpatch
import msgspec
import pytest

from gpuslice.api import names, objects, reasons
from tests import builders
from tests.extender.helpers import World
from tests.webhook import helpers
from webhook.serve import card_cache, reviews


def asking(name):
    return {"name": name, "resources": {"limits": {names.MEMORY: "1Gi"}}}


def pod(annotations=None, **spec):
    spec = {"initContainers": [asking("warm")], "containers": [asking("main")], **spec}
    return {"metadata": {"name": "p", "annotations": annotations or {}}, "spec": spec}


def nodes(*by_variable):
    return [
        builders.node(f"n{n}", builders.card(f"c{n}", by_variable=way)) for n, way in enumerate(by_variable)
    ]


def admit(subject, *by_variable, **options):
    cards = card_cache.CardCache()
    for node in nodes(*by_variable):
        cards.put(node)
    verdict = reviews.review(helpers.review(subject), reviews.Mutator(helpers.NO_POLICIES, cards, **options))
    response = json.loads(reviews.encode(verdict))["response"]
    return jsonpatch.apply_patch(subject, helpers.patch_of(response)), response.get("warnings", [])


def typed(admitted):
    return msgspec.convert(admitted, objects.Pod)


def test_an_init_container_loses_its_slot_and_keeps_its_share_and_its_variables():
    admitted, warnings = admit(pod(), True, True)
    assert (typed(admitted).gpu_containers, typed(admitted).slot_containers) == (["warm", "main"], ["main"])
    assert {entry["name"] for entry in admitted["spec"]["initContainers"][0]["env"]} == {
        *(names.VISIBLE_DEVICES, names.CARDS_VARIABLE, names.MEMORY_VARIABLE, names.CORE_VARIABLE),
        *("XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"),
    }
    assert (warnings, admit(admitted, True, True)) == ([], (admitted, []))


@pytest.mark.parametrize(
    ("subject", "cards"),
    [
        (pod(), (True, False)),
        (pod(), ()),
        (pod(runtimeClassName="other"), (True,)),
        (pod({names.FRAMEWORKS: "pytorch"}), (True,)),
        (pod(initContainers=[{"name": "warm", "resources": {"limits": {"aliyun.com/gpu-mem": 1}}}]), (True,)),
    ],
)
def test_it_keeps_the_slot_with_a_warning_where_it_would_lose_anything(subject, cards):
    admitted, warnings = admit(subject, *cards)
    assert typed(admitted).slot_containers == ["warm", "main"]
    assert sum("a restart of its node's kubelet can end the pod" in text for text in warnings) == 1


def test_a_copy_gets_its_slot_back_and_the_original_goes_only_where_the_variable_works():
    admitted, _ = admit(pod(), True)
    assert names.INIT_SLOT not in json.dumps(admit(admitted, False)[0])
    assert World(*nodes(False)).refusal(typed(admitted)) == reasons.Reason.NEEDS_SLOT.value
    assert World(*nodes(False, True)).place(typed(admitted)).node == "n1"


def test_scale_down_is_blocked_unless_the_pod_says_otherwise():
    own = {"karpenter.sh/do-not-disrupt": "1h"}
    annotations = admit(pod(own), True, block_scale_down=True)[0]["metadata"]["annotations"]
    assert annotations.items() >= (own | {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}).items()


@pytest.mark.parametrize("annotation", [{names.REQUEST: "memory=1Gi"}, {"gpu-fraction": "0.5"}])
def test_a_request_for_the_pod_goes_to_its_default_container_past_an_injected_one(annotation):
    annotations = annotation | {"kubectl.kubernetes.io/default-container": "app"}
    injected = pod(annotations, initContainers=[], containers=[{"name": "proxy"}, {"name": "app"}])
    assert list(helpers.intent_of(helpers.admit(injected)).containers) == ["app"]


def test_annotations_that_leave_no_room_for_the_placement_are_refused():
    assert "gpuslice needs the rest" in helpers.refusal(pod({"note": "x" * (256 * 1024 - 130)}))
    assert helpers.admit(pod({"note": "x" * 250_000}))
    assert helpers.admit({"metadata": {"annotations": {"note": "x" * 262_000}}, "spec": {"containers": [{}]}})


@pytest.mark.parametrize("variable", [names.FRACTION_VARIABLE, names.FREE_FRACTION_VARIABLE])
def test_an_init_container_that_names_a_fraction_keeps_its_slot(variable):
    subject = pod()
    subject["spec"]["initContainers"][0]["args"] = [f"--part=$({variable})"]
    assert typed(admit(subject, True)[0]).spec.init_containers[0].has_slot
