"""Which pods stay with another tool, and the quotas that bind those that come over."""

import json

import jsonpatch
import msgspec
import pytest

from gpuslice.api import names, objects
from gpuslice.k8s import resource_quotas
from policies.api import policy_set, schema
from tests import builders, fake_api
from tests.extender import served
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from webhook.serve import card_cache, reviews

GPU, MEMORY = "nvidia.com/gpu", "nvidia.com/gpumem"
HAMI = {GPU: "1", MEMORY: "2000"}
KAI = pod(container(), scheduler="kai-scheduler") | {"metadata": {"annotations": {"gpu-fraction": "0.5"}}}


def verdict(subject, *, moved=False, settings=None, request=None, **options):
    labels = {names.MOVED: "true"} if moved else {}
    policies = policy_set.PolicySet([schema.Settings(**settings or {})], look_up=lambda _: labels)
    answer = reviews.review(helpers.review(subject, **request or {}), reviews.Mutator(policies, **options))
    return json.loads(reviews.encode(answer))["response"]


@pytest.mark.parametrize(
    "subject",
    [
        pod(container(other=HAMI)),
        pod(container(other={GPU: "1"}), container("proxy")),
        pod(container(other={"aliyun.com/gpu-mem": "1", "aliyun.com/gpu-count": "1"})),
        pod(container(), scheduler="hami-scheduler"),
        pod(container() | {"volumeMounts": [{"mountPath": "/var/lib/kubelet/device-plugins"}]}),
        KAI,
    ],
)
def test_a_migration_leaves_another_tools_pod_wholly_alone_until_its_namespace_has_moved(subject):
    untouched = {"allowed": True, "uid": "review-1"}
    assert verdict(subject, migration=True) == untouched
    assert verdict(subject, migration=True, moved=True) == verdict(subject) != untouched


@pytest.mark.parametrize(
    "subject", [pod(container(memory="1Gi")), pod(container()), pod(container(slot=1, other=HAMI))]
)
def test_a_migration_changes_nothing_for_other_pods(subject):
    assert verdict(subject, migration=True) == verdict(subject)


@pytest.mark.parametrize(
    ("hami_serves", "we_have_a_card", "left"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_a_pod_is_left_to_its_tool_while_that_serves_a_node_and_we_have_no_card(
    hami_serves, we_have_a_card, left
):
    cards, theirs = card_cache.CardCache(), builders.node("theirs", allocatable={GPU: "10"})
    theirs.metadata.annotations.update({"hami.io/node-nvidia-register": "[]"} if hami_serves else {})
    cards.put(theirs)
    cards.put(builders.node("ours", *[8192] * we_have_a_card))
    answer = verdict(pod(container(other=HAMI)), cards=cards)
    assert ("patch" not in answer, "left to hami" in str(answer.get("warnings"))) == (left, left)


def test_with_its_dialect_off_kai_keeps_the_pods_that_it_schedules():
    assert "patch" not in verdict(KAI, settings={"dialects": ()})
    for spec in ({"schedulerName": "default-scheduler"}, {"nodeName": "n"}):
        assert "patch" in verdict(KAI | {"spec": KAI["spec"] | spec}, settings={"dialects": ()})


def test_a_scheduler_with_gangs_that_is_replaced_gets_an_event():
    admitted = helpers.admit(pod(container(memory="1Gi"), scheduler="volcano"))
    assert helpers.admit(admitted) == admitted
    api = fake_api.Server()
    api.put(served.NODES, builders.node("n", 8192))
    admitted["metadata"]["uid"] = "uid"
    api.put(served.PODS, admitted)
    extender, typed = served.Served(api), msgspec.convert(admitted, objects.Pod)
    try:
        extender.filter(typed)
        assert extender.bind(typed) == {}
    finally:
        served.running.pop().stop()
    assert [request.body["reason"] for request in api.sent("create", "*/events")] == ["SchedulerReplaced"]


def with_quota(hard, **spec):
    api = fake_api.Server()
    api.put(
        resource_quotas.PATH,
        {"metadata": {"name": "gpu", "namespace": "team"}, "spec": {"hard": hard, **spec}},
    )
    return api


def create(api, subject, **settings):
    """The refusal, or nothing once the pod is stored."""
    quotas = resource_quotas.Quotas(api.client)
    quotas.put(api.client.read("/api/v1/namespaces/team/resourcequotas/gpu", resource_quotas.Quota))
    answer = verdict(subject, quotas=quotas, settings={"take_over_nvidia_gpu": True, **settings})
    if not answer["allowed"]:
        return answer["status"]["message"]
    admitted = jsonpatch.apply_patch(subject, helpers.patch_of(answer))
    admitted["metadata"]["name"] = f"pod-{len(api.sent())}"
    api.put(served.PODS, admitted)
    return ""


@pytest.mark.parametrize(
    ("key", "hard", "asked", "admitted"),
    [
        (f"requests.{GPU}", "2", container(other={GPU: "1"}), 2),
        (f"requests.{GPU}", "0", container(other=HAMI), 0),
        (f"requests.{GPU}", "1", container(other={MEMORY: "2000"}), 1),
        (f"limits.{MEMORY}", "9k", container(other=HAMI | {GPU: "2"}), 2),
        ("requests.volcano.sh/vgpu-number", "0", container(other={"volcano.sh/vgpu-memory": "3000"}), 0),
        ("limits.nvidia.com/gpucores", "130", container(other={GPU: "1"}), 1),
        ("requests.aliyun.com/gpu-mem", "7", container(other={"aliyun.com/gpu-mem": "2"}), 3),
        (f"requests.{names.CARDS}", "2", container(memory="1Gi"), 2),
        (f"requests.{names.CORE}", "250", container(cards=1), 2),
        (f"requests.{names.MEMORY_PERCENT}", "100", container(percent=40), 2),
        (f"requests.{names.PERCENT}", "100", container(core=30), 3),
        (f"requests.{names.MEMORY}", "4Gi", container(other=HAMI), 2),
    ],
)
def test_a_quota_binds_each_spelling(key, hard, asked, admitted):
    api = with_quota({key: hard})
    assert [create(api, pod(asked)) for _ in range(admitted)] == [""] * admitted
    assert create(api, pod(asked)).startswith(f"exceeded quota: gpu, requested: {key}=")


@pytest.mark.parametrize("hard", [{"limits.a.io/mem": "1000"}, {"requests.a.io/vgpu": "0"}])
def test_a_quota_binds_under_the_clusters_own_names(hard):
    renamed = {GPU: "a.io/vgpu", MEMORY: "a.io/mem"}
    assert "exceeded quota" in create(
        with_quota(hard), pod(container(other={"a.io/mem": "9000"})), resource_names=renamed
    )


def test_pods_that_the_other_tool_still_runs_count_too():
    api = with_quota({f"requests.{GPU}": "1"})
    api.put(served.PODS, pod(container(other=HAMI)))
    assert f"used: requests.{GPU}=1" in create(api, pod(container(other=HAMI)))


@pytest.mark.parametrize(
    ("key", "asked", "fix"),
    [
        (f"requests.{names.MEMORY}", container(cards=6), f"such as {names.MEMORY}: 8Gi"),
        (f"requests.{names.PERCENT}", container(memory="1Gi"), f"such as {names.MEMORY_PERCENT}: 25"),
        (f"limits.{MEMORY}", container(other={GPU: "1"}), f"such as {MEMORY}: 8000"),
    ],
)
def test_a_request_that_cannot_be_counted_is_refused_with_how_to_write_it(key, asked, fix):
    assert create(with_quota({key: "128Gi"}), pod(asked)).endswith(fix)


@pytest.mark.parametrize(("named", "refused"), [("low", True), ("high", False), ("", False)])
def test_a_quota_binds_only_the_pods_in_its_scope(named, refused):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    api, subject = (
        with_quota({f"requests.{GPU}": "0"}, scopeSelector={"matchExpressions": [scope]}),
        pod(container(other=HAMI)),
    )
    subject["spec"]["priorityClassName"] = named
    assert bool(create(api, subject)) == refused


def test_of_pods_that_passed_at_once_only_those_within_the_quota_are_bound():
    api = with_quota({f"requests.{GPU}": "1"})
    api.put(served.NODES, builders.node("n", 8192))
    pods = [helpers.admit(pod(container(other=HAMI))) for _ in range(2)]
    for number, admitted in enumerate(pods):
        admitted["metadata"] |= {"name": f"p{number}", "uid": f"uid-{number}"}
        api.put(served.PODS, admitted)
    extender, answers = served.Served(api), []
    try:
        for typed in (msgspec.convert(admitted, objects.Pod) for admitted in pods):
            extender.filter(typed)
            answers.append(extender.bind(typed).get("Error", ""))
        assert extender.in_ledger() == ["team/p0"]
    finally:
        served.running.pop().stop()
    assert ["exceeded quota" in answer for answer in answers] == [False, True]


def test_a_request_on_a_workload_itself_is_warned_of():
    workload = {"metadata": {"annotations": {"gpu-fraction": "0.5"}}, "spec": {"template": pod(container())}}
    (warning,) = verdict(workload, request={"kind": {"kind": "Deployment"}})["warnings"]
    assert warning.startswith("annotation gpu-fraction has no effect on the Deployment itself")


def test_a_withdrawn_uuid_that_no_card_has_is_warned_of():
    cards = card_cache.CardCache()
    cards.put(builders.node("n", 8192))
    text = "apiVersion: gpuslice.io/v1\nkind: CardPolicy\nname: a\nwithdraw: [n-0, GPU-typo]"
    body = helpers.review({"metadata": {"labels": {names.POLICY: "true"}}, "data": {"a.yaml": text}})
    answer = reviews.review(body, lambda request: reviews.validate_policies(lambda _: None, request, cards))
    assert answer["warnings"] == ["policy 'a': withdraw lists 'GPU-typo', and no node has that card"]
