"""Follows the policy ConfigMaps of a cluster."""

import logging

from gpuslice import kube, names, objects, watching
from policies import policyset, store

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, api: kube.Client, namespace: str, event_source: str | None) -> None:
        self._api = api
        self._event_source = event_source
        self._store = store.Store(self._report)
        path = f"/api/v1/namespaces/{namespace}/configmaps"
        watch = watching.Watch(api, path, objects.ConfigMap, self._store, {"labelSelector": names.POLICY})
        self.synced = watch.start().synced

    @property
    def current(self) -> policyset.PolicySet:
        return self._store.current

    def _report(self, config_map: objects.ConfigMap, problem: str) -> None:
        message = f"{problem} (the last good policies of this ConfigMap stay in force)"
        log.warning("%s", message)
        if not self._event_source:
            return
        try:
            self._api.event(
                "ConfigMap",
                config_map.metadata,
                reason="InvalidPolicy",
                message=message,
                source=self._event_source,
            )
        except kube.ApiError as error:
            log.warning("cannot record that as an Event: %s", error)


def follow(api: kube.Client, namespace: str, *, event_source: str | None = None) -> Follower:
    """With an `event_source`, a bad edit also raises an Event. Only one part should pass it."""
    return Follower(api, namespace, event_source)
