"""Which FailedCreate Events stand for a GPU workload that is still blocked."""

import datetime
import threading

import pytest

from cli.cluster import blocked_workloads
from gpuslice.api import names
from tests import fake_api
from tests.cluster.workspace import until

EVENTS = "/api/v1/namespaces/team/events"
REFUSAL = f"exceeded quota: gpus, requested: requests.{names.MEMORY}=2Gi"
VERSIONS = {"Job": "batch/v1", "RayCluster": "ray.io/v1"}


def refuse(api, kind, name, spec=None, status=None, *, message=REFUSAL, minutes_ago=0, **metadata):
    """Stores the Event and, with a `spec`, its workload."""
    version = VERSIONS.get(kind, "apps/v1")
    if spec is not None:
        template = {
            "spec": {"containers": [{"name": "main", "resources": {"limits": {names.MEMORY: "2Gi"}}}]}
        }
        body = {"kind": kind, "spec": {"template": template} | spec, "status": status or {}}
        metadata = {"name": name, "uid": name} | metadata
        api.put(f"/apis/{version}/namespaces/team/{kind.lower()}s", body | {"metadata": metadata})
    last = datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=minutes_ago)
    event = {
        "metadata": {"name": f"event-{api.version}"},
        "involvedObject": {"apiVersion": version, "kind": kind, "name": name, "uid": name},
        "reason": "FailedCreate",
        "message": f"Error creating: {message}",
        "lastTimestamp": last.isoformat(),
    }
    api.put(EVENTS, event)


@pytest.fixture
def api():
    return fake_api.Server()


def found(api):
    refuse(api, "ReplicaSet", "witness", {"replicas": 1})
    finder = blocked_workloads.Finder(api.client, "team", lambda: None, 0.01)
    finder.events.read()
    thread = threading.Thread(target=finder.follow)
    thread.start()
    try:
        return {
            each.name: each.lacking
            for each in until(lambda: finder.found, "a look")
            if each.name != "witness"
        }
    finally:
        finder.stop()
        thread.join()


def test_each_kind_counts_the_pods_that_it_lacks(api):
    refuse(api, "ReplicaSet", "replicas", {"replicas": 5}, {"replicas": 2})
    refuse(api, "ReplicaSet", "replicas", message="failed quota: gpus: must specify limits.cpu")
    refuse(api, "DaemonSet", "daemons", {}, {"desiredNumberScheduled": 4, "currentNumberScheduled": 2})
    refuse(api, "Job", "job", {"parallelism": 4, "completions": 5}, {"active": 1, "succeeded": 3})
    refuse(api, "StatefulSet", "set", {"replicas": 2, "podManagementPolicy": "OrderedReady"})
    assert found(api) == {"replicas": 3, "daemons": 2, "job": 1, "set": 2}


def test_an_event_that_has_outlived_its_trouble_or_is_of_no_gpu_is_left_out(api):
    refuse(api, "ReplicaSet", "deleted")
    refuse(api, "ReplicaSet", "made-anew", {"replicas": 1}, uid="another")
    refuse(api, "ReplicaSet", "complete", {"replicas": 1}, {"replicas": 1})
    refuse(api, "ReplicaSet", "no-gpu", {"replicas": 1, "template": {}})
    refuse(api, "ReplicaSet", "no-quota", {"replicas": 1}, message="serviceaccount not found")
    refuse(
        api,
        "StatefulSet",
        "starting",
        {"replicas": 2, "podManagementPolicy": "OrderedReady"},
        {"replicas": 1},
    )
    refuse(api, "Job", "suspended", {"suspend": True})
    refuse(api, "Job", "failed", {}, {"conditions": [{"type": "Failed", "status": "True"}]})
    assert found(api) == {}


def test_a_workload_that_cannot_be_read_is_shown_while_its_event_is_recent(api):
    api.fail(403, path="*/jobs/*")
    refuse(api, "Job", "hidden")
    refuse(api, "RayCluster", "recent")
    refuse(api, "RayCluster", "old", minutes_ago=30)
    refuse(api, "RayCluster", "no-gpu", message="exceeded quota: cpus, requested: cpu=1")
    assert found(api) == {"hidden": None, "recent": None}
