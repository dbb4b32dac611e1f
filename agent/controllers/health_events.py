"""Tells each pod, with one Event, that a card of its placement has failed or gone."""

import threading
from collections.abc import Callable, Sequence

from agent.model import allocations
from agent.node import events
from gpuslice.api import objects, records
from gpuslice.k8s import kube
from gpuslice.server import loops

REASON = "CardUnhealthy"

_CHECK_SECONDS = 1.0
_ADVICE = "The pod keeps running; if its work has stopped, create it again to get another card"


class HealthEvents:
    def __init__(
        self,
        api: kube.Client,
        cards: Callable[[], Sequence[records.Card]],
        live: Callable[[], Sequence[objects.Pod]],
    ) -> None:
        self._reporter = events.Reporter(api, node="")  # it records Events about pods only
        self._cards = cards
        self._live = live
        self._told: set[tuple[str, str]] = set()  # pod UID and card, for as long as the failure lasts
        self._up_to_date: object = None  # the cards and pods that left nothing to tell

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("reporting failed cards", self.step, stopped, _CHECK_SECONDS).start()

    def step(self) -> None:
        cards, live = {card.uuid: card for card in self._cards()}, list(self._live())
        if (cards, live) == self._up_to_date:  # cheap, as an unchanged pod is the same object
            return
        affected = {
            (pod.metadata.uid, uuid): pod
            for pod in live
            if pod.gpu_containers and not pod.finished
            for uuid in allocations.placed_cards(pod)
            if uuid not in cards or not cards[uuid].healthy
        }
        self._told.intersection_update(affected)
        for key in sorted(affected.keys() - self._told):
            pod, uuid = affected[key], key[1]
            card = cards.get(uuid)
            state = f"({card.model}) is unhealthy: {card.problem}" if card else "is gone from this node"
            if self._reporter.warn(pod, REASON, f"Card {uuid} {state}. {_ADVICE}"):
                self._told.add(key)
        self._up_to_date = (cards, live) if affected.keys() <= self._told else None
