"""Tells each pod, with one Event, that a card of its placement has failed or gone."""

import logging
import threading
from collections.abc import Callable, Sequence

from agent.node import events
from gpuslice.api import objects, pod_allocations, records
from gpuslice.k8s import kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

REASON = "CardUnhealthy"

_CHECK_SECONDS = 1.0
_ADVICE = "The pod keeps running; if its work has stopped, delete it so that it is placed on another card"


class Alerts:
    def __init__(
        self,
        api: kube.Client,
        cards: Callable[[], Sequence[records.Card]],
        live: Callable[[], Sequence[objects.Pod]],
    ) -> None:
        self._api = api
        self._cards = cards
        self._live = live
        self._told: set[tuple[str, str]] = set()  # pod UID and card, for as long as the failure lasts
        self._settled: object = None  # the cards and pods that left nothing to tell

    def start(self, stopped: threading.Event) -> None:
        def run() -> None:
            while not stopped.wait(_CHECK_SECONDS):
                self.step()

        threading.Thread(target=run, name="alerts", daemon=True).start()

    def step(self) -> None:
        cards, live = {card.uuid: card for card in self._cards()}, list(self._live())
        if (cards, live) == self._settled:  # cheap, as a pod is the same object until the watch replaces it
            return
        affected = {
            (pod.metadata.uid, uuid): pod
            for pod in live
            for uuid in _placed_on(pod)
            if uuid not in cards or not cards[uuid].healthy
        }
        self._told.intersection_update(affected)
        for key in sorted(affected.keys() - self._told):
            pod, uuid = affected[key], key[1]
            card = cards.get(uuid)
            state = f"({card.model}) is unhealthy: {card.problem}" if card else "is gone from this node"
            message = f"Card {uuid} {state}. {_ADVICE}"
            try:
                self._api.event("Pod", pod.metadata, reason=REASON, message=message, source=events.SOURCE)
            except kube.ApiError as error:
                log.warning("cannot report that card %s failed: %s", uuid, error, extra=logs.about(pod))
            else:
                self._told.add(key)
        self._settled = (cards, live) if affected.keys() <= self._told else None


def _placed_on(pod: objects.Pod) -> set[str]:
    if pod.finished or not pod.gpu_containers:
        return set()
    try:
        placement = pod_allocations.placement_of(pod)
    except records.RecordError:
        return set()
    return {share.uuid for shares in placement.containers.values() for share in shares}
