"""Reads the node's cards, and writes them to its inventory annotation whenever the two differ."""

import functools
import logging
import threading
import urllib.parse
from collections.abc import Callable

from agent.handover import injector
from agent.model import cards
from agent.node import pod_cache
from agent.node.state import NodeState
from gpuslice import errors
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1
_encode = functools.lru_cache(maxsize=1)(records.encode)


class Publisher:
    """Writes `node` and `detected` of the state. Without a `state`, it makes one that `withhold` filters."""

    def __init__(
        self,
        api: kube.Client,
        node: str,
        source: cards.Source,
        serving: Callable[[], bool] = lambda: True,
        withhold: Callable[[cards.Reading], cards.Reading] = lambda reading: reading,
        attaches: bool = False,
        handover: injector.Handover | None = None,
        state: NodeState | None = None,
    ) -> None:
        if not state:
            state = NodeState(pod_cache.NodePods(api, node))
            state.card_filters = [withhold]
        state.detected = source.read()
        if not state.detected.cards:
            log.warning("this node has no usable card; check nvidia-smi or the --cards file")
        self.state = state
        self._api = api
        self._name = node
        self._source = source
        self._reading = threading.Lock()  # Allocate reads too
        self._serving = serving
        self._attaches = attaches
        self._handover = handover
        self._written: tuple[objects.Node, str] | None = None
        self._failure = ""  # of the last write
        self._problems = logs.Problems(log)
        self.watch = informer.Watch(
            api, "/api/v1/nodes", objects.Node, self, {"fieldSelector": f"metadata.name={node}"}
        )

    @property
    def node(self) -> objects.Node | None:
        return self.state.node

    @node.setter
    def node(self, node: objects.Node | None) -> None:
        self.state.node = node

    @property
    def reading(self) -> cards.Reading:
        return self.state.detected

    @reading.setter
    def reading(self, reading: cards.Reading) -> None:
        self.state.detected = reading

    @property
    def latest(self) -> cards.Reading:
        return self.state.latest

    def current(self) -> cards.Reading:
        return self.state.current_cards()

    def put(self, node: objects.Node, /) -> None:
        self.state.node = node

    def remove(self, node: objects.Object, /) -> None:
        if self.node and self.node.metadata.uid == node.metadata.uid:
            self.state.node = None

    @property
    def published_draining(self) -> bool:
        """Whether the API server shows this node as draining."""
        inventory = self.node.record(records.Inventory) if self.node else None
        return bool(inventory and inventory.draining)

    def not_ready(self) -> str | None:
        if not self.node:
            return f"node {self._name!r} has not been seen in the API; check --node"
        if names.INVENTORY not in self.node.metadata.annotations or self.published_draining:
            return self._failure or "the inventory is not published yet"
        return None

    def start(self, stopped: threading.Event) -> None:
        """There are two loops, so that a slow driver and a slow API server do not hold each other up."""
        self.watch.start()
        loops.Loop("reading the cards", self.read, stopped, self._source.poll_seconds).start()
        loops.Loop("publishing the inventory", self._publish_or_back_off, stopped, _CHECK_SECONDS).start()

    def read(self) -> None:
        try:
            with self._reading:
                self.state.detected = self._source.read()
            self._problems.report(None)
        except cards.CardsError as error:
            self._problems.report(f"keeping the last good cards: {error}")

    def publish(self) -> None:
        try:
            self._write(self.node, self.current())
            self._failure = ""
        except kube.ApiError as error:
            self._failure = f"cannot publish the inventory on node {self._name!r}: {error}"

    def _publish_or_back_off(self) -> None:
        self.publish()
        if self._failure:
            raise errors.UserError(self._failure)

    def _write(self, node: objects.Node | None, found: cards.Reading) -> None:
        modes = (self._handover.mode, self._handover.detected) if self._handover else ("", "")
        text = _encode(
            records.Inventory(found.offered, not self._serving(), found.left_out, self._attaches, *modes)
        )
        # Until the watch brings a newer node, it is our last write that stands.
        written = self._written[1] if self._written and self._written[0] is node else None
        if not node or text == (written or node.metadata.annotations.get(names.INVENTORY)):
            return
        path = f"/api/v1/nodes/{urllib.parse.quote(self._name, safe='')}"
        self._api.annotate(path, {names.INVENTORY: text})
        self._written = (node, text)
        log.info("published an inventory of %d cards", len(found.offered))
        for card in found.left_out:
            log.warning("card %s is left out: %s", card.uuid or "without a UUID", card.reason)
