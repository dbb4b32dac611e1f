"""Each pod that is evicted is told why, whatever becomes of the other victims."""

import threading

import pytest

from gpuslice.api import names, records
from tests import fake_api
from tests.builders import GI, ask, bound, node, pod
from tests.extender import served

HALF = records.Placement({"main": (records.Share("n-0", 4 * GI),)})


@pytest.fixture
def api():
    api = fake_api.Server()
    api.done = []  # the requests that succeeded
    api.after = api.done.append
    api.put(served.NODES, node("n", 8 * GI))
    api.put(served.PODS, *(bound(pod(ask(4 * GI), name=name), "n", HALF) for name in "ab"))
    for name in "ab":  # so that they take their time to end
        api.patch(f"/api/v1/namespaces/default/pods/{name}", {"metadata": {"finalizers": ["test"]}})
    return api


def evicted(api):
    evictions = [request.body for request in api.done if request.path.endswith("/eviction")]
    return [body["metadata"]["name"] for body in evictions if not body["deleteOptions"]["dryRun"]]


def told(api):
    events = [request.body for request in api.done if request.path.endswith("/events")]
    return [body["involvedObject"]["name"] for body in events if body["reason"] == "Preempted"]


def preempt(api):
    api.put(served.PODS, urgent := pod(ask(8 * GI), name="urgent", priority=1))
    extender = served.Served(api)
    assert extender.filter(urgent)["NodeNames"] == []
    return extender


def test_a_victim_gets_its_event_though_the_next_eviction_is_refused(api):
    refused = threading.Event()

    def allow_one(request):
        if request.path.endswith("/eviction") and evicted(api):
            refused.set()
            raise fake_api.Refusal(429, "the disruption budget allows no more")

    api.before = allow_one
    extender = preempt(api)
    served.until(lambda: refused.is_set() and "default/urgent" not in extender.in_ledger())
    assert len(evicted(api)) == 1
    assert told(api) == evicted(api)


def test_a_refused_event_stops_neither_the_preemption_nor_the_next_event(api):
    api.fail(429, path="*/events", times=1)
    extender = preempt(api)
    served.until(lambda: told(api))
    assert sorted(evicted(api)) == ["a", "b"]
    assert told(api) == evicted(api)[1:]
    [nomination] = [
        claim for claim in extender.service.ledger_page()["claims"] if claim["pod"] == "default/urgent"
    ]
    assert (nomination["uid"].partition("/")[0], nomination["hold"]) == ("nomination", False)


def test_the_rest_of_a_gang_goes_though_one_eviction_has_failed(api):
    for name in "ab":
        annotations = {names.GANG: "g", names.GANG_SIZE: "2"}
        api.patch(f"/api/v1/namespaces/default/pods/{name}", {"metadata": {"annotations": annotations}})
    failures = [fake_api.Refusal(500, "etcd is busy")]

    def fail_the_second(request):
        if request.path.endswith("/eviction") and evicted(api) and failures:
            raise failures.pop()

    api.before = fail_the_second
    extender = preempt(api)
    served.until(lambda: not failures and "default/urgent" not in extender.in_ledger())
    api.remove("/api/v1/namespaces/default/pods/urgent")
    served.until(lambda: set(evicted(api)) == {"a", "b"})
