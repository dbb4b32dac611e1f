"""Where a waiting pod and the queues stand, for `why`, `queues` and the metrics."""

import collections
import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from extender.allocator import kept_room, queues, snapshots
from extender.framework import pod_info, pod_requests
from extender.preemption import defragmenting, planning
from extender.scheduler import assumed, coscheduling, post_filter, replacements, scheduling_queue
from gpuslice.api import names, objects
from policies.api import policy_set, schema


class QueueStatus(NamedTuple):
    queue: schema.Queue
    guarantee: queues.Bound  # scaled down, if more is promised than the cluster has
    used: queues.Usage
    borrowed: queues.Usage
    waiting: queues.Usage
    waiting_pods: int


class Standing(NamedTuple):
    snapshot: snapshots.Snapshot  # without the pod, and with the other members of its gang that fit
    queue: QueueStatus | None = None
    guaranteed: bool = False
    ahead: Sequence[str] = ()  # the pods and gangs that get freed room before it
    gang: str = ""  # why its gang waits
    members_missing: int = 0  # of those that exist, how many do not fit
    kept: kept_room.Kept | None = None  # for it, or from it
    budgets: planning.Budgets = ()  # those that stop it from evicting its way in
    too_young: bool = False  # it could evict its way in, but for `minRuntime`
    unjudged: bool = False  # it may evict, but not on the nodes that lack its CPU or memory
    moves: Sequence[pod_info.Claim] = ()  # the pods that defragmenting would move for it
    node: str = ""  # to which it would then go
    budgets_against_moves: planning.Budgets = ()


def is_waiting(pod: objects.Pod) -> bool:
    spec = pod.spec
    unbound = not (spec.node_name or spec.scheduling_gates or pod.finished or pod.metadata.deletion_timestamp)
    return unbound and bool(pod.gpu_containers) and names.INTENT in pod.metadata.annotations


def of_queues(snapshot: snapshots.Snapshot, waiting: Iterable[objects.Pod]) -> list[QueueStatus]:
    """By name, and last the one for the namespaces that have none. It is empty if there is no Queue."""
    if not (named := sorted(snapshot.policies().queues, key=lambda queue: queue.name)):
        return []
    accounts, needs = snapshot.accounts, collections.defaultdict(list)
    for pod in waiting:
        need = queues.Usage()
        with contextlib.suppress(pod_requests.Unplaceable):
            need = accounts.need(snapshot.resolve(pod).demand)
        needs[accounts.queue_of(pod.metadata.namespace).name].append(need)
    return [
        QueueStatus(
            queue,
            accounts.guarantee(queue),
            accounts.used(queue),
            accounts.borrowed(queue),
            queues.total(needs[queue.name]),
            len(needs[queue.name]),
        )
        for queue in (*named, policy_set.NO_QUEUE)
    ]


def of_pod(
    cache: assumed.Cache,
    queue: scheduling_queue.SchedulingQueue,
    planner: post_filter.PostFilter,
    uid: str,
    budgets: planning.Budgets,
    now: float,
    read: replacements.ReadPod = lambda *_: None,
) -> Standing:
    """For a scheduler that was filled only to be asked this: it leaves the gang's room reserved."""
    line = queue.all_in_order(now)
    places = (
        n for n, (_, entry) in enumerate(line) if any(one.pod.metadata.uid == uid for one in entry.pods)
    )
    if (place := next(places, None)) is None:
        return Standing(cache.live.fork().remove(uid))
    (order, entry), waiting, live = line[place], queue.waiting[uid], cache.live
    waiting.history.volumes = ()  # the extender reads them, and here they are taken to suit every node
    if begun := planner.round(now):
        live.kept, _ = begun._replace(preemptors=[]).run(lambda: budgets)
    own = live.accounts.queue_of(waiting.pod.metadata.namespace)
    statuses = of_queues(live, (waiting.pod for waiting in queue.waiting.values()))
    found = Standing(
        live.fork().remove(*(waiting.pod.metadata.uid for waiting in entry.pods)),
        next((status for status in statuses if status.queue is own and own.name), None),
        not order.borrows,
        [other.name for _, other in line[:place]],
        unjudged=not order.borrows and bool(waiting.short.size) and not waiting.can_be_judged(),
    )
    if job := planner.job(order, entry):
        found = _with_evictions(found, planner, job, budgets, now)
        found = _with_moves(found, planner.cluster(now)(), job, budgets, read)
    found.snapshot.kept = found.kept
    return _with_gang(found, queue, entry, uid, now)


def _with_evictions(
    found: Standing,
    planner: post_filter.PostFilter,
    job: planning.Job,
    budgets: planning.Budgets,
    now: float,
) -> Standing:
    kept, request = found.snapshot.kept, job.members[0].request
    if kept and (kept.members & job.uids or kept.binds(request, found.snapshot.accounts)):
        found = found._replace(kept=kept)
    cluster = planner.cluster(now)()
    blocking = planning.blocking_budgets(cluster, job, budgets)
    if blocking or not found.snapshot.policies().queues or planning.plan(cluster, job, lambda: budgets):
        return found._replace(budgets=blocking)
    cluster.now = math.inf
    later = planning.plan(cluster, job, lambda: budgets)
    return found._replace(too_young=bool(later and later.victims))


def _with_moves(
    found: Standing,
    cluster: planning.Cluster,
    job: planning.Job,
    budgets: planning.Budgets,
    read: replacements.ReadPod,
) -> Standing:
    replacement = replacements.finder(cluster.snapshot, read)
    if plan := defragmenting.plan(cluster, job, replacement, budgets):
        return found._replace(
            moves=[move.claim for move in plan.moves], node=plan.preemption.plans[0][1].choice.node
        )
    return found._replace(
        budgets_against_moves=defragmenting.blocking_budgets(cluster, job, replacement, budgets)
    )


def _with_gang(
    found: Standing,
    queue: scheduling_queue.SchedulingQueue,
    entry: scheduling_queue.Entry,
    uid: str,
    now: float,
) -> Standing:
    if not ((group := entry.group) and entry.tally):
        return found
    if not queue.coscheduler.is_complete(group, entry.tally, len(entry.pods)):
        return found._replace(gang=group.text)
    if len(members := queue.members(entry)) < entry.need:
        return found  # a member's policy is in the way, which the scheduler's message says
    queue.coscheduler.reserve(group, entry.tally, members, now)
    if group.code == coscheduling.BINDING:
        return found
    placed = 0
    for member in [member for member in members if member.uid != uid][: entry.need - 1]:
        with contextlib.suppress(pod_requests.Unplaceable):
            placed += bool(found.snapshot.place_among(member.request, member.rows))
    return found._replace(gang=group.text, members_missing=entry.need - placed)
