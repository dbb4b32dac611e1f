"""The pods that controllers will make in place of moved ones, and the room that is held for them.

A replacement has no UID until it exists, so its room is held as a nomination of a copy of the moved pod.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import msgspec
import numpy as np

from extender.allocator import gang_placement, snapshots
from extender.cache import reservations
from extender.framework import pod_info, pod_requests
from extender.preemption import defragmenting
from extender.scheduler import assumed, unschedulable
from gpuslice.api import names, objects, records

Kind = assumed.Kind
ReadPod = Callable[[str, pod_info.Claim], objects.Pod | None]  # takes a pod's UID and claim


def finder(snapshot: snapshots.Snapshot, read: ReadPod) -> defragmenting.Replacement:
    filters, fleet = unschedulable.NodeFilters(snapshot.ledger), snapshot.ledger.fleet()

    @functools.cache
    def member(uid: str) -> gang_placement.Member | None:
        claim = snapshot.ledger.claims[uid]
        if not (pod := read(uid, claim)):
            return None
        try:
            request = snapshot.resolve(_copy_of(pod))
        except pod_requests.Unplaceable:
            return None
        rows = np.flatnonzero(filters.passing(pod.spec, ()))
        if not unschedulable.WaitingPod(pod, "", 0, rows, None).can_be_judged():
            rows = np.intersect1d(rows, fleet.rows([claim.node]))  # only this node is known to suit it
        return gang_placement.Member(request, rows)

    return member


class Held:
    """Not thread-safe."""

    def __init__(self, cache: assumed.Cache) -> None:
        self._cache = cache
        self._moves: dict[str, defragmenting.Move] = {}  # by the UID of the copy

    def add(self, moves: Sequence[defragmenting.Move], going: Collection[str], expires: float) -> bool:
        """All or none. False if a place is no longer free, even with the pods gone that are `going`."""
        cache, claims = (
            self._cache,
            [pod_info.of_placed(move.replacement.request.pod, *move.choice) for move in moves],
        )
        trial = cache.live.fork({claim.node for claim in claims}).remove(*going)
        for move, claim in zip(moves, claims, strict=True):
            trial.ledger.book(move.replacement.uid, claim)
            if move.uid not in cache.ledger.claims or not trial.ledger.is_sound(move.replacement.uid):
                return False
        for move, claim in zip(moves, claims, strict=True):
            pod = move.replacement.request.pod
            cache.reservations.add(reservations.Reservation(pod, expires, kind=Kind.NOMINATED, claim=claim))
            self._moves[move.replacement.uid] = move
        return True

    def hand_over(self, pod: objects.Pod) -> None:
        """Gives a new pod the room that is held for the next pod of its controller."""
        held, uid = self._cache.reservations, pod.metadata.uid
        for key, move in list(self._moves.items()):
            if not (reservation := held.get(key, Kind.NOMINATED)):
                del self._moves[key]
            elif uid not in self._cache.ledger.claims and _origin(pod) == _origin(reservation.pod):
                held.end(key, Kind.NOMINATED)
                held.nominate(pod, records.Nomination(*move.choice, reservation.expires))


def _origin(pod: objects.Pod) -> tuple[object, ...]:
    metadata = pod.metadata
    owner = metadata.controller and metadata.controller.uid
    return metadata.namespace, owner, metadata.annotations.get(names.INTENT), pod.gpu_containers


def _copy_of(pod: objects.Pod) -> objects.Pod:
    metadata = pod.metadata
    name, uid = f"{metadata.name}'s replacement", f"replacement-of-{metadata.uid}"
    return objects.Pod(
        msgspec.structs.replace(metadata, name=name, uid=uid), msgspec.structs.replace(pod.spec, node_name="")
    )
