"""Each field of a PlacementPolicy that admission reads."""

import json

import pytest

from gpuslice.api import names, objects, records
from policies.api import policy_set
from policies.cache import store
from policies.codec import loader
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from webhook.serve import card_cache, reviews, routes

HEAD = "apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: p\n"
HAMI = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "1024"}


def policy(body, namespace_labels=None):
    return policy_set.PolicySet(loader.load(HEAD + body, "f"), namespace_labels)


def workload(kind, subject, policies):
    return helpers.respond({"spec": {"template": subject}}, policies, kind={"kind": kind})


@pytest.mark.parametrize(
    ("subject", "core"),
    [
        (pod(container(memory="1Gi")), 10),
        (pod(container(memory_percent=150)), 10),
        (pod(container(memory="1Gi", core=0)), 0),
        (pod(container(memory="1Gi", core=30)), 30),
        (pod(container(other=HAMI)), 10),
        (pod(container(other=HAMI | {"nvidia.com/gpucores": "0"})), 0),
        (pod(container(other=HAMI, core=0)), 0),
        (pod(container(), request="memory=1Gi"), 10),
        (pod(container(), request="memory=1Gi,core=0"), 0),
    ],
)
def test_the_default_compute_fills_only_a_gap_and_only_once(subject, core):
    policies = policy("defaults: {core: 10}")
    admitted = helpers.admit(subject, policies)
    assert sum(ask.core for ask in helpers.intent_of(admitted).containers["app"]) == core
    assert admitted["spec"]["containers"][0]["resources"]["requests"].get(names.CORE, "0") == str(core)
    assert helpers.admit(admitted, policies) == admitted


@pytest.mark.parametrize("amounts", [{}, {"cards": 1}])
def test_the_default_leaves_plain_containers_and_whole_cards_alone(amounts):
    subject = pod(container(**amounts))
    assert helpers.admit(subject, policy("defaults: {core: 10}")) == helpers.admit(subject)


@pytest.mark.parametrize(
    ("field", "most", "more"), [("memory", "2Gi", "2049Mi"), ("core", 50, 51), ("cards", 1, 2)]
)
def test_a_limit_refuses_pods_and_templates_just_above_it(field, most, more):
    policies = policy(f"limits: {{{field}: {most}}}")
    helpers.admit(pod(container(**{field: most})), policies)
    over = pod(container(**{field: more}))
    message = helpers.refusal(over, policies)
    assert f"container 'app' asks for {field}: {more}, and policy 'p' allows {most}" in message
    assert workload("Deployment", over, policies)["status"]["message"] == message


@pytest.mark.parametrize(
    ("match", "applies"),
    [
        ("namespaces: [team]", True),
        ("namespaces: [other]", False),
        ("podLabels: {a: b}", True),
        ("podLabels: {a: c}", False),
        ("namespaceLabels: {x: y}", True),
        ("namespaceLabels: {x: z}", False),
    ],
)
def test_a_policy_applies_only_to_the_pods_it_matches(match, applies):
    policies = policy(f"match: {{{match}}}\nlimits: {{cards: 0}}", {"team": {"x": "y"}})
    assert helpers.respond(pod(container(core=5), labels={"a": "b"}), policies)["allowed"] != applies


@pytest.mark.parametrize(
    ("body", "choices", "warning"),
    [
        (
            "limits: {memory: 8Gi}",
            {},
            "its percent of memory comes to 12Gi even on NVIDIA A10, and policy 'p' allows 8Gi",
        ),
        ("limits: {memory: 12Gi}", {}, None),
        ("require: {minMemory: 32Gi}", {}, "no card is of a model and size"),
        ("require: {maxMemory: 16Gi}", {}, "no card is of a model and size"),
        ("require: {excludeModels: [A10]}", {"models": "A10"}, "no card is of a model"),
        ("require: {models: [T4]}", {"models": "A10"}, "no card is of a model"),
        (
            "strategy: spread",
            {"strategy": "binpack"},
            "strategy binpack is not used, because policy 'p' sets spread",
        ),
        ("strategy: spread", {"strategy": "spread"}, None),
    ],
)
def test_warnings(body, choices, warning):
    card = {"uuid": "GPU-1", "model": "NVIDIA A10", "memoryMiB": 24576, "healthy": True}
    inventory = json.dumps({"v": records.VERSION, "cards": [card]})
    catalog = card_cache.CardCache()
    catalog.put(objects.Object(objects.Metadata(uid="n", annotations={names.INVENTORY: inventory})))
    review = helpers.review(pod(container(memory_percent=50), **choices))
    warnings = json.loads(reviews.answer(review, policy(body), catalog))["response"].get("warnings", [])
    assert [warning in given for given in warnings] == ([True] if warning else [])


def test_cpu_only_pods_come_to_our_scheduler_unless_their_place_is_settled():
    policies = policy("cpuOnlyPods: true")
    moved = helpers.admit(pod(container()), policies)
    assert moved["spec"]["schedulerName"] == names.SCHEDULER
    assert helpers.admit(moved, policies) == moved
    assert helpers.admit(pod(container()), policy(""))["spec"]["schedulerName"] == "default-scheduler"
    pinned, daemon = pod(container()), pod(container())
    pinned["spec"]["nodeName"] = "node-1"
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet"}]
    other_plugin = pod(container(other={"nvidia.com/gpu": "1"}))
    for subject in (pinned, daemon, other_plugin, pod(container(), scheduler="batch")):
        assert helpers.admit(subject, policies) == helpers.admit(subject)


def config_map(name="new", text=HEAD + "oops: 1", *, labelled=True, **rest):
    metadata = {"name": name, "labels": {names.POLICY: "true"} if labelled else {}}
    return {"metadata": metadata, "data": {"a.yaml": text}, **rest}


@pytest.mark.parametrize(
    ("new", "old", "problem"),
    [
        (config_map(text=HEAD + "limit: {}"), None, "key a.yaml, line 4: unknown field 'limit'; did you"),
        (config_map(text=HEAD), None, "already used in ConfigMap stored"),
        (config_map(text="", binaryData={"b": "AA=="}), None, "key b: policies in binaryData"),
        (config_map(), config_map(labelled=False), "unknown field"),
        (config_map("stored", HEAD + "priority: 1"), config_map("stored", HEAD), None),
        (config_map(labelled=False), config_map(), None),
        (config_map(), config_map(), None),
        (None, config_map(), None),
    ],
)
def test_edits_of_policy_config_maps(new, old, problem):
    mirror = store.Store(lambda *_: None)
    mirror.put(store.ConfigMap(objects.Metadata(name="stored"), {"a.yaml": HEAD}))
    client = routes.create(lambda: mirror.current, check_policy=mirror.check).test_client()
    response = client.post(routes.POLICY_PATH, data=helpers.review(new, oldObject=old)).json["response"]
    assert (response["allowed"], response.get("warnings")) == (problem is None, None)
    assert problem is None or problem in response["status"]["message"]
