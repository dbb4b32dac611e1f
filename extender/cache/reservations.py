"""Cards that are kept for a pod although it is not, or no longer, running on them."""

import dataclasses
import enum

from extender.cache import ledgers
from extender.framework import pod_info
from gpuslice.api import objects, records


class Kind(enum.StrEnum):
    """Why the cards are kept. Where a pod has several reservations, the first of these counts."""

    # An attach pod keeps its share after it has finished, for as long as its target has the card open.
    ATTACHED = enum.auto()
    # Filter has passed the pod, and the watch has not yet reported it as bound.
    ASSUMED = enum.auto()
    # The pod has preempted others, and waits for them to end.
    NOMINATED = enum.auto()


@dataclasses.dataclass
class Reservation:
    pod: objects.Pod
    expires: float  # wall-clock time for a nomination, which another process may read; otherwise monotonic
    choice: pod_info.Choice | None = None  # None while kube-scheduler is still to pick among several nodes
    basis: tuple[object, ...] = ()  # the node and policies at filter; if they change, bind chooses again
    sent: bool = False  # once a Binding was sent the pod may be running, so the clock alone frees nothing
    unanswered: int = 0  # Bindings that the API server has not rejected
    kind: Kind = Kind.ASSUMED
    claim: pod_info.Claim | None = None  # what the ledger counts for it


class Reservations:
    """Keeps each reservation in the ledger under its pod's own UID. Not thread-safe."""

    def __init__(self, ledger: ledgers.Ledger) -> None:
        self._ledger = ledger
        self._by_kind: dict[Kind, dict[str, Reservation]] = {kind: {} for kind in Kind}
        self._last_nominated: dict[str, float] = {}  # by UID, the expiry of the pod's latest nomination

    def get(self, uid: str, kind: Kind) -> Reservation | None:
        return self._by_kind[kind].get(uid)

    def of_kind(self, kind: Kind) -> list[Reservation]:
        return list(self._by_kind[kind].values())

    def counted(self, uid: str) -> Reservation | None:
        """The pod's reservation that the ledger counts."""
        for reservations in self._by_kind.values():
            if uid in reservations and reservations[uid].claim:
                return reservations[uid]
        return None

    def kinds(self) -> dict[str, Kind]:
        """By UID, the kind of each reservation that the ledger counts."""
        counted = ((uid, self.counted(uid)) for uids in self._by_kind.values() for uid in uids)
        return {uid: reservation.kind for uid, reservation in counted if reservation}

    def add(self, reservation: Reservation) -> None:
        uid = reservation.pod.metadata.uid
        self._by_kind[reservation.kind][uid] = reservation
        self._update_ledger(uid)

    def nominate(self, pod: objects.Pod, nomination: records.Nomination) -> bool:
        """False for one that is not new. The annotation stays on the pod, and must not bring it back."""
        uid = pod.metadata.uid
        if nomination.expires <= self._last_nominated.get(uid, 0):
            return False
        claim = pod_info.of_placed(pod, nomination.node, nomination.placement)
        self._last_nominated[uid] = nomination.expires
        self.add(Reservation(pod, nomination.expires, kind=Kind.NOMINATED, claim=claim))
        return True

    def end(self, uid: str, kind: Kind) -> None:
        if self._by_kind[kind].pop(uid, None):
            self._update_ledger(uid)

    def forget(self, uid: str) -> None:
        """For a pod that is bound or gone. The caller tells the ledger which."""
        self._by_kind[Kind.ASSUMED].pop(uid, None)
        self._by_kind[Kind.NOMINATED].pop(uid, None)
        self._last_nominated.pop(uid, None)

    def _update_ledger(self, uid: str) -> None:
        if (reservation := self.counted(uid)) and reservation.claim:
            self._ledger.book(uid, reservation.claim)
        else:
            self._ledger.release(uid)
