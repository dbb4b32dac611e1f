"""Reads the facts from the API. It judges nothing and changes nothing."""

import datetime
import urllib.parse
from collections.abc import Callable
from concurrent import futures

from cli.checks import facts, node_groups
from gpuslice.api import names
from gpuslice.k8s import kube

_ISSUED_SECRET = "gpuslice-webhook-tls"
# It passes the strictest Pod Security level.
_PROBE = {
    "metadata": {"generateName": "gpuslice-doctor-"},
    "spec": {
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "main",
                "image": "never-pulled",
                "resources": node_groups.resources({names.PERCENT: "1"}),
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
    },
}


def gather(api: kube.Client, namespace: str, probe_namespace: str = facts.PROBE_NAMESPACE) -> facts.Facts:
    """Raises `ApiError` only if the cluster does not answer at all."""
    answers: dict[str, facts.Object | facts.Failed] = {"version": api.get("/version")}
    within = f"namespaces/{urllib.parse.quote(namespace, safe='')}"
    mutating, validating = names.WEBHOOK_CONFIGURATIONS

    def get(path: str, labels: str = "") -> Callable[[], facts.Object]:
        return lambda: api.get(path, {"labelSelector": labels} if labels else None)

    def certificate(secret: str) -> Callable[[], facts.Object]:
        # The keys beside it are not kept.
        return lambda: {"leaf": api.get(f"/api/v1/{within}/secrets/{secret}").get("data", {}).get("tls.crt")}

    calls = {
        "mutating": get(mutating),
        "validating": get(validating),
        "endpoints": get(
            f"/apis/discovery.k8s.io/v1/{within}/endpointslices",
            f"kubernetes.io/service-name={names.WEBHOOK_SERVICE}",
        ),
        "webhook": get(f"/apis/apps/v1/{within}/deployments/gpuslice-webhook"),
        "scheduler": get(f"/apis/apps/v1/{within}/deployments/gpuslice-scheduler"),
        "agent": get(f"/apis/apps/v1/{within}/daemonsets/gpuslice-agent"),
        "lease": get(f"/apis/coordination.k8s.io/v1/{within}/leases/gpuslice-scheduler"),
        "pods": get(f"/api/v1/{within}/pods", "app.kubernetes.io/name=gpuslice"),
        "events": lambda: api.get(f"/api/v1/{within}/events", {"fieldSelector": "reason=FailedMount"}),
        "policies": get(f"/api/v1/{within}/configmaps", names.POLICY),
        "nodes": get("/api/v1/nodes"),
        "runtime classes": get("/apis/node.k8s.io/v1/runtimeclasses"),
        "self-signed": certificate(names.SELF_SIGNED_SECRET),
        "cert-manager": certificate(_ISSUED_SECRET),
        "probe": lambda: api.create(kube.namespaced(probe_namespace, "pods"), _PROBE, {"dryRun": "All"}),
    }
    now = datetime.datetime.now(datetime.UTC)  # before the calls, so that a slow one does not age the lease
    with futures.ThreadPoolExecutor(4) as pool:
        answers |= zip(calls, pool.map(_answer, calls.values()), strict=True)
    return facts.Facts(namespace, now, answers, probe_namespace)


def _answer(call: Callable[[], facts.Object]) -> facts.Object | facts.Failed:
    try:
        return call()
    except kube.ApiError as error:
        return facts.Failed(error.status, str(error))
