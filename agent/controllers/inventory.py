"""Keeps the node's inventory annotation equal to its cards, with no write while it is."""

import logging
import threading
import urllib.parse
from collections.abc import Callable

from agent.handover import injector
from agent.model import cards
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1


class Publisher:
    """`reading` is the last good one. Making one fails if there is no first."""

    def __init__(
        self,
        api: kube.Client,
        node: str,
        source: cards.Source,
        serving: Callable[[], bool] = lambda: True,
        withhold: Callable[[cards.Reading], cards.Reading] = lambda reading: reading,
        attaches: bool = False,
        handover: injector.Handover | None = None,
    ) -> None:
        self._handover = handover
        self._attaches = attaches
        self.reading = source.read()
        self.latest = cards.Reading(())  # what `current` last gave, for readers that must change nothing
        self._withhold = withhold
        self._api = api
        self._serving = serving
        self._name = node
        self._source = source
        self.node: objects.Node | None = None
        self._written: tuple[objects.Node, str] | None = None
        self._encoded: tuple[records.Inventory | None, str] = (None, "")
        self._problems: dict[str, str | None] = {}
        self.watch = informer.Watch(
            api, "/api/v1/nodes", objects.Node, self, {"fieldSelector": f"metadata.name={node}"}
        )

    def current(self) -> cards.Reading:
        """The reading, with the cards that other plugins have at this moment left out."""
        found = self.latest = self._withhold(self.reading)
        return found

    def put(self, node: objects.Node, /) -> None:
        self.node = node

    def remove(self, node: objects.Object, /) -> None:
        if self.node and self.node.metadata.uid == node.metadata.uid:
            self.node = None

    @property
    def published_draining(self) -> bool:
        """Whether the API server has shown that this node is marked."""
        try:
            text = self.node.metadata.annotations[names.INVENTORY] if self.node else ""
            return records.decode(records.Inventory, text).draining
        except (KeyError, records.RecordError):
            return False

    def not_ready(self) -> str | None:
        if not self.node:
            return f"node {self._name!r} has not been seen in the API; check --node"
        if names.INVENTORY not in self.node.metadata.annotations or self.published_draining:
            return self._problems.get("publish") or "the inventory is not published yet"
        return None

    def start(self, stopped: threading.Event) -> None:
        """Reading and publishing have a thread each, so that neither waits for the other's peer."""

        def keep_reading() -> None:
            while not stopped.wait(self._source.poll_seconds):
                self.read()

        def keep_publishing() -> None:
            while not stopped.wait(_CHECK_SECONDS):
                self.publish()

        self.watch.start()
        for loop in (keep_reading, keep_publishing):
            threading.Thread(target=loop, name=loop.__name__, daemon=True).start()

    def read(self) -> None:
        try:
            self.reading = self._source.read()
            self._note("read", None)
        except cards.CardsError as error:
            self._note("read", f"keeping the last good cards: {error}")

    def publish(self) -> None:
        node, found = self.node, self.current()
        modes = (self._handover.mode, self._handover.detected) if self._handover else ("", "")
        text = self._encode(
            records.Inventory(found.offered, not self._serving(), found.left_out, self._attaches, *modes)
        )
        if not node:
            return
        # Until the watch brings a newer node, it is our last write that stands.
        written = self._written[1] if self._written and self._written[0] is node else None
        if text == (written or node.metadata.annotations.get(names.INVENTORY)):
            return
        try:
            path = f"/api/v1/nodes/{urllib.parse.quote(self._name, safe='')}"
            self._api.annotate(path, {names.INVENTORY: text})
        except kube.ApiError as error:
            self._note("publish", f"cannot publish the inventory on node {self._name!r}: {error}")
            return
        self._written = (node, text)
        self._note("publish", None)
        log.info("published an inventory of %d cards", len(found.offered))
        for card in found.left_out:
            log.warning("card %s is left out: %s", card.uuid or "without a UUID", card.reason)

    def _encode(self, inventory: records.Inventory) -> str:
        if inventory != self._encoded[0]:
            self._encoded = (inventory, records.encode(inventory))
        return self._encoded[1]

    def _note(self, step: str, problem: str | None) -> None:
        if problem and problem != self._problems.get(step):
            log.warning("%s", problem)
        self._problems[step] = problem
