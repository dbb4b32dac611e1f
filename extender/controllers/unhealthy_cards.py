"""Evicts the pods of a card that has failed, where a CardPolicy says `onUnhealthy: evict`."""

import threading
import time
from collections.abc import Callable

from extender.cache import reservations
from extender.scheduler import cycle
from gpuslice.api import names, objects
from gpuslice.k8s import evictions, kube
from gpuslice.server import loops
from policies.api import policy_set

EVICTED, BLOCKED = "EvictedCardUnhealthy", "EvictionBlocked"
GRACE_SECONDS = 60.0  # the agent keeps a card unhealthy for half of this after it only failed to answer once
_ROUND_SECONDS, _RETRY_SECONDS = 2.0, 10.0


class Controller:
    def __init__(
        self,
        api: kube.Client,
        scheduler: cycle.Scheduler,
        policies: Callable[[], policy_set.PolicySet],
        evictor: evictions.Evictor,
        active: Callable[[], bool],
    ) -> None:
        self._api, self._scheduler, self._policies = api, scheduler, policies
        self._evictor, self._active = evictor, active
        self._since: dict[tuple[str, str], float] = {}  # by node and UUID
        self._blocked: dict[str, float] = {}  # by UID, when its eviction was last refused

    def start(self, stopped: threading.Event) -> None:
        loops.Loop(
            "emptying failed cards", lambda: self.step(time.monotonic()), stopped, _ROUND_SECONDS
        ).start()

    def step(self, now: float) -> None:
        policies = self._policies()
        wanted = any(policy.on_unhealthy == "evict" for policy in policies.cards)
        failed = {
            (name, card.uuid): card
            for name, node in (self._scheduler.nodes() if wanted else {}).items()
            for card in node.cards
            if not card.healthy and policies.rules_for(node.labels, card).on_unhealthy == "evict"
        }
        self._since = {key: self._since.get(key, now) for key in failed}
        lasting = {key for key, since in self._since.items() if now >= since + GRACE_SECONDS}
        pods = self._scheduler.allocations() if lasting and self._active() else []
        self._blocked = {uid: self._blocked[uid] for uid, *_ in pods if uid in self._blocked}
        for uid, claim, kind in pods:
            cards = [failed[claim.node, uuid] for uuid in claim.cards or () if (claim.node, uuid) in lasting]
            running = kind in (None, reservations.Kind.ATTACHED) and not (claim.ending or claim.lingering)
            if cards and running and not self._evictor.has_evicted(uid):
                state = (
                    f"Card {cards[0].uuid} is unhealthy ({cards[0].problem or 'its agent gives no cause'})"
                )
                self._evict(objects.Metadata(claim.name, claim.namespace, uid), state, now)

    def _evict(self, pod: objects.Metadata, state: str, now: float) -> None:
        if now < self._blocked.get(pod.uid, -_RETRY_SECONDS) + _RETRY_SECONDS:
            return
        try:
            self._evictor.evict(evictions.Eviction(pod, EVICTED, f"{state}, so a CardPolicy evicts the pod"))
        except kube.ApiError as error:
            if not error.status:
                raise
            if pod.uid not in self._blocked:
                message = f"{state}, and the pod will be evicted once that is allowed: {error}"
                self._api.try_event("Pod", pod, BLOCKED, message, names.EXTENDER)
            self._blocked[pod.uid] = now
