"""The policies in force, read once, for commands that do not follow them."""

import urllib.parse
from typing import NamedTuple

from gpuslice import kube, names, watching
from policies import lastgood, namespaces, policyset, store


class Snapshot(NamedTuple):
    current: policyset.PolicySet
    problems: dict[str, str]  # by ConfigMap


def read(api: kube.Client, namespace: str) -> Snapshot:
    """As the extender has them: a ConfigMap with a bad edit counts with its last good data."""
    found = store.Store(lambda *_: None)
    found.restore(lastgood.Archive(api, namespace).load())
    path = f"/api/v1/namespaces/{urllib.parse.quote(namespace, safe='')}/configmaps"
    for config_map in watching.list_all(api, path, store.ConfigMap, {"labelSelector": names.POLICY}):
        found.put(config_map)
    found.finish_restoring()
    return Snapshot(
        policyset.PolicySet(found.current.all, {}, namespaces.Labels(api).look_up), found.problems
    )
