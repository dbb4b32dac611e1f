"""Finds the cards that another device plugin serves, or that its pods hold, in the kubelet's checkpoint."""

import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterable

import msgspec

from agent.model import cards
from agent.node import files, kubelet
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

GRACE_SECONDS = 300.0  # as long as the kubelet itself waits for a plugin to come back

_OPERATOR_LABEL = "nvidia.com/gpu.deploy.device-plugin"
_HAND_OVER = (
    "to hand it over, remove that plugin from this node (GPU Operator: set devicePlugin.enabled=false, "
    f"or label the node {_OPERATOR_LABEL}=false), and gpuslice takes the card 5 minutes later"
)


class OperatorPlugin:
    """Whether the GPU Operator runs its device plugin at all. It labels nodes for it either way."""

    def __init__(self, api: kube.Client) -> None:
        query = {"fieldSelector": "metadata.name=nvidia-device-plugin-daemonset"}
        self._watch = informer.Watch(api, "/apis/apps/v1/daemonsets", objects.Object, self, query)
        self._uids: set[str] = set()
        self._started = self._listed = False

    def put(self, item: objects.Object, /) -> None:
        self._uids.add(item.metadata.uid)

    def remove(self, item: objects.Object, /) -> None:
        self._uids.discard(item.metadata.uid)

    def is_enabled(self) -> bool:
        """The watch starts at the first call, so only nodes with the operator's label have one."""
        if not self._started:
            self._started = True
            self._watch.start()
        self._listed = self._listed or self._watch.synced.is_set()
        return bool(self._uids)

    def not_ready(self) -> str | None:
        """Until the API has answered, no pod should be placed here, and those that are bound are served."""
        waiting = self._started and not self._listed
        return (
            "it cannot list DaemonSets yet, to see if the GPU Operator runs its plugin" if waiting else None
        )

    def stop(self) -> None:
        self._watch.stop()


class OtherPlugins:
    """The file `memory` keeps each plugin's cards, as the checkpoint forgets them at a reboot."""

    def __init__(
        self,
        paths: kubelet.Paths,
        memory: pathlib.Path,
        node: Callable[[], objects.Node | None],
        unfinished: Callable[[], set[str] | None],
        clock: Callable[[], float] = time.monotonic,
        operator_plugin: Callable[[], bool] = lambda: True,
    ) -> None:
        self._operator_plugin = operator_plugin
        self._paths = paths
        self._memory = memory
        self._node = node
        self._unfinished = unfinished
        self._clock = clock
        self._lock = threading.Lock()
        self._saved = kubelet.Saved()
        self._problems = logs.Problems(log)
        self._registered: dict[str, frozenset[str]] = {}
        self._held: list[tuple[str, str, frozenset[str]]] = []  # resource, pod UID and cards
        self._remembered = _read_memory(memory)
        self._served = dict(self._remembered)
        self._seen_at = dict.fromkeys(self._served, clock())

    def withhold(self, reading: cards.Reading) -> cards.Reading:
        with self._lock:
            self._load()
            served, held = self._still_served(), self._held
            node = self._node()
            expected = (
                node and node.metadata.labels.get(_OPERATOR_LABEL) == "true" and self._operator_plugin()
            )
        reasons: dict[str, str] = {}
        unfinished = self._unfinished() if held else None
        for resource, uid, uuids in held:
            if unfinished is None or uid in unfinished:
                reason = f"a pod still holds it as {resource}; let pod {uid} end, or delete it"
                reasons |= dict.fromkeys(uuids, reason)
        # On a new node the operator's plugin registers long after we could have filled the cards.
        if expected:
            reason = f"the GPU Operator runs NVIDIA's device plugin here; {_HAND_OVER}"
            reasons |= dict.fromkeys((card.uuid for card in reading.cards), reason)
        for resource, uuids in sorted(served.items()):
            # Some plugins name cards in a way of their own, and then any card may be meant.
            unnamed = resource.startswith("nvidia.com/gpu") and not any(map(_is_uuid, uuids))
            for card in reading.cards:
                if card.uuid in uuids or unnamed:
                    reasons[card.uuid] = f"another device plugin serves it as {resource}; {_HAND_OVER}"
        if not reasons:
            return reading
        taken = (
            records.LeftOut(card.uuid, card.model, reasons[card.uuid])
            for card in reading.cards
            if card.uuid in reasons
        )
        return reading._replace(left_out=(*reading.left_out, *taken))

    def _load(self) -> None:
        try:
            saved = kubelet.checkpoint(self._paths)
        except kubelet.KubeletError as error:
            self._problems.report(f"keeping what was known of other device plugins: {error}")
            return
        self._problems.report(None)
        if saved == self._saved:
            return
        self._saved = saved
        self._registered = {
            resource: _uuids(ids)
            for resource, ids in (saved.registered or {}).items()
            if ids and resource not in names.NODE_RESOURCES
        }
        self._held = [
            (entry.resource, entry.uid, _uuids(entry.device_ids))
            for entry in saved.entries or ()
            if entry.resource not in names.NODE_RESOURCES
        ]

    def _still_served(self) -> dict[str, frozenset[str]]:
        now, node = self._clock(), self._node()
        for resource, uuids in self._registered.items():
            # The checkpoint can outlast a plugin, but the node's allocatable drops as soon as it goes.
            alive = not node or node.status.allocatable.get(resource, "0") != "0"
            if alive or uuids != self._served.get(resource):
                self._served[resource], self._seen_at[resource] = uuids, now
        served = {
            resource: uuids
            for resource, uuids in self._served.items()
            if now - self._seen_at[resource] < GRACE_SECONDS
        }
        if served != self._remembered:
            self._remembered = served
            _write_memory(self._memory, served)
        return served


def _is_uuid(device_id: str) -> bool:
    return device_id.startswith(("GPU-", "MIG-"))


def _uuids(device_ids: Iterable[str]) -> frozenset[str]:
    return frozenset(device_id.partition("::")[0] for device_id in device_ids)  # a replica is UUID::n


def _read_memory(path: pathlib.Path) -> dict[str, frozenset[str]]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, frozenset[str]])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        log.warning("ignoring %s, which is unreadable: %s; delete it", path, error)
        return {}


def _write_memory(path: pathlib.Path, served: dict[str, frozenset[str]]) -> None:
    try:
        files.write_atomically(path, msgspec.json.encode(served))
    except OSError as error:
        log.warning("cannot write %s: %s; pass a writable --state-dir", path, error.strerror)
