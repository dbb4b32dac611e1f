"""A policy that matches by namespace labels, while the watch of namespaces is behind."""

import threading
from concurrent import futures

import pytest

from extender.serve import main
from gpuslice.api import records
from tests import fake_api
from tests.builders import GI, ask, bound, node, pod
from tests.extender import served

BY_LABEL = served.policy_map("match: {namespaceLabels: {tier: gold}}\nrequire: {models: [H100]}")
NEW = f"{served.NAMESPACES}/new"


def namespace(name, **labels):
    return {"metadata": {"name": name, "uid": name, "labels": labels}}


@pytest.fixture
def api():
    api = fake_api.Server()
    api.put(served.NODES, node("n", 8 * GI))
    api.put(served.NAMESPACES, namespace("default"))
    api.put(served.POLICIES, BY_LABEL)
    return api


def behind(api):
    """An extender whose watch has not brought the namespace `new`."""
    extender = served.Served(api)
    api.watching = False
    api.put(served.NAMESPACES, namespace("new", tier="gold"))
    api.watching = True
    return extender


def test_a_pod_of_a_new_namespace_comes_under_its_policy(api):
    refused = behind(api).filter(pod(ask(GI), namespace="new"))["FailedAndUnresolvableNodes"]
    assert "no card of the required model" in refused["n"]


def test_a_slow_lookup_delays_no_other_pod(api):
    extender, other = behind(api), pod(ask(GI))
    api.put(served.PODS, other)
    asked, answer = threading.Event(), threading.Event()
    api.before = lambda request: request.path == NEW and (asked.set(), answer.wait())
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
    extender = behind(api)
    api.fail(503, path=NEW, message="etcd is away")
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
    extender = behind(api)
    placement = records.Placement({"main": (records.Share("n-0", GI),)})
    api.put(served.PODS, bound(pod(ask(GI), name="running", namespace="new"), "n", placement))
    served.until(lambda: extender.in_ledger() == ["new/running"])
    assert api.sent(path=NEW) == []


def test_readiness_waits_for_namespaces_if_a_policy_matches_by_them(api):
    api.fail(fake_api.HANG, path=served.NAMESPACES)
    extender = served.Served(api, wait=False)
    # A bad edit is reported from the watch, so by then the policies have long been read.
    served.until(lambda: api.sent("watch", served.POLICIES))
    api.put(served.POLICIES, served.policy_map("{", name="bad"))
    served.until(lambda: api.sent(path="*/events"))
    for _ in range(20):
        assert "still reading" in extender.filter(pod(ask(GI))).get("Error", "")
    api.recover()
    served.until(lambda: not extender.service.not_ready())


def test_namespaces_are_not_needed_unless_a_policy_matches_by_them(api):
    api.put(served.POLICIES, served.policy_map("strategy: binpack"))
    api.fail(fake_api.HANG, path=served.NAMESPACES)
    api.fail(503, path=NEW, message="etcd is away")
    assert behind(api).filter(pod(ask(GI), namespace="new"))["NodeNames"] == ["n"]


def test_policies_that_cannot_be_read_do_not_hang_the_pod_watch(api, monkeypatch, caplog):
    """It would count as dead, and a restart cures no missing right."""
    monkeypatch.setattr(main, "_POLICY_WAIT_SECONDS", 0.01)
    api.put(served.PODS, pod(ask(GI)))
    api.fail(403, path=served.POLICIES)
    extender = served.Served(api, wait=False)
    served.until(lambda: "tried again: the policies have not been read yet" in caplog.text)
    api.recover()
    served.until(lambda: not extender.service.not_ready())
