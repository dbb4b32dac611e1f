"""The Helm release through its life: upgrade, renewal, takeover and removal."""

import base64
import collections
import contextlib
import json
import math
import sys
import threading
from concurrent import futures

import pytest
import yaml
from cryptography import x509

from deploy.local.components import helm_release
from deploy.local.sandbox import teardown
from gpuslice.api import names, usage_reports
from gpuslice.k8s import kube
from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

SECRET = f"/api/v1/namespaces/{names.NAMESPACE}/secrets/{names.SELF_SIGNED_SECRET}"
RULES = names.WEBHOOK_CONFIGURATIONS[0]
IN_FLIGHT = 8


@contextlib.contextmanager
def repeating(action, pause, most=math.inf):
    """Calls `action(n)` in the background until the block ends. Any failure fails the test."""
    done, results = threading.Event(), []

    def run():
        while len(results) < most and not done.wait(pause):
            results.append(action(len(results)))

    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield results
        finally:
            done.set()
        running.result()


def own_pods(cluster):
    """But for the MPS pod, which an upgrade leaves running."""
    query = {"labelSelector": "app.kubernetes.io/component!=mps"}
    return {live["metadata"]["uid"] for live in cluster.api.get(helm_release.PODS, query)["items"]}


def all_serve(cluster, certificate):
    """Whether each replica of the webhook gives this certificate to a new connection."""
    script = (
        "import ssl, sys; "
        "sys.exit(any(ssl.get_server_certificate((host, 10250)) != sys.argv[1] for host in sys.argv[2:]))"
    )
    hosts = (replica["status"]["podIP"] for replica in cluster.release.pods("webhook"))
    return cluster.processes.succeeds("handshake", [sys.executable, "-c", script, certificate, *hosts])


def assert_undisturbed(space, before):
    (after,) = space.wait(before["metadata"]["name"])
    assert (
        after["status"]["containerStatuses"][0]["containerID"]
        == before["status"]["containerStatuses"][0]["containerID"]
    )
    assert "running" in after["status"]["containerStatuses"][0]["state"]


def test_an_upgrade_during_a_stream_of_pods_loses_none(space):
    cluster = space.cluster
    old = own_pods(cluster)
    image = "docker.io/local/gpuslice"
    assert cluster.processes.succeeds(
        "tag", [*teardown.CTR, "images", "tag", "--force", f"{image}:local", f"{image}:next"]
    )

    def check(n):
        assert space.check_placement(*space.wait(f"p{n}"))["main"][0][1] == 100 + n
        space.delete(f"p{n}")

    def stream(n):
        """It lasts as long as the upgrade does, and never fills the node."""
        space.create(pod(f"p{n}", container(memory=f"{100 + n}Mi")))
        if n >= IN_FLIGHT:
            check(n - IN_FLIGHT)

    with repeating(stream, 0.7) as made:
        workspace.until(lambda: len(made) > 2, "the stream")
        cluster.release.apply("--set=image.tag=next")
        workspace.until(lambda: not old & own_pods(cluster), "every old pod to be replaced")
        cluster.wait_ready()
    for n in range(len(made))[-IN_FLIGHT:]:
        check(n)


def test_a_new_leaf_and_a_new_ca_under_load_fail_no_request(space):
    api = space.api

    def stored(name):
        text = api.get(SECRET)["data"].get(name)
        return text and x509.load_pem_x509_certificate(base64.b64decode(text))

    def admit(_):
        admitted = api.create(space.path, pod("probe", container(memory="1Gi")), {"dryRun": "All"})
        assert names.INTENT in admitted["metadata"]["annotations"]

    with repeating(admit, 0.01) as answered:
        leaf, issuer = stored("tls.crt"), stored("ca.crt")
        api.patch(SECRET, {"data": {"tls.key": None}})
        workspace.until(lambda: stored("tls.crt") != leaf, "a new leaf")
        assert stored("ca.crt") == issuer
        api.patch(SECRET, {"data": {"ca.key": None}})
        workspace.until(lambda: stored("tls.crt").issuer != issuer.subject, "a leaf of the new CA")
        newest = base64.b64decode(api.get(SECRET)["data"]["tls.crt"]).decode()
        workspace.until(lambda: all_serve(space.cluster, newest), "every replica to serve it")
        # Ends the overlap early. The API server then connects anew, and accepts only the new leaf.
        rules = api.get(RULES)["webhooks"]
        trusted = x509.load_pem_x509_certificates(base64.b64decode(rules[0]["clientConfig"]["caBundle"]))
        assert {issuer, stored("ca.crt")} <= set(trusted)
        for rule in rules:
            rule["clientConfig"]["caBundle"] = api.get(SECRET)["data"]["ca.crt"]
        api.patch(RULES, {"webhooks": rules})
        so_far = len(answered)
        workspace.until(lambda: len(answered) > so_far + 50, "more requests")


def test_the_other_scheduler_takes_over_from_a_killed_leader(space):
    cluster = space.cluster
    uuids = space.use_cards(*["1Gi"] * 12)
    leader = cluster.release.leader()
    (standby,) = (
        replica
        for replica in cluster.release.pods("scheduler")
        if replica["metadata"]["uid"] != leader["metadata"]["uid"]
    )
    deployment = f"/apis/apps/v1/namespaces/{names.NAMESPACE}/deployments/gpuslice-scheduler"
    space.api.annotate(
        f"{helm_release.PODS}/{leader['metadata']['name']}",
        {"controller.kubernetes.io/pod-deletion-cost": "-1"},
    )

    def create(n):
        space.create(pod(f"p{n}", container(memory="1Gi")))

    def bound():
        return len(space.pods(fieldSelector="spec.nodeName=node-1"))

    try:
        with repeating(create, 0.1, most=10) as made:
            workspace.until(lambda: bound() > 2, "the first binds")
            cluster.release.signal(leader, "SIGKILL")
            space.api.patch(deployment, {"spec": {"replicas": 1}})  # or the kubelet would bring it back
        for n in range(len(made), 14):  # however late the kill came, these are left to the other
            create(n)
        workspace.until(lambda: bound() >= 12, "the takeover")
        assert cluster.release.leader()["metadata"]["uid"] == standby["metadata"]["uid"]
        running = space.wait(*space.pods(fieldSelector="spec.nodeName=node-1"))
        cards = collections.Counter(space.check_placement(live)["main"][0][0] for live in running)
        assert cards == dict.fromkeys(uuids, 1)
    finally:
        space.api.patch(deployment, {"spec": {"replicas": 2}})
        cluster.wait_ready()


@pytest.mark.parametrize("totals", [True, False], ids=["node totals on", "node totals off"])
def test_a_card_fails_and_recovers_and_a_kubelet_restart_kills_no_pod(space, totals):
    cluster = space.cluster
    cluster.release.apply("--reuse-values", f"--set=agent.nodeTotals={json.dumps(totals)}")
    cluster.wait_ready()
    good, bad = ({"model": "NVIDIA A10", "memory": "4Gi", "uuid": uuid} for uuid in ("GPU-good", "GPU-bad"))
    space.use_cards(good, bad)

    def advertised():
        return space.api.get("/api/v1/nodes/node-1")["status"]["allocatable"].get(names.MEMORY)

    def on(card, name):
        return pod(name, container(memory="2Gi", cards=1), annotations={names.UUIDS: card["uuid"]})

    workspace.until(lambda: bool(advertised()) == totals, "the totals")
    running = space.run(on(bad, "tenant"), on(good, "first"), on(good, "second"))
    space.use_cards(good, bad | {"healthy": False})
    space.create(on(bad, "next"))
    assert "unhealthy" in space.why_waiting("next")
    events = workspace.until(lambda: space.events(reason="CardUnhealthy"), "the Event")
    assert [event["involvedObject"]["name"] for event in events] == ["tenant"]
    space.use_cards(good, bad)
    running += space.wait("next")

    space.use_cards(good)  # as after a reset that the card does not come back from
    cluster.kill("kubelet")
    cluster.start("kubelet")
    space.wait_for_restarted_kubelet()
    for live in running:
        assert_undisturbed(space, live)
    workspace.until(lambda: bool(advertised()) == totals, "the totals")


def test_an_agent_can_change_only_the_inventory_and_status_of_its_own_node(space, tmp_path):
    cluster = space.cluster
    (agent,) = cluster.release.pods("agent")
    bound = {"kind": "Pod", "apiVersion": "v1", "name": agent["metadata"]["name"]}
    account = f"/api/v1/namespaces/{names.NAMESPACE}/serviceaccounts/gpuslice-agent/token"
    token = space.api.create(account, {"spec": {"boundObjectRef": bound}})["status"]["token"]
    space.api.create("/api/v1/nodes", {"metadata": {"name": "neighbour"}})

    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    as_agent = kube.connect(tmp_path / "kubeconfig")

    def change(node, body):
        try:
            as_agent.patch(f"/api/v1/nodes/{node}", body, {"dryRun": "All"})
        except kube.ApiError as error:
            return str(error)
        return ""

    inventory = {"metadata": {"annotations": {names.INVENTORY: "{}"}}}
    try:
        assert change("node-1", inventory) == ""
        assert "only its own node" in change("neighbour", inventory)
        for body in (
            {"spec": {"unschedulable": True}},
            {"metadata": {"labels": {"a": "b"}}},
            {"metadata": {"annotations": {"a": "b"}}},
        ):
            assert "only its node's inventory" in change("node-1", body)
        for lease in ("neighbour", "gpuslice-scheduler"):
            with pytest.raises(kube.ApiError, match="only the Lease of its own node"):
                as_agent.create(
                    usage_reports.leases(names.NAMESPACE), {"metadata": {"name": lease}}, {"dryRun": "All"}
                )
    finally:
        space.api.delete("/api/v1/nodes/neighbour")


def test_another_pod_reaches_the_extenders_status_but_not_its_bind_route(space):
    address = space.cluster.release.leader()["status"]["podIP"]
    tries = "".join(f"nc -w 30 {address} {port} </dev/null; echo PORT_{port}=$?; " for port in (8081, 8900))
    space.run(pod("neighbour", container(script=tries + workspace.RUN)))
    seen = space.environment("neighbour")
    assert (seen["PORT_8081"], seen["PORT_8900"]) == ("0", "1")


def test_uninstalling_leaves_running_pods_running_and_plain_pods_unblocked(space):
    cluster = space.cluster
    (before,) = space.run(pod("gpu", container(memory="1Gi")))
    try:
        cluster.release.uninstall()
        space.run(pod("plain", container()))
        assert_undisturbed(space, before)
        with pytest.raises(kube.ApiError, match="not found"):
            space.api.get(RULES)
    finally:
        cluster.release.apply()
        cluster.wait_ready()
    assert [claim["pod"] for claim in space.ledger()] == [f"{space.name}/gpu"]
