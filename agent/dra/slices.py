"""Publishes the node's ResourceSlice, and leaves out the cards that another DRA driver publishes."""

import contextlib
import pathlib
import threading
import time
from collections.abc import Callable

import msgspec

from agent.model import cards
from agent.node import files
from agent.node.state import NodeState
from gpuslice.api import names, objects, records
from gpuslice.dra import resource_slices
from gpuslice.k8s import informer, kube
from gpuslice.server import loops

GRACE_SECONDS = 300.0  # the kubelet deletes a driver's slices while that is restarted

_CHECK_SECONDS = 0.5


class Slices:
    def __init__(
        self,
        api: kube.Client,
        node: str,
        state: NodeState,
        memory: pathlib.Path,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`memory` is a file, so that a restart does not hand out the cards of a driver that is away."""
        self._api, self._state, self._clock = api, state, clock
        self._path = f"{resource_slices.PATH}/{resource_slices.name_for(node)}"
        self._known: dict[str, resource_slices.Slice] = {}  # by UID; replaced whole, for the readers
        # By a card's UUID: the driver, and when it was last seen.
        self._theirs: dict[str, tuple[str, float]] = {}
        self._memory = memory
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            drivers = msgspec.json.decode(memory.read_bytes(), type=dict[str, str])
            self._theirs = {uuid: (driver, clock()) for uuid, driver in drivers.items()}
        self._written: object = None
        self._removals = 0  # the kubelet deletes all slices as it starts
        self._listed = False
        self.watch = informer.Watch(
            api, resource_slices.PATH, resource_slices.Slice, self, {"fieldSelector": f"spec.nodeName={node}"}
        )

    def put(self, item: resource_slices.Slice, /) -> None:
        self._known = {**self._known, item.metadata.uid: item}

    def remove(self, item: objects.Object, /) -> None:
        self._known = {uid: its for uid, its in self._known.items() if uid != item.metadata.uid}
        self._removals += 1

    def start(self, stopped: threading.Event) -> None:
        self.watch.start()
        loops.Loop("publishing the ResourceSlice", self.publish, stopped, _CHECK_SECONDS).start()

    def not_ready(self) -> str | None:
        self._listed = self._listed or self.watch.synced.is_set()
        return (
            None
            if self._listed
            else "it cannot list ResourceSlices yet, to see if another driver has the cards"
        )

    def withhold(self, reading: cards.Reading) -> cards.Reading:
        now, others = (
            self._clock(),
            [its for its in self._known.values() if its.spec.driver != names.DRA_DRIVER],
        )
        if not (others or self._theirs):
            return reading
        # That driver's pods keep their cards after it has gone.
        in_use = any(pod.spec.has_other_claims and not pod.finished for pod in self._state.pods.live())
        theirs = {
            uuid: seen for uuid, seen in self._theirs.items() if in_use or now < seen[1] + GRACE_SECONDS
        }
        theirs |= {
            card.uuid: (its.spec.driver, now)
            for card in reading.cards
            for its in others
            if its.names_card(card)
        }
        if theirs.keys() != self._theirs.keys():
            with contextlib.suppress(OSError):  # Allocate comes through here, and must not fail for this
                drivers = {uuid: driver for uuid, (driver, _) in theirs.items()}
                files.write_atomically(self._memory, msgspec.json.encode(drivers))
        self._theirs = theirs
        taken = (
            records.LeftOut(card.uuid, card.model, _reason(theirs[card.uuid][0]))
            for card in reading.offered
            if card.uuid in theirs
        )
        return reading._replace(left_out=(*reading.left_out, *taken))

    def publish(self) -> None:
        """It goes by what it last wrote, since the API server may drop fields that it does not serve."""
        if self.not_ready() or not (node := self._state.node):
            return
        healthy = [card for card in self._state.current_cards().offered if card.healthy]
        wanted = node.metadata.uid, self._removals, list(map(resource_slices.device, healthy))
        if self._written == wanted:
            return
        old = self._api.find(self._path, resource_slices.Slice)
        body = resource_slices.manifest(node.metadata, healthy, old.spec.pool.generation + 1 if old else 1)
        if old:
            self._api.patch(self._path, body)
        else:
            self._api.create(resource_slices.PATH, body)
        self._written = wanted


def _reason(driver: str) -> str:
    return (
        f"the DRA driver {driver} publishes it; to hand it over, remove that driver from this node, "
        "and gpuslice takes the card 5 minutes later, once no pod here has another driver's claim"
    )
