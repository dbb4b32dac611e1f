"""Room kept for a pod while its victims end. The scheduler clears `nominatedNodeName` where only an
extender refused, so the nomination is an annotation of ours, which also outlives a restart."""

import contextlib
from collections.abc import Iterator

from extender.cache import ledgers
from extender.framework import pod_info
from gpuslice.api import names, objects, pod_allocations, records

_PREFIX = "nomination/"


def key(uid: str) -> str:
    """Its place in the ledger, apart from the hold that the pod gets in the end."""
    return _PREFIX + uid


def is_key(uid: str) -> bool:
    return uid.startswith(_PREFIX)


class Nominations:
    """`now` is wall-clock time, since another process may read what this one wrote. Not thread-safe."""

    def __init__(self, ledger: ledgers.Ledger) -> None:
        self._ledger = ledger
        self._current: dict[str, tuple[float, pod_info.Claim]] = {}
        self._ended: dict[str, float] = {}  # by UID: the expiry of the last one, which must not come back

    def __contains__(self, uid: str) -> bool:
        return uid in self._current

    def is_pending(self, uid: str) -> bool:
        """Whether the pod's room is kept, but its victims still have it."""
        return key(uid) in self._ledger.claims and not self._ledger.is_sound(key(uid))

    def observe(self, pod: objects.Pod) -> None:
        """Takes over the nomination written on a waiting pod."""
        with contextlib.suppress(records.RecordError, KeyError):
            self.add(pod, records.decode(records.Nomination, pod.metadata.annotations[names.NOMINATION]))

    def add(self, pod: objects.Pod, nomination: records.Nomination) -> None:
        uid = pod.metadata.uid
        newest = max(self._ended.get(uid, 0), self._current[uid][0] if uid in self._current else 0)
        if nomination.expires > newest:
            held = pod_allocations.held(nomination.placement, pod_allocations.stages(pod.spec))
            self._current[uid] = (nomination.expires, pod_info.of_held(pod, nomination.node, held))
            self.sync(uid)

    def end(self, uid: str) -> None:
        """Takes a pod's UID, or the key of its nomination."""
        uid = uid.removeprefix(_PREFIX)
        if uid in self._current:
            self._ended[uid] = self._current.pop(uid)[0]
            self.sync(uid)

    def forget(self, uid: str) -> None:
        self.end(uid)
        self._ended.pop(uid, None)

    def expire(self, now: float) -> None:
        for uid in [uid for uid, (expires, _) in self._current.items() if expires <= now]:
            self.end(uid)

    def sync(self, uid: str) -> None:
        """A nomination counts as a hold, except while the pod has a real one."""
        if uid in self._current and uid not in self._ledger.claims:
            self._ledger.book(key(uid), self._current[uid][1])
        else:
            self._ledger.release(key(uid))

    @contextlib.contextmanager
    def usable_by(self, uid: str) -> Iterator[None]:
        """Lets a pod see the room that is kept for it."""
        if uid not in self._current:
            yield
            return
        try:
            with self._ledger.without(key(uid)):
                yield
        finally:
            self.sync(uid)
