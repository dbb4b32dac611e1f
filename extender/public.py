"""What the command line uses of the extender. It imports no other module of this package."""

import pathlib
import time
from collections.abc import Iterable
from wsgiref.types import WSGIApplication

from extender.allocator import messages, snapshots
from extender.cache import reservations
from extender.framework import node_arrays, node_info, pod_info, pod_requests
from extender.scheduler import cycle
from gpuslice.api import gangs, node_groups, objects
from gpuslice.k8s import kube
from gpuslice.server import addresses
from policies.api import policy_set

Snapshot = snapshots.Snapshot
Request = pod_requests.Request
Demand = pod_requests.Demand
Unplaceable = pod_requests.Unplaceable
Choice = pod_info.Choice
Claim = pod_info.Claim
CardState = node_arrays.CardState

claim_of_placed, claim_of_held = pod_info.of_placed, pod_info.of_held
read_node, count_node = node_info.read_node, node_info.count
reason_in_full, distances = messages.in_full, messages.distances


def snapshot_of(
    policies: policy_set.PolicySet, nodes: Iterable[objects.Node], pods: Iterable[objects.Pod]
) -> Snapshot:
    """What a running extender would make of these objects, with the nominations that still hold."""
    # Without `look_up`, so that counting other pods asks the API server nothing about their namespaces.
    known = policy_set.PolicySet(policies.all, policies.namespace_labels)
    scheduler = cycle.Scheduler(lambda: known)
    for node in nodes:
        scheduler.put_node(node)
    for pod in pods:
        scheduler.put_pod(pod)
    scheduler.expire(time.time(), reservations.Kind.NOMINATED)
    return scheduler.snapshot().fork(policies=policies)


def serve(
    listen: addresses.Address,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    namespace: str,
    pod: str | None,
    groups: str = "[]",
    placeholder_image: str = "",
) -> None:
    """Runs the extender until it is stopped."""
    from extender.serve import main, routes  # Flask is slow to load, and no other command needs it.
    from gpuslice.server import healthz, logs, worker, wsgi

    logs.configure("extender")
    wsgi.check_free(listen, health_listen)
    parsed = node_groups.parse(groups)
    api = kube.connect(kubeconfig)

    def build() -> WSGIApplication:
        service = main.Service(api, namespace, pod, parsed, placeholder_image, worker.step_aside)
        pages = {"/ledger": service.ledger_page}
        healthz.serve(
            health_listen, lambda: service.not_ready() or worker.stalled(), pages, service.metrics_page
        )
        return routes.create_app(service)

    wsgi.serve(build, listen, waiting=gangs.MOST_MEMBERS)
