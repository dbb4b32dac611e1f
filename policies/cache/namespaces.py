"""The labels of the cluster's namespaces, for policies that match by them."""

import urllib.parse
from collections.abc import Mapping

from cachetools import func

from gpuslice.api import objects
from gpuslice.k8s import kube
from policies.api import policy_set

PATH = "/api/v1/namespaces"
_UNWATCHED_SECONDS = 2.0  # how long an answer is kept when no watch would report a change


class Labels:
    """Only `cached` and `look_up` may be called without a lock."""

    def __init__(self, api: kube.Client, *, watched: bool = True) -> None:
        self._watched = watched
        self._fetch = self._read if watched else func.ttl_cache(ttl=_UNWATCHED_SECONDS)(self._read)
        self._api = api
        self._known: dict[str, objects.Metadata] = {}
        self._wanted: set[tuple[str, str]] = set()
        self._relevant: dict[str, dict[str, str]] = {}

    def put(self, namespace: objects.Object) -> None:
        self._known[namespace.metadata.name] = namespace.metadata
        self._note(namespace.metadata.name, namespace.metadata.labels)

    def remove(self, namespace: objects.Object) -> None:
        known = self._known.get(namespace.metadata.name)
        if known and known.uid == namespace.metadata.uid:
            del self._known[known.name]
            self._note(known.name, {})

    def cached(self, name: str) -> Mapping[str, str]:
        if known := self._known.get(name):
            return known.labels
        raise policy_set.UnknownNamespace(name)

    def look_up(self, name: str) -> Mapping[str, str]:
        """Asks the API server if the watch is behind, so that pods in a new namespace get their policy."""
        if known := self._known.get(name):
            return known.labels
        with kube.ignoring(404):
            live = self._fetch(name)
            return (self._known.setdefault(name, live) if self._watched else live).labels
        return {}

    def _read(self, name: str) -> objects.Metadata:
        return self._api.read(f"{PATH}/{urllib.parse.quote(name, safe='')}", objects.Object).metadata

    def that_matter(self, policies: policy_set.PolicySet) -> dict[str, dict[str, str]]:
        """Only the labels that a policy asks for, and only the namespaces that have one."""
        wanted = policies.namespace_labels_in_use
        if wanted != self._wanted:
            self._wanted, self._relevant = wanted, {}
            for namespace in self._known.copy().values():
                self._note(namespace.name, namespace.labels)
        return self._relevant

    def _note(self, name: str, labels: Mapping[str, str]) -> None:
        """Replaces the mapping, since a PolicySet may hold the old one."""
        found = dict(labels.items() & self._wanted)
        if found != self._relevant.get(name, {}):
            self._relevant = {**self._relevant, name: found}
            if not found:
                del self._relevant[name]
