"""A cluster on the fake API server whose pods take their time to end, with an agent's reports."""

import datetime

import msgspec

from gpuslice.api import names, objects, records, usage_reports
from tests import builders, fake_api
from tests.extender import served

LEASES = usage_reports.leases("system")
BUDGETS = "/apis/policy/v1/poddisruptionbudgets"


def server(*nodes, policy=""):
    """`policy` is a document without its first lines, and begins with its kind."""
    api = fake_api.Server()
    api.done = []  # the requests that succeeded
    api.after = api.done.append
    api.put(served.NODES, *nodes)
    api.put(served.NAMESPACES, {"metadata": {"name": "default"}})
    if policy:
        text = f"apiVersion: gpuslice.io/v1\nname: policy\nkind: {policy}\n"
        api.put(
            served.POLICIES, {"metadata": {"name": "p", "labels": {names.POLICY: ""}}, "data": {"p": text}}
        )
    return api


def owned(pod, kind="ReplicaSet", annotations=None):
    pod.metadata.owner_references = (objects.Owner(kind, "web", "uid-web", controller=True),)
    pod.metadata.annotations.update(annotations or {})
    return pod


def running(api, pod, uuid):
    """On the card with this UUID, which begins with its node's name."""
    (ask,) = pod.record(records.Intent).containers["main"]
    placement = records.Placement({"main": (records.Share(uuid, ask.memory_mib, ask.core),)})
    pod.metadata.finalizers = (*pod.metadata.finalizers, "test")
    made = builders.bound(pod, uuid.partition("-")[0], placement)
    made.status.phase = "Running"
    api.put(served.PODS, made)
    return made


def report(api, node, usage, now):
    renewed = datetime.datetime.fromtimestamp(now, datetime.UTC).isoformat()
    metadata = {
        "name": node,
        "labels": {names.USAGE: "true"},
        "annotations": {names.USAGE: usage_reports.encode(usage)},
    }
    api.put(LEASES, {"metadata": metadata, "spec": {"renewTime": renewed}})


def read(api, name):
    return msgspec.convert(api.get(f"/api/v1/namespaces/default/pods/{name}"), objects.Pod)


def evicted(api):
    evictions = [request.body for request in api.done if request.path.endswith("/eviction")]
    return [body["metadata"]["name"] for body in evictions if not body["deleteOptions"]["dryRun"]]


def told(api, reason):
    events = [request.body for request in api.done if request.path.endswith("/events")]
    return [(body["involvedObject"]["name"], body["message"]) for body in events if body["reason"] == reason]
