"""The ledger together with its reservations: what is assumed between filter and bind. Not thread-safe."""

from collections.abc import Callable, Sequence

from extender.allocator import snapshots
from extender.cache import reservations
from extender.framework import pod_info, pod_requests
from gpuslice.api import objects
from policies.api import policy_set

Kind = reservations.Kind

HOLD_SECONDS = 30.0  # for which an assumed pod keeps its cards
# Between filter and bind, kube-scheduler by default waits this long for volumes, and for ResourceClaims.
PRE_BIND_SECONDS = 600.0


class Refusal(Exception):
    """A bind that must not happen. The scheduler tries the pod again."""


class NotReserved(Refusal):
    """Filter has not passed the pod, or too long ago."""


class Cache:
    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.live = snapshots.Snapshot(policies)
        self.ledger = self.live.ledger
        self.reservations = reservations.Reservations(self.ledger)
        self.evicted: dict[str, float] = {}  # by UID, when. The watch may not have brought the deletion yet.

    def snapshot_for(self, *uids: str) -> snapshots.Snapshot:
        """The cluster as these pods may use it: the room that a nomination keeps for them counts as free."""
        nominated = list(filter(self.counts_as_nominated, uids))
        return self.live.fork().remove(*nominated) if nominated else self.live

    def assume(
        self, snapshot: snapshots.Snapshot, request: pod_requests.Request, nodes: Sequence[str], now: float
    ) -> reservations.Reservation:
        """Where kube-scheduler is still to pick among several nodes, the cards are chosen only at bind."""
        found = snapshot.allocation(request, nodes[0]) if len(nodes) == 1 else None
        return self.reserve(request, found, now + _seconds_until_bind(request.pod))

    def assume_again(
        self,
        snapshot: snapshots.Snapshot,
        request: pod_requests.Request,
        earlier: reservations.Reservation,
        nodes: Sequence[str],
        now: float,
    ) -> str | None:
        """Takes the same cards if they still have room, and gives their node. Raises `Unplaceable`."""
        choice, claim, uid = earlier.choice, earlier.claim, request.pod.metadata.uid
        if not (choice and claim and choice.node in nodes):
            return None
        if earlier.basis != self._basis(choice.node, request.policies):
            return None
        snapshot.check_quota(claim, request)
        self.reserve(request, (choice, claim), now + _seconds_until_bind(request.pod))
        if self.ledger.is_sound(uid):
            return choice.node
        self.reservations.end(uid, Kind.ASSUMED)
        return None

    def reserve(
        self,
        request: pod_requests.Request,
        found: tuple[pod_info.Choice, pod_info.Claim] | None,
        expires: float,
    ) -> reservations.Reservation:
        assumed = reservations.Reservation(request.pod, expires)
        if found:
            assumed.choice, assumed.claim = found
            assumed.basis = self._basis(assumed.choice.node, request.policies)
        self.reservations.add(assumed)
        return assumed

    def checked(self, assumed: reservations.Reservation, node: str, now: float) -> reservations.Reservation:
        """The same reservation if it still holds on this node, or else a new one. Raises `Refusal`."""
        pod, uid = assumed.pod, assumed.pod.metadata.uid
        if assumed.sent or (
            assumed.basis == self._basis(node, self.live.policies()) and self.ledger.is_sound(uid)
        ):
            return assumed
        self.reservations.end(uid, Kind.ASSUMED)
        snapshot = self.snapshot_for(uid)
        try:
            assumed = self.assume(snapshot, snapshot.within_quota(snapshot.resolve(pod)), [node], now)
        except pod_requests.Unplaceable as error:
            raise Refusal(str(error)) from error
        if assumed.choice is None:
            self.reservations.end(uid, Kind.ASSUMED)
            raise Refusal(f"node {node} no longer has room for the pod")
        return assumed

    def counts_as_nominated(self, uid: str) -> bool:
        reservation = self.reservations.counted(uid)
        return reservation is not None and reservation.kind is Kind.NOMINATED

    def has_place(self, uid: str) -> bool:
        """Whether the pod is bound or assumed."""
        return uid in self.ledger.claims and not self.counts_as_nominated(uid)

    def possibly_bound_to(self, uid: str) -> str | None:
        assumed = self.reservations.get(uid, Kind.ASSUMED)
        return self.ledger.claims[uid].node if self.has_place(uid) and (not assumed or assumed.sent) else None

    def _basis(self, node: str, policies: policy_set.PolicySet) -> tuple[object, ...]:
        return node, self.ledger.nodes.get(node), policies


def _seconds_until_bind(pod: objects.Pod) -> float:
    has_volumes = any(volume.persistent_volume_claim or volume.ephemeral for volume in pod.spec.volumes)
    return HOLD_SECONDS + PRE_BIND_SECONDS * (has_volumes + pod.spec.has_other_claims)
