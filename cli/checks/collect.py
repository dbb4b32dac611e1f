"""Reads from the API server all that the checks need. It changes nothing in the cluster."""

import datetime
import functools
import urllib.parse
from collections.abc import Callable
from concurrent import futures

from cli.checks import claims, facts, node_groups
from cli.cluster import own_pods
from gpuslice.api import names
from gpuslice.dra import resource_claims, resource_slices
from gpuslice.k8s import kube

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


def gather(api: kube.Client, namespace: str, probe_namespace: str = facts.PROBE_NAMESPACE) -> facts.Facts:
    """Raises `ApiError` only if the cluster does not answer at all."""
    answers: dict[str, facts.Object | facts.Failed] = {"version": api.get("/version")}
    within = f"namespaces/{urllib.parse.quote(namespace, safe='')}"
    mutating, validating = names.WEBHOOK_CONFIGURATIONS
    service = f"kubernetes.io/service-name={names.WEBHOOK_SERVICE}"
    resources = node_groups.resources({names.MEMORY: "1Mi"})
    spec = own_pods.restricted_spec({"name": "main", "image": "never-pulled", "resources": resources})
    pod = {"metadata": {"generateName": "gpuslice-doctor-"}, "spec": spec}

    def get(path: str, **query: str) -> Callable[[], facts.Object]:
        return lambda: api.get(path, query)

    def certificate(secret: str) -> Callable[[], facts.Object]:
        # The private keys in the same Secret are not kept.
        return lambda: {"leaf": api.get(f"/api/v1/{within}/secrets/{secret}").get("data", {}).get("tls.crt")}

    calls = {
        "mutating": get(mutating),
        "validating": get(validating),
        "endpoints": get(f"/apis/discovery.k8s.io/v1/{within}/endpointslices", labelSelector=service),
        "webhook": get(f"/apis/apps/v1/{within}/deployments/gpuslice-webhook"),
        "scheduler": get(f"/apis/apps/v1/{within}/deployments/gpuslice-scheduler"),
        "agent": get(f"/apis/apps/v1/{within}/daemonsets/gpuslice-agent"),
        "lease": get(f"/apis/coordination.k8s.io/v1/{within}/leases/gpuslice-scheduler"),
        "pods": get(f"/api/v1/{within}/pods", labelSelector="app.kubernetes.io/name=gpuslice"),
        "events": get(f"/api/v1/{within}/events", fieldSelector="reason=FailedMount"),
        "policies": get(f"/api/v1/{within}/configmaps", labelSelector=names.POLICY),
        "nodes": get("/api/v1/nodes"),
        "namespaces": get("/api/v1/namespaces"),
        "quotas": get("/api/v1/resourcequotas"),
        "autoscaler status": get("/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"),
        "runtime classes": get("/apis/node.k8s.io/v1/runtimeclasses"),
        "slices": get(resource_slices.PATH),
        "device class": get(f"{resource_claims.API}/deviceclasses/{names.DRA_DRIVER}"),
        "self-signed": certificate(names.SELF_SIGNED_SECRET),
        "cert-manager": certificate("gpuslice-webhook-tls"),
        "probe": lambda: api.create(kube.namespaced(probe_namespace, "pods"), pod, {"dryRun": "All"}),
    }
    now = datetime.datetime.now(datetime.UTC)  # before the calls, so that a slow one does not age the lease
    with futures.ThreadPoolExecutor(4) as pool:
        answers |= zip(calls, pool.map(_answer, calls.values()), strict=True)
        known = facts.Facts(namespace, now, answers, probe_namespace)
        if not isinstance(answers["mutating"], facts.Failed) and claims.is_on(known):
            reviews = {
                f"{account} {right}": functools.partial(
                    api.create, _REVIEWS, claims.review(namespace, account, right)
                )
                for account, rights in claims.RIGHTS.items()
                for right in rights
            }
            answers |= zip(reviews, pool.map(_answer, reviews.values()), strict=True)
    return known


def _answer(call: Callable[[], facts.Object]) -> facts.Object | facts.Failed:
    try:
        return call()
    except kube.ApiError as error:
        return facts.Failed(error.status, str(error))
