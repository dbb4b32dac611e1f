"""The chart's rights against the API server's audit log: each is used, and none is missing."""

import json

import pytest

from deploy.local.components import charts, control_plane
from gpuslice.api import names
from policies.cache import last_good
from tests.cluster import workspace
from tests.cluster.test_operator import LABEL, NODE
from tests.cluster.workspace import container, pod

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
TOTALS = "--set=agent.nodeTotals=true,attach.enabled=true"
LWS = "leaderworkerset.sigs.k8s.io/"
GROUPS = {
    "plugins": {"labels": {"scheduling.x-k8s.io/pod-group": "a"}},
    "volcano": {"annotations": {"scheduling.volcano.sh/group-name": "a"}},
    "set": {"labels": {LWS + "group-key": "a", LWS + "name": "a"}, "annotations": {LWS + "size": "2"}},
}
# Rights that the log cannot be made to show, with what uses them.
UNSEEN = {
    ("webhook", "", "namespaces", "get"): "policies/namespaces.py, only while its watch is behind",
    ("agent", "", "pods", "get"): "agent/pods.py, only while its watch is behind",
    ("scheduler", "gpuslice.io", "placements", "write"): "templates/records.yaml asks for it at every bind",
    ("scheduler", "gpuslice.io", "holders", "release"): "templates/holders.yaml asks, once a node is gone",
    ("agent", "gpuslice.io", "holders", "release"): "templates/holders.yaml asks for it at every attach",
}


def granted(cluster):
    version = cluster.api.get("/version")["gitVersion"]
    return {
        (role["metadata"]["name"].removeprefix("gpuslice-"), group, resource, verb)
        for role in charts.render(cluster.shell_environment(), version, TOTALS)
        if role["kind"] in ("Role", "ClusterRole")
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def requests(cluster):
    """(right, audit entry) for each request of gpuslice's accounts for a resource."""
    parts = {account: part for part, account in control_plane.ACCOUNTS.items()}
    for log in cluster.processes.state.directory.glob(control_plane.AUDIT_LOG.replace(".", "*.")):
        for line in log.read_text().split("\n")[:-1]:  # the last may be half written
            entry = json.loads(line)
            if target := entry.get("objectRef"):
                resource = "/".join(filter(None, [target["resource"], target.get("subresource")]))
                part = parts[entry["user"]["username"]]
                yield (part, target.get("apiGroup", ""), resource, entry["verb"]), entry


def decided(cluster, decision):
    return {
        right
        for right, entry in requests(cluster)
        if entry.get("annotations", {}).get("authorization.k8s.io/decision") == decision
    }


def exercise(space):
    card = {"model": "NVIDIA A10", "memory": "8Gi", "uuid": "GPU-audited"}
    space.use_cards(card)
    space.run(pod("victim", container(memory="6Gi")))
    space.create(pod("waiting", container(memory="6Gi")))
    space.why_waiting("waiting")
    space.run(pod("urgent", container(memory="6Gi"), priorityClassName=space.name))
    space.delete("urgent", force=True)
    space.wait("waiting")
    space.api.patch(space.root, {"metadata": {"labels": {"audited": "yes"}}})
    space.set_policy("match: {namespaceLabels: {audited: 'yes'}}\nenforce: evict\ngrace: 0\nidle: {for: 1s}")
    space.create(pod("hog", container(script="exec use-gpu 2048", memory="1Gi")))
    workspace.until(lambda: space.events(reason="EvictedOverShare"), "the eviction")
    space.run(pod("notebook", container(), annotations={names.ATTACHABLE: "true"}))
    space.cluster.kubectl("gpuslice", "attach", "notebook", "-n", space.name, "--memory=512Mi")
    space.cluster.kubectl("gpuslice", "detach", "notebook", "-n", space.name)
    archive = f"{workspace.POLICIES}/{last_good.NAME}"
    workspace.until(lambda: "test" in space.api.get(archive).get("data", {}), "the policy to be archived")
    space.use_cards(card | {"healthy": False})
    workspace.until(lambda: space.events(reason="CardUnhealthy"), "the Event")
    failed = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": f"no healthy {names.SLOT}"}
    space.api.patch(f"{space.root}/pods/waiting/status", {"status": failed})
    workspace.until(lambda: space.events(reason="AgentUnavailable"), "the Event")
    for name, metadata in GROUPS.items():
        space.create(pod(name, container(memory="6Gi"), **metadata))
    space.api.patch(NODE, {"metadata": {"labels": {LABEL: "true"}}})  # to look for the Operator's plugin


def test_every_right_is_used_and_no_request_is_forbidden(space):
    cluster = space.cluster
    rights = granted(cluster)
    space.api.create(PRIORITY_CLASSES, {"metadata": {"name": space.name}, "value": 1000})
    try:
        cluster.release.apply("--reuse-values", TOTALS)
        cluster.wait_ready()
        # While Helm adds or removes roles, a request can be refused for a moment. So count from here.
        earlier = {entry["auditID"] for _, entry in requests(cluster)}
        exercise(space)
        workspace.until(lambda: names.MEMORY in space.api.get(NODE)["status"]["capacity"], "the totals")

        def unused():
            return rights - decided(cluster, "allow") - UNSEEN.keys()

        workspace.until(lambda: not unused(), lambda: f"these rights to be used: {unused()}")
        refused = {
            right
            for right, entry in requests(cluster)
            if entry.get("responseStatus", {}).get("code") == 403 and entry["auditID"] not in earlier
        }
        never_allowed = decided(cluster, "forbid") - decided(cluster, "allow")
    finally:
        space.api.patch(NODE, {"metadata": {"labels": {LABEL: None}}})
        space.api.delete(f"{PRIORITY_CLASSES}/{space.name}")
        cluster.release.apply("--reuse-values", "--set=agent.nodeTotals=false")
        cluster.wait_ready()
    assert UNSEEN.keys() <= rights
    assert (refused, never_allowed) == (set(), set())
