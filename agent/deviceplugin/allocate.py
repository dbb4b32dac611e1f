"""Answers Allocate and PreStartContainer: finds out which container is meant, and prepares its share."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent.deviceplugin import identity
from agent.handover import injector
from agent.model import allocations, cards, pod_views
from agent.node import kubelet, pod_cache
from agent.prepare import capacity_check, enforcement
from gpuslice.api import names
from gpuslice.k8s import kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.01  # what the pod-resources socket needs to allow one more call
_LONGEST_PAUSE_SECONDS = 0.25


class Timeouts(NamedTuple):
    """In seconds from the start of a call. The kubelet admits nothing else meanwhile."""

    for_watch: float = 0.05
    for_rejections: float = 2.0
    in_all: float = 10.0


class _Undecided(Exception):
    """The facts may be clear in a moment."""


class Allocator:
    """Serves one run of the kubelet, since the next may admit the same pods again."""

    def __init__(
        self,
        node: kubelet.Kubelet,
        node_pods: pod_cache.NodePods,
        reading: Callable[[], cards.Reading],
        patience: Timeouts,
        card_levels: enforcement.Levels | None = None,
        handover: injector.Handover | None = None,
        read_again: Callable[[], None] = lambda: None,
    ) -> None:
        self._read_again = read_again
        self._handover = handover
        self._levels = card_levels or enforcement.Levels()
        self._kubelet = node
        self._pods = node_pods
        self._reading = reading
        self._timeouts = patience
        self._lock = threading.Lock()
        # These two only save waiting for a pod's last status to reach the API server.
        self._recorded: set[str] = set()
        self._refused: set[str] = set()

    def allocate(self, device_ids: Sequence[str]) -> allocations.Grant:
        if len(device_ids) != 1:
            raise allocations.Refusal(
                f"a container asks for {len(device_ids)} of {names.SLOT}, which must be 1; "
                f"remove it and ask with {names.MEMORY}, {names.PERCENT} or {names.CARDS}"
            )
        with self._lock:
            start, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
            while True:
                waited = time.monotonic() - start
                try:
                    return self._attempt(settled=waited >= self._timeouts.for_rejections)
                except (_Undecided, kubelet.KubeletError, kube.ApiError) as error:
                    if time.monotonic() - start >= self._timeouts.in_all:
                        raise allocations.Refusal(
                            f"cannot tell which container is being admitted: {error}; create the pod again, "
                            "and if this repeats, read the log of the gpuslice agent on this node"
                        ) from error
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def pre_start(self, device_ids: Sequence[str]) -> None:
        try:
            entries = self._kubelet.entries()
        except kubelet.KubeletError as error:
            raise allocations.Refusal(f"{error}; check the agent's --kubelet-dir and its mounts") from error
        starting = allocations.verify(device_ids, entries)
        self._current({share.uuid for entry in starting for share in entry.grant.shares})
        for entry in starting:
            # The kubelet may have dropped its answer by now, and would start it without its limits.
            if self._pods.is_deleted(entry.uid):
                raise allocations.Refusal(f"the pod of container {entry.container!r} has been deleted")
            if self._handover:
                self._handover.before_start(entry.grant)
        live = {pod.metadata.uid: pod for pod in self._pods.live()}
        sized = [
            entry._replace(grant=allocations.resized(entry.grant, live.get(entry.uid))) for entry in starting
        ]
        self._levels.before_start(allocations.widest(device_ids, sized))

    def _current(self, uuids: set[str]) -> cards.Reading:
        """A card may have been partitioned anew since the last poll, and its device nodes given to others."""
        if any(card.mig and card.uuid in uuids for card in self._reading().cards):
            self._read_again()
        return self._reading()

    def _attempt(self, *, settled: bool) -> allocations.Grant:
        listed = self._kubelet.listed()
        entries = self._kubelet.entries()
        return self._from_watch(listed, entries) or self._from_api(listed, entries, settled=settled)

    def _from_watch(
        self, listed: list[pod_views.Listed], entries: list[allocations.Entry]
    ) -> allocations.Grant | None:
        """The usual path. It can only grant: any other outcome may come from a watch that is behind."""
        view = self._pods.watched({pod.key for pod in listed}, self._timeouts.for_watch)
        found = identity.identify(listed, entries, self._with_history(view, entries))
        if not isinstance(found, identity.Admitted) or found.doubt or not self._pods.confirms(found.pod):
            return None
        try:
            return self._grant(found, view, entries)
        except allocations.Refusal:
            return None

    def _from_api(
        self, listed: list[pod_views.Listed], entries: list[allocations.Entry], *, settled: bool
    ) -> allocations.Grant:
        view = self._pods.current()
        found = identity.identify(listed, entries, self._with_history(view, entries), settled=settled)
        if isinstance(found, identity.Departed):
            log.info("gave no card to a pod that is deleted or finished: %s", " or ".join(found.keys))
            return allocations.NOTHING
        if isinstance(found, identity.Unsure):
            raise _Undecided(
                f"{' and '.join(found.keys)} all wait for a card"
                if found.keys
                else "the kubelet lists no pod that waits for a card"
            )
        try:
            return self._grant(found, view, entries)
        except allocations.Refusal as refusal:
            self._refused.add(found.pod.metadata.uid)
            log.warning("refused container %s: %s", found.container, refusal, extra=logs.about(found.pod))
            raise allocations.Refusal(f"container {found.container!r} gets no card: {refusal}") from refusal

    def _grant(
        self, found: identity.Admitted, view: pod_views.View, entries: list[allocations.Entry]
    ) -> allocations.Grant:
        reading = self._current(allocations.placed_cards(found.pod))
        grant = capacity_check.grant(
            found.pod,
            found.container,
            cards=reading.cards,
            pods=view.pods,
            entries=entries,
            left_out=reading.left_out,
            positions=reading.positions,
        )
        grant = self._levels.equip(found.pod, grant, reading.cards)
        if self._handover:
            grant = self._handover.equip(grant)
        shares = ", ".join(
            f"{share.memory_mib} MiB and {share.core}% of the compute of {share.uuid}"
            for share in grant.shares
        )
        log.info("container %s gets %s", found.container, shares, extra=logs.about(found.pod))
        return grant

    def _with_history(self, view: pod_views.View, entries: list[allocations.Entry]) -> pod_views.View:
        """Adds the pods that were refused here, and those whose devices the kubelet has taken back."""
        live = {pod.metadata.uid for pod in view.pods}
        holding = {entry.uid for entry in entries}
        self._recorded = (self._recorded & live) | holding
        self._refused &= live
        return view._replace(past_admission=view.past_admission | self._refused | (self._recorded - holding))
