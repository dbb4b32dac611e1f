"""What the command line uses of the extender. It imports no other module of this package."""

import pathlib
import sys
import time
from collections.abc import Iterable, Sequence
from wsgiref.types import WSGIApplication

from extender.allocator import messages, queues, snapshots
from extender.cache import reservations
from extender.framework import node_arrays, node_info, pod_info, pod_requests
from extender.preemption import disruption_budgets
from extender.scheduler import cycle, long_searches, pod_groups, standings
from extender.serve import related_objects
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
Budget = disruption_budgets.Budget
GangDetails = pod_groups.Details
Standing = standings.Standing
QueueStatus = standings.QueueStatus
Usage = queues.Usage

claim_of_placed, claim_of_held = pod_info.of_placed, pod_info.of_held
read_node, count_node = node_info.read_node, node_info.count
reason_in_full, distances = messages.in_full, messages.distances
is_waiting, queue_statuses = standings.is_waiting, standings.of_queues
bound_of, show_amount = queues.bound_of, queues.show
blocking_budgets = disruption_budgets.blocking
read_budgets, read_gang_details = related_objects.budgets, related_objects.gang_details


def snapshot_of(
    policies: policy_set.PolicySet, nodes: Iterable[objects.Node], pods: Iterable[objects.Pod]
) -> Snapshot:
    """What a running extender would make of these objects, with the nominations that still hold."""
    return _scheduler_of(policies, nodes, pods).snapshot()


def standing_of(
    policies: policy_set.PolicySet,
    nodes: Iterable[objects.Node],
    pods: Sequence[objects.Pod],
    pod: objects.Pod,
    budgets: Sequence[Budget] = (),
    details: GangDetails | None = None,
) -> Standing:
    """Where one of these pods stands among those that wait."""
    scheduler = _scheduler_of(policies, nodes, pods)
    if details:
        scheduler.put_gang_details(pod, details)
    by_uid = {other.metadata.uid: other for other in pods}
    waiting = filter(is_waiting, pods)
    return scheduler.standing(pod.metadata.uid, waiting, budgets, time.time(), lambda uid, _: by_uid.get(uid))


def _scheduler_of(
    policies: policy_set.PolicySet, nodes: Iterable[objects.Node], pods: Iterable[objects.Pod]
) -> cycle.Scheduler:
    # Without `look_up` at first, so that counting pods asks the API server nothing about their namespaces.
    in_force = policy_set.PolicySet(policies.all, policies.namespace_labels)
    scheduler = cycle.Scheduler(lambda: in_force)
    for node in nodes:
        scheduler.put_node(node)
    for pod in pods:
        scheduler.put_pod(pod)
    scheduler.expire(time.time(), reservations.Kind.NOMINATED)
    in_force = policies
    return scheduler


def serve(
    listen: addresses.Address,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    namespace: str,
    pod: str | None,
    groups: str = "[]",
    placeholder_image: str = "",
    claims: bool = False,
) -> None:
    """Runs the extender until it is stopped."""
    from extender.serve import main, routes  # Flask is slow to load, and no other command needs it.
    from gpuslice.server import healthz, logs, worker, wsgi

    logs.configure("extender")
    wsgi.check_free(listen, health_listen)
    parsed = node_groups.parse(groups)
    api = kube.connect(kubeconfig)

    def build() -> WSGIApplication:
        service = main.Service(api, namespace, pod, parsed, placeholder_image, worker.step_aside, claims)
        pages = {"/ledger": service.ledger_page}
        healthz.serve(
            health_listen, lambda: service.not_ready() or worker.stalled(), pages, service.metrics_page
        )
        return routes.create_app(service)

    sys.setswitchinterval(long_searches.SWITCH_SECONDS)
    wsgi.serve(build, listen, waiting=gangs.MOST_MEMBERS)
