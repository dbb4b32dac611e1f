"""The labels of the cluster's namespaces, for policies that match by them."""

import time
import urllib.parse
from collections.abc import Mapping

from gpuslice.api import objects
from gpuslice.k8s import kube
from policies.api import policy_set

PATH = "/api/v1/namespaces"
_UNWATCHED_SECONDS = 2.0  # for which an answer stands when no watch would bring a change


class Labels:
    """Only `cached` and `look_up` may be called without a lock."""

    def __init__(self, api: kube.Client, *, watched: bool = True) -> None:
        self._watched = watched
        self._asked: dict[str, tuple[float, Mapping[str, str]]] = {}
        self._api = api
        self._known: dict[str, objects.Metadata] = {}
        self._wanted: set[tuple[str, str]] = set()
        self._matter: dict[str, dict[str, str]] = {}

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
        """Asks the API server if the watch is behind, or a new namespace's pods would dodge their policy."""
        if known := self._known.get(name):
            return known.labels
        now = time.monotonic()
        self._asked = {key: each for key, each in self._asked.items() if now < each[0]}
        if asked := self._asked.get(name):
            return asked[1]
        try:
            live = self._api.read(f"{PATH}/{urllib.parse.quote(name, safe='')}", objects.Object)
        except kube.ApiError as error:
            if error.status != 404:
                raise
            return {}
        if not self._watched:
            self._asked[name] = (now + _UNWATCHED_SECONDS, live.metadata.labels)
            return live.metadata.labels
        return self._known.setdefault(name, live.metadata).labels

    def that_matter(self, policies: policy_set.PolicySet) -> dict[str, dict[str, str]]:
        """Only the labels that a policy asks for, and only the namespaces that have one."""
        wanted = {pair for each in policies.placements for pair in each.match.namespace_labels.items()}
        if wanted != self._wanted:
            self._wanted, self._matter = wanted, {}
            for each in self._known.copy().values():
                self._note(each.name, each.labels)
        return self._matter

    def _note(self, name: str, labels: Mapping[str, str]) -> None:
        """Replaces the mapping, since a PolicySet may hold the old one."""
        found = dict(labels.items() & self._wanted)
        if found != self._matter.get(name, {}):
            self._matter = {**self._matter, name: found}
            if not found:
                del self._matter[name]
