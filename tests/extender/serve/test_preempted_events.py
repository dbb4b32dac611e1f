"""Each pod that is evicted is told why, whatever becomes of the other victims."""

import threading

import pytest

from gpuslice.api import records
from gpuslice.k8s import kube
from tests.builders import GI, ask, bound, node, pod
from tests.extender import served

HALF = records.Placement({"main": (records.Share("n-0", 4 * GI),)})
IN_DEFAULT = "/api/v1/namespaces/default"


@pytest.fixture
def api():
    api = served.Api()
    api.lists[served.NODES] = [node("n", 8 * GI)]
    api.lists[served.PODS] = [bound(pod(ask(4 * GI), name=name), "n", HALF) for name in "ab"]
    return api


def evicted(api):
    real = [body for body in api.written("/eviction") if not body["deleteOptions"]["dryRun"]]
    return [body["metadata"]["name"] for body in real]


def told(api):
    return [
        body["involvedObject"]["name"] for body in api.written("/events") if body["reason"] == "Preempted"
    ]


def preempt(api):
    extender = served.Served(api)
    assert extender.filter(pod(ask(8 * GI), name="urgent", priority=1))["NodeNames"] == []
    return extender


def test_a_victim_gets_its_event_though_the_next_eviction_is_refused(api):
    refused = threading.Event()

    def allow_one(body):
        if evicted(api):
            refused.set()
            raise kube.ApiError(429, "the disruption budget allows no more")

    api.before = {f"{IN_DEFAULT}/pods/{name}/eviction": allow_one for name in "ab"}
    extender = preempt(api)
    served.until(lambda: refused.is_set() and "default/urgent" not in extender.in_ledger())
    assert len(evicted(api)) == 1
    assert told(api) == evicted(api)


def test_a_refused_event_stops_neither_the_preemption_nor_the_next_event(api):
    def refuse_the_first(_):
        api.before.clear()
        raise kube.ApiError(429, "too many events")

    api.before[f"{IN_DEFAULT}/events"] = refuse_the_first
    extender = preempt(api)
    served.until(lambda: told(api))
    assert sorted(evicted(api)) == ["a", "b"]
    assert told(api) == evicted(api)[1:]
    assert "default/urgent" in extender.in_ledger()
