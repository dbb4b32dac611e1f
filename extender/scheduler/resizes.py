"""Decides on requests to resize a running container.

The new size takes effect with one write of the placement, on condition that the pod has not changed. So
the next version of the pod settles the matter, and until then the ledger counts the larger size.
"""

import msgspec

from extender.allocator import snapshots
from extender.framework import node_arrays, pod_info, pod_requests
from extender.scheduler import assumed
from gpuslice.api import attachments, names, objects, pod_allocations, records
from gpuslice.text import spelling, units
from policies.api import limits

Refusal = assumed.Refusal


class Resizes:
    """Not thread-safe."""

    def __init__(self, cache: assumed.Cache) -> None:
        self._cache = cache
        self.asked: dict[str, objects.Pod] = {}  # by UID, as the watch last had them
        self._decided: dict[str, records.Placement] = {}

    def is_news(self, pod: objects.Pod) -> bool:
        """For each bound pod that the watch brings. False if it must not replace what the ledger has."""
        uid = pod.metadata.uid
        if uid in self._decided and self.is_current(pod):
            return False
        self.forget(uid)
        if names.RESIZE in pod.metadata.annotations and not pod.finished:
            self.asked[uid] = pod
        return True

    def is_current(self, pod: objects.Pod) -> bool:
        known = self.asked.get(pod.metadata.uid)
        return known is not None and known.metadata.resource_version == pod.metadata.resource_version

    def forget(self, uid: str) -> None:
        self.asked.pop(uid, None)
        self._decided.pop(uid, None)

    def decide(self, pod: objects.Pod, request: records.Resize) -> records.Placement:
        """The pod's new placement, the same until the pod changes. Raises `Refusal`."""
        uid, live = pod.metadata.uid, self._cache.live
        if uid not in self._decided:
            old = _placement(pod, request)
            state = live.ledger.fleet().node(pod.spec.node_name)
            new = _resized(old, request, state)
            try:
                if grows(old, request):
                    live.ledger.book(uid, _grown(live.fork(), pod, new, request.container))
                else:
                    _check_totals(live, pod, new, request.container)
            except pod_requests.Unplaceable as error:
                raise Refusal(str(error)) from error
            self._decided[uid] = new
        return self._decided[uid]


def grows(old: records.Placement, request: records.Resize) -> bool:
    shares = old.containers.get(request.container, ())
    return any(
        new.memory_mib > was.memory_mib for was, new in zip(shares, request.applied_to(shares), strict=True)
    )


def _placement(pod: objects.Pod, request: records.Resize) -> records.Placement:
    if attachments.of(pod) or request.container not in pod_allocations.stages(pod.spec)[-1]:
        raise Refusal(
            f"it has no running container {spelling.quote(request.container)} with a share of its own"
        )
    if pod.spec.has_our_claims:
        raise Refusal("its share is a ResourceClaim's, whose allocation cannot change; create both again")
    if pod.metadata.deletion_timestamp:
        raise Refusal("it is ending")
    try:
        return pod_allocations.placement_of(pod)
    except records.RecordError as error:
        raise Refusal(str(error)) from error


def _resized(
    old: records.Placement, request: records.Resize, node: node_arrays.NodeState
) -> records.Placement:
    shares, raised = request.applied_to(old.containers[request.container]), dict(old.overcommit)
    cards = {state.card.uuid: state for state in node.cards}
    for share in shares if grows(old, request) else ():
        state = cards.get(share.uuid)
        if not state or state.withdrawn or not state.card.healthy or node.fault:
            cause = f": {node.fault.value}" if node.fault else ", as it is cordoned, withdrawn or unhealthy"
            raise Refusal(f"no more is granted of card {share.uuid} now{cause}")
        if share.memory_mib > state.size_mib:
            raise Refusal(f"card {share.uuid} has {units.format_mib(state.size_mib)} in all; ask for less")
        if state.limit.memory_mib > state.card.memory_mib:
            raised[share.uuid] = records.Limit(state.limit.memory_mib, state.limit.core)
    containers = {**old.containers, request.container: shares}
    return msgspec.structs.replace(old, containers=containers, overcommit=raised, resized=True)


def _grown(
    trial: snapshots.Snapshot, pod: objects.Pod, new: records.Placement, container: str
) -> pod_info.Claim:
    """Checks it as a new pod of that size would be checked. Raises `Refusal` or `Unplaceable`."""
    uid, node, ledger = pod.metadata.uid, pod.spec.node_name, trial.ledger
    request, claim = trial.resolve(pod), pod_info.of_placed(pod, node, new)
    if new.by_kueue or names.KUEUE_ADMITTED in pod.metadata.labels:
        raise Refusal("Kueue admitted it, and its quota would not see the growth; submit the job again")
    shares = list(new.containers[container])
    for other in ledger.pods_on(node).values():
        if (to := other.attachment) and (to.uid, to.container) == (uid, container):
            shares += [records.Share(uuid, *load[:2]) for uuid, load in (other.cards or {}).items()]
    asks = [records.Ask(share.memory_mib, core=share.core) for share in attachments.summed(shares)]
    if problem := limits.excess(asks, request.policy):
        raise Refusal(f"container {spelling.quote(container)} {problem}")
    before = {state.card.uuid: state for state in ledger.fleet().node(node).cards}
    trial.remove(uid).check_quota(claim, request)
    ledger.book(uid, claim)
    for share in new.containers[container]:
        if trial.kept and share.uuid in trial.kept.uuids:
            raise Refusal(
                f"the room on card {share.uuid} is kept for {trial.kept.name}, which has waited long"
            )
    if not ledger.is_sound(uid):
        states = [before[share.uuid] for share in new.containers[container]]
        free = min(max(state.limit.memory_mib - state.used.memory_mib, 0) for state in states)
        raise Refusal(
            f"its card has only {units.format_mib(free)} free; ask for less, or create the pod again"
        )
    return claim


def _check_totals(live: snapshots.Snapshot, pod: objects.Pod, new: records.Placement, container: str) -> None:
    """The kubelet would go on counting the request, and fail the pod that is given the freed memory."""
    node, intent = live.ledger.nodes.get(pod.spec.node_name), pod.record(records.Intent)
    if not (node and node.totals and intent):
        return
    sizes = live.ledger.card_sizes(pod.spec.node_name)
    for ask, share in zip(intent.containers.get(container, ()), new.containers[container], strict=False):
        if share.memory_mib < pod_requests.memory_on([ask], sizes.get(share.uuid, records.MAX_MIB)):
            raise Refusal(
                "its node advertises totals (agent.nodeTotals), so the kubelet would go on counting the "
                "request; change the request, and create the pod again"
            )
