"""Keeps each policy ConfigMap's last good data across restarts, in a ConfigMap of gpuslice's own.

The users' ConfigMaps are never written, since a GitOps tool would undo that.
"""

import logging
from collections.abc import Container, Mapping
from typing import Literal

import msgspec

from gpuslice.api import objects
from gpuslice.k8s import kube
from policies.cache import store

NAME = "gpuslice-last-good-policies"

_MOST_BYTES = 2**20  # Kubernetes' limit for a ConfigMap

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    v: Literal[1]
    data: dict[str, str]


def decode(stored: objects.ConfigMap | None) -> dict[str, store.Data]:
    loaded: dict[str, store.Data] = {}
    for name, text in stored.data.items() if stored else ():
        try:
            loaded[name] = msgspec.json.decode(text, type=_Entry).data
        except msgspec.DecodeError as error:
            log.warning("cannot read key %s of ConfigMap %s: %s", name, NAME, error)
    return loaded


class Archive:
    def __init__(self, api: kube.Client, namespace: str) -> None:
        self._api = api
        self._collection = kube.namespaced(namespace, "configmaps")
        self._saved: Mapping[str, store.Data] = {}
        self.left_out: set[str] = set()  # the ConfigMaps for which the last save had no room

    def load(self) -> dict[str, store.Data]:
        loaded = decode(self._read())
        self._saved = loaded
        return loaded

    def save(self, good: Mapping[str, store.Data], bad_now: Container[str]) -> None:
        """Writes only a change. Raises `ApiError` with 409 if another replica wrote in between."""
        stored = self._read()
        before = stored.data if stored else {}
        wanted = {
            name: msgspec.json.encode(_Entry(1, dict(data)), order="sorted").decode()
            for name, data in good.items()
        }
        for name, text in before.items():
            # Another replica may have seen a good version that this one missed.
            if name in bad_now and good.get(name) == self._saved.get(name):
                wanted[name] = text
        self.left_out = _drop_largest(wanted)
        if wanted != before:
            if stored:
                metadata = {"resourceVersion": stored.metadata.resource_version}
                body = {"metadata": metadata, "data": {**dict.fromkeys(before), **wanted}}
                self._api.patch(f"{self._collection}/{NAME}", body)
            else:
                self._api.create(self._collection, {"metadata": {"name": NAME}, "data": wanted})
        self._saved = good

    def _read(self) -> objects.ConfigMap | None:
        return self._api.find(f"{self._collection}/{NAME}", objects.ConfigMap)


def _drop_largest(entries: dict[str, str]) -> set[str]:
    """Removes entries until the rest fit, so that one huge ConfigMap costs the others nothing."""
    sizes = {name: len(name) + len(text.encode()) for name, text in entries.items()}
    dropped = set()
    while sum(sizes.values()) > _MOST_BYTES:
        dropped.add(largest := max(sizes, key=lambda name: (sizes[name], name)))
        del sizes[largest], entries[largest]
    return dropped
