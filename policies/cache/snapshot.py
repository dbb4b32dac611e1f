"""The policies in force at one moment, for commands that do not follow them."""

from collections.abc import Iterable, Mapping

from gpuslice.api import names
from gpuslice.k8s import informer, kube
from policies.api import policy_set
from policies.cache import last_good, namespaces, store


def read(api: kube.Client, namespace: str) -> policy_set.PolicySet:
    archived = last_good.Archive(api, namespace).load()
    path = kube.namespaced(namespace, "configmaps")
    found = in_force(archived, informer.list_all(api, path, store.ConfigMap, {"labelSelector": names.POLICY}))
    return policy_set.PolicySet(found.current.all, {}, namespaces.Labels(api).look_up)


def in_force(archived: Mapping[str, store.Data], config_maps: Iterable[store.ConfigMap]) -> store.Store:
    """As the extender has them: a ConfigMap with a bad edit counts with its last good data."""
    found = store.Store(lambda *_: None)
    found.restore(archived)
    for config_map in config_maps:
        found.put(config_map)
    found.finish_restoring()
    return found
