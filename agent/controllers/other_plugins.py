"""Finds the cards that another device plugin serves, or that its pods hold, in the kubelet's checkpoint."""

import collections
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterable

import msgspec

from agent.controllers import other_shares
from agent.model import cards
from agent.node import files, kubelet
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

GRACE_SECONDS = 300.0  # as long as the kubelet itself waits for a plugin to come back

_HAND_OVER = (
    "to hand it over, remove that plugin from this node (GPU Operator: set devicePlugin.enabled=false, "
    f"or label the node {names.OPERATOR_PLUGIN}=false), and gpuslice takes the card 5 minutes later, "
    f"or at once if the node has the label {names.MOVED}=true"
)

_Held = dict[tuple[str, str], list[kubelet.SavedEntry]]  # by pod UID and container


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
        pods: Callable[[], Iterable[objects.Pod]] = tuple,
    ) -> None:
        self._pods = pods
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
        self._held: _Held = {}
        self._remembered = _read_memory(memory)
        self._served = dict(self._remembered)
        self._seen_at = dict.fromkeys(self._served, clock())

    def withhold(self, reading: cards.Reading) -> cards.Reading:
        """Leaves out the cards that another plugin serves, and adds its pods' shares to the rest."""
        with self._lock:
            self._load()
            node = self._node()
            labels = node.metadata.labels if node else {}
            served, held = self._still_served(moved=labels.get(names.MOVED) == "true"), self._held
            expected = labels.get(names.OPERATOR_PLUGIN) == "true" and self._operator_plugin()
        reading, reasons = self._with_shares(reading, held) if held else (reading, {})
        every = [card.uuid for card in reading.cards]
        # On a new node the operator's plugin registers long after we could have filled the cards.
        if expected:
            reasons |= dict.fromkeys(
                every, f"the GPU Operator runs NVIDIA's device plugin here; {_HAND_OVER}"
            )
        if labels.get(names.MOVED) == "false":
            reasons |= dict.fromkeys(
                every, f"the node has the label {names.MOVED}=false; remove it to use the card"
            )
        for resource, uuids in sorted(served.items()):
            # A plugin that serves a card whole gives all of its MIG instances.
            named = [card.uuid for card in reading.cards if uuids.intersection(card.uuids)]
            meant = every if other_shares.may_be_any_card(resource, uuids) else named
            reasons |= dict.fromkeys(meant, f"another device plugin serves it as {resource}; {_HAND_OVER}")
        if not reasons:
            return reading
        taken = (
            records.LeftOut(card.uuid, card.model, reasons[card.uuid])
            for card in reading.cards
            if card.uuid in reasons
        )
        return reading._replace(left_out=(*reading.left_out, *taken))

    def _with_shares(self, reading: cards.Reading, held: _Held) -> tuple[cards.Reading, dict[str, str]]:
        """With it come the cards on which a share is unknown, and why."""
        unfinished, pods = self._unfinished(), {pod.metadata.uid: pod for pod in self._pods()}
        shares, reasons = collections.defaultdict[str, list[records.OtherShare]](list), dict[str, str]()
        for (uid, container), entries in held.items():
            pod = pods.get(uid) or objects.Pod(objects.Metadata(uid))
            if (unfinished is not None and uid not in unfinished) or _has_ended(pod, container):
                continue
            try:
                for uuid, share in other_shares.read(pod, entries, reading):
                    shares[uuid].append(share)
                    if uid not in pods:
                        reasons[uuid] = _still_held(entries[0].resource, uid, "its pod is not known yet")
            except other_shares.Unreadable as error:
                reason = _still_held(entries[0].resource, pod.key if uid in pods else uid, str(error))
                reasons |= dict.fromkeys(error.uuids, reason)
        shared = (msgspec.structs.replace(card, others=tuple(shares[card.uuid])) for card in reading.cards)
        return reading._replace(cards=tuple(shared)) if shares else reading, reasons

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
            resource: other_shares.uuids(ids)
            for resource, ids in (saved.registered or {}).items()
            if ids and resource not in names.NODE_RESOURCES
        }
        self._held = {}
        for entry in saved.entries or ():
            if entry.resource not in names.NODE_RESOURCES:
                self._held.setdefault((entry.uid, entry.container), []).append(entry)

    def _still_served(self, *, moved: bool) -> dict[str, frozenset[str]]:
        """On a node that has `moved`, a plugin that has gone is not expected back."""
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
            and not (moved and node and node.status.allocatable.get(resource, "0") == "0")
        }
        if served != self._remembered:
            self._remembered = served
            _write_memory(self._memory, served)
        return served


def _has_ended(pod: objects.Pod, container: str) -> bool:
    plain = (init.name for init in pod.spec.init_containers if init.restart_policy != "Always")
    return pod.status.phase == "Running" and container in plain


def _still_held(resource: str, pod: str, why: str) -> str:
    return f"a pod still holds it as {resource}, and {why}; let pod {pod} end, or delete it"


def _read_memory(path: pathlib.Path) -> dict[str, frozenset[str]]:
    try:
        served = msgspec.json.decode(path.read_bytes(), type=dict[str, frozenset[str]])
        return {resource: other_shares.uuids(ids) for resource, ids in served.items()}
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
