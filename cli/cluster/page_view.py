"""The live overview, with what only the page shows: queues, blocked workloads and a silent API server."""

import threading

from cli.cluster import blocked_workloads, list_watch, live, model
from gpuslice.api import objects
from gpuslice.k8s import kube
from policies.api import policy_set
from policies.cache import namespaces

_PATIENCE_SECONDS = 10.0


class PageView(live.Live):
    """The first view waits for none of these, as Events are slow to list in a large cluster."""

    def __init__(
        self, api: kube.Client, gpuslice_namespace: str, own_namespace: str, check_seconds: float = 5.0
    ) -> None:
        super().__init__(api, gpuslice_namespace, own_namespace)
        self._api, self._check_seconds = api, check_seconds
        self._silent = False
        self._blocked = blocked_workloads.Finder(api, own_namespace, self._changed, check_seconds)
        refusal = list_watch.lacking("Queues are not shown", "namespaces")
        routes = [list_watch.Route(namespaces.PATH, refusal)]
        self._namespaces = list_watch.Source(api, "queues", objects.Object, routes, {}, self._changed)

    def start(self) -> "PageView":
        super().start()
        for work in (self._namespaces.follow, self._blocked.events.follow, self._blocked.follow, self._ping):
            threading.Thread(target=work, name="view", daemon=True).start()
        return self

    def stop(self) -> None:
        self._namespaces.stop()
        self._blocked.stop()
        super().stop()

    def _add_to(self, overview: model.Overview, policies: policy_set.PolicySet) -> None:
        missing = [*overview.missing, *self._blocked.events.missing, *[list_watch.AWAY] * self._silent]
        by_label = any(queue.match.namespace_labels for queue in policies.queues)
        if by_label:
            missing += self._namespaces.missing
        if self._namespaces.whole or not by_label:
            labels = {space.metadata.name: space.metadata.labels for space in self._namespaces.items}
            overview.queues = _queues(overview, policy_set.PolicySet(policies.all, labels))
        overview.blocked = self._blocked.found
        overview.missing = list(dict.fromkeys(missing))
        overview.stale |= self._silent

    def _ping(self) -> None:
        """When a VPN drops, no watch fails for over a minute. Here even a refusal is a sign of life."""
        path = f"{namespaces.PATH}/{self._own_namespace}"
        while not self._stopped.wait(self._check_seconds):
            try:
                list(self._api.lines(path, {}, silence_seconds=_PATIENCE_SECONDS))
                silent = False
            except kube.ApiError as error:
                silent = not error.status
            if silent != self._silent:
                self._silent = silent
                self._changed()


def _queues(overview: model.Overview, policies: policy_set.PolicySet) -> list[model.Queue]:
    queues = {queue.name: model.Queue(name=queue.name, namespaces=[]) for queue in policies.queues}
    for namespace in sorted({pod.namespace for pod in overview.pods}):
        if queue := queues.get(policies.queue_for(namespace).name):
            queue.namespaces.append(namespace)
    return list(queues.values())
