"""What an open page is sent: everything once, and then only the nodes that have changed."""

import collections
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import msgspec

from cli.cluster import model

_QUIET_SECONDS = 5.0
_REST_PER_WORK = 4  # so that following a large, busy cluster takes at most a fifth of a core


class View(Protocol):
    ready: threading.Event
    version: int

    def wait(self, version: int, seconds: float | None) -> int: ...

    def overview(self) -> model.Overview: ...


class _Snapshot(NamedTuple):
    version: int
    nodes: dict[str, bytes]
    rest: bytes


_NOTHING = _Snapshot(-1, {}, b"")


class Feed:
    """All pages share one encoding of each version. With no page open, nothing is encoded."""

    def __init__(self, view: View, pause_seconds: float = 0.5) -> None:
        self._view = view
        self._pause_seconds = pause_seconds
        self._lock = threading.Lock()
        self._latest = _NOTHING
        self._not_before = 0.0

    def updates(self) -> Iterator[bytes | None]:
        """Lines of JSON, for ever. None means no news, and lets the caller notice a page that has gone."""
        while not self._view.ready.wait(_QUIET_SECONDS):
            yield None
        sent = _NOTHING
        while True:
            now = self._snapshot()
            yield _difference(sent, now)
            sent = now
            while self._view.wait(sent.version, _QUIET_SECONDS) == sent.version:
                yield None
            time.sleep(max(0.0, self._not_before - time.monotonic()))

    def _snapshot(self) -> _Snapshot:
        with self._lock:
            version = self._view.version
            if version != self._latest.version:
                began = time.monotonic()
                self._latest = _encode(version, self._view.overview())
                ended = time.monotonic()
                self._not_before = ended + max(self._pause_seconds, (ended - began) * _REST_PER_WORK)
            return self._latest


def _encode(version: int, overview: model.Overview) -> _Snapshot:
    """A pod on the map is its tenants, so only what they lack is sent with its node."""
    about = collections.defaultdict[str, dict[str, tuple[str, str]]](dict)
    waiting, unmapped = [], []
    for pod in overview.pods:
        if not pod.node:
            waiting.append(pod)
            continue
        about[pod.node][f"{pod.namespace}/{pod.name}"] = (pod.phase, pod.policy)
        if pod.fault or any(share.index is None for share in pod.shares):
            unmapped.append(pod)
    nodes = {
        node.name: msgspec.json.encode({"node": node, "pods": about[node.name]}) for node in overview.nodes
    }
    rest = {
        "waiting": waiting,
        "unmapped": unmapped,
        "policies": overview.policies,
        "queues": overview.queues,
        "blocked": overview.blocked,
        "missing": overview.missing,
        "nodesKnown": overview.nodes_known,
        "podsKnown": overview.pods_known,
        "onlyNamespace": overview.only_namespace,
        "stale": overview.stale,
    }
    return _Snapshot(version, nodes, msgspec.json.encode(rest))


def _difference(old: _Snapshot, new: _Snapshot) -> bytes | None:
    update: dict[str, object] = {}
    if changed := [msgspec.Raw(node) for name, node in new.nodes.items() if old.nodes.get(name) != node]:
        update["nodes"] = changed
    if old is _NOTHING or old.nodes.keys() != new.nodes.keys():
        update["names"] = list(new.nodes)
    if old.rest != new.rest:
        update["rest"] = msgspec.Raw(new.rest)
    return msgspec.json.encode(update) if update else None
