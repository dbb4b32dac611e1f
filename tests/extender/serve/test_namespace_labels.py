"""A policy that matches by namespace labels, while the watch of namespaces is behind."""

import threading
from concurrent import futures

import pytest

from gpuslice.api import records
from gpuslice.k8s import kube
from tests.builders import GI, ask, bound, node, pod
from tests.extender import served

BY_LABEL = served.policy_map("match: {namespaceLabels: {tier: gold}}\nrequire: {models: [H100]}")
NEW = f"{served.NAMESPACES}/new"


def namespace(name, **labels):
    return {"metadata": {"name": name, "uid": name, "labels": labels}}


def fail(_):
    raise kube.ApiError(503, "etcd is away")


@pytest.fixture
def api():
    api = served.Api()
    api.lists[served.NODES] = [node("n", 8 * GI)]
    api.lists[served.NAMESPACES] = [namespace("default")]
    api.lists[served.POLICIES] = [BY_LABEL]
    api.objects[NEW] = namespace("new", tier="gold")
    return api


def test_a_pod_of_a_new_namespace_comes_under_its_policy(api):
    refused = served.Served(api).filter(pod(ask(GI), namespace="new"))["FailedAndUnresolvableNodes"]
    assert "no card of the required model" in refused["n"]


def test_a_slow_lookup_delays_no_other_pod(api):
    extender, other = served.Served(api), pod(ask(GI))
    asked, answer = threading.Event(), threading.Event()
    api.before[NEW] = lambda _: (asked.set(), answer.wait())
    with futures.ThreadPoolExecutor() as pool:
        try:
            slow = pool.submit(extender.filter, pod(ask(GI), namespace="new"))
            assert asked.wait(served.HANG_SECONDS)
            assert pool.submit(extender.filter, other).result(served.HANG_SECONDS)["NodeNames"] == ["n"]
            assert extender.bind(other) == {}
        finally:
            answer.set()
    assert slow.result()["NodeNames"] == []


@pytest.mark.parametrize(("route", "status"), [("/filter", 200), ("/prioritize", 503), ("/preempt", 503)])
def test_a_failed_lookup_is_refused_with_its_cause(api, route, status):
    extender = served.Served(api)
    api.before[NEW] = fail
    victims = {"n": {"Pods": [{"UID": "victim"}]}}
    body = {"Pod": pod(ask(GI), namespace="new"), "NodeNames": ["n"], "NodeNameToMetaVictims": victims}
    answer = extender.post(route, body)
    assert answer.status_code == status
    assert "labels of namespace new" in answer.json["Error"]
    assert "etcd is away" in answer.json["Error"]
    assert extender.in_ledger() == []


def test_a_pod_whose_namespace_is_not_found_is_not_placed(api):
    refused = served.Served(api).filter(pod(ask(GI), namespace="gone"))["FailedAndUnresolvableNodes"]
    assert "labels of namespace gone" in refused["n"]


def test_a_bound_pod_is_counted_without_a_lookup(api):
    extender, lookups = served.Served(api), []
    api.before[NEW] = lookups.append
    placement = records.Placement({"main": (records.Share("n-0", GI),)})
    api.announce(served.PODS, bound(pod(ask(GI), name="running", namespace="new"), "n", placement))
    served.until(lambda: extender.in_ledger() == ["new/running"])
    assert lookups == []


def test_readiness_waits_for_namespaces_if_a_policy_matches_by_them(api):
    listed = threading.Event()
    api.before[served.NAMESPACES] = lambda _: listed.wait()
    extender = served.Served(api, wait=False)
    # A bad edit is reported from the watch, so by then the policies have long been read.
    api.announce(served.POLICIES, {"metadata": {"name": "bad", "uid": "bad"}, "data": {"bad.yaml": "{"}})
    served.until(lambda: api.written("/events"))
    for _ in range(20):
        assert "still reading" in extender.filter(pod(ask(GI))).get("Error", "")
    listed.set()
    served.until(lambda: not extender.service.not_ready())


def test_namespaces_are_not_needed_unless_a_policy_matches_by_them(api):
    api.lists[served.POLICIES] = [served.policy_map("strategy: binpack")]
    api.before[served.NAMESPACES] = lambda _: threading.Event().wait()
    api.before[NEW] = fail
    assert served.Served(api).filter(pod(ask(GI), namespace="new"))["NodeNames"] == ["n"]
