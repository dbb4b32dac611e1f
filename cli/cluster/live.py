"""An overview of a cluster: read once, or kept current."""

import datetime
import threading
from concurrent import futures
from typing import Any, NamedTuple

from cli.cluster import attached_shares, fields, list_watch, model, overviews, status_text
from gpuslice.api import attachments, names, objects, usage_reports
from gpuslice.k8s import kube
from policies.api import policy_set
from policies.cache import last_good, snapshot, store

# As an informer lists: in one piece from the API server's cache, which may be a moment behind.
_CACHED = {"resourceVersion": "0"}
_STALE_CHECK_SECONDS = 5.0


class Scope(NamedTuple):
    """Narrows what is asked of the API server."""

    namespace: str = ""
    pod_labels: str = ""
    node_labels: str = ""


EVERYTHING = Scope()


class Live:
    """`ready` is set once each list has been read or has failed. `version` goes up at each change."""

    def __init__(
        self, api: kube.Client, gpuslice_namespace: str, own_namespace: str, scope: Scope = EVERYTHING
    ) -> None:
        self.ready = threading.Event()
        self.version = 0
        self._scope, self._own_namespace = scope, own_namespace
        self._change = threading.Condition()
        self._stopped = threading.Event()
        self._assembling = threading.Lock()
        self._latest = (-1, model.Overview())
        home = f"in namespace {gpuslice_namespace}"
        refusal = list_watch.lacking("Nodes and their cards are not shown", "nodes")
        self._nodes = list_watch.Source(
            api,
            "nodes",
            fields.Node,
            [list_watch.Route("/api/v1/nodes", refusal)],
            {"labelSelector": scope.node_labels},
            self._changed,
        )
        self._pods = list_watch.Source(
            api,
            "pods",
            fields.Pod,
            _pod_routes(scope.namespace, own_namespace),
            {
                "labelSelector": scope.pod_labels,
                **objects.UNFINISHED,
                **({} if scope.namespace else _CACHED),
            },
            self._changed,
            # One without a card may be a target, whose labels and phase are then the ones that count.
            lambda pod: bool(pod.gpu_containers or scope.pod_labels) or status_text.attachable(pod),
        )
        # A list of their own, since an attach pod that has ended keeps its share while the card is open.
        self._holders = list_watch.Source(
            api,
            "pods",
            fields.Pod,
            _pod_routes(scope.namespace, own_namespace),
            {**attachments.HOLDERS, **({} if scope.namespace else _CACHED)},
            self._changed,
            lambda pod: not pod.released and attachments.of(pod) is not None,
        )
        refusal = list_watch.lacking("What is in use is unknown", f"leases.coordination.k8s.io {home}")
        self._leases = list_watch.Source(
            api,
            "amounts in use",
            usage_reports.Lease,
            [list_watch.Route(usage_reports.leases(gpuslice_namespace), refusal)],
            {"labelSelector": names.USAGE},
            self._changed,
        )
        refusal = list_watch.lacking(
            "Policies are unknown, with any reserve or overcommit", f"configmaps {home}"
        )
        routes = [list_watch.Route(kube.namespaced(gpuslice_namespace, "configmaps"), refusal)]
        self._policies, self._archive = (
            list_watch.Source(api, "policies", store.ConfigMap, routes, query, self._changed)
            for query in (
                {"labelSelector": names.POLICY},
                {"fieldSelector": f"metadata.name={last_good.NAME}"},
            )
        )
        self._sources: tuple[list_watch.Source[Any], ...] = (
            self._pods,
            self._holders,
            self._nodes,
            self._leases,
            self._policies,
            self._archive,
        )

    def start(self) -> "Live":
        for work in (*(source.follow for source in self._sources), self._notice_stale_reports):
            threading.Thread(target=work, name="view", daemon=True).start()
        return self

    def stop(self) -> None:
        self._stopped.set()
        for source in self._sources:
            source.stop()
        with self._change:
            self._change.notify_all()

    def read(self) -> None:
        """In place of `start`: lists once."""
        with futures.ThreadPoolExecutor(len(self._sources)) as pool:
            list(pool.map(list_watch.Source.read, self._sources))

    def wait(self, version: int, seconds: float | None) -> int:
        """Blocks until the version is another, for at most that long, and returns the version."""
        with self._change:
            self._change.wait_for(lambda: self.version != version or self._stopped.is_set(), seconds)
            return self.version

    def raise_failure(self) -> None:
        """For a command, which has nothing to show if pods or nodes fail for a cause other than rights."""
        if error := self._pods.error or self._holders.error or self._nodes.error:
            raise error

    def overview(self) -> model.Overview:
        """Shared between callers, so not to be changed."""
        with self._assembling:
            version = self.version
            if self._latest[0] != version:
                self._latest = (version, self._assemble())
            return self._latest[1]

    def _assemble(self) -> model.Overview:
        # Read before the items, which a source sets first.
        all_pods = (
            self._pods.whole and self._holders.whole and not (self._scope.namespace or self._scope.pod_labels)
        )
        known = self._policies.whole and self._archive.whole
        policies, problems = self._policies_in_force()
        overview = overviews.overview(
            self._nodes.items,
            attached_shares.with_holders(
                self._pods.items, self._holders.items, labelled=bool(self._scope.pod_labels)
            ),
            self._reports(),
            policies if known else None,
            all_pods=all_pods,
        )
        overview.nodes_known, overview.pods_known = self._nodes.whole, self._pods.listed
        overview.only_namespace = self._scope.namespace or (
            self._own_namespace if self._pods.refusals else ""
        )
        overview.stale = any(source.error for source in self._sources)
        missing = [text for source in self._sources for text in source.missing]
        overview.missing = list(dict.fromkeys([*missing, *problems]))
        self._add_to(overview, policies)
        return overview

    def _add_to(self, overview: model.Overview, policies: policy_set.PolicySet) -> None:
        """For a view that follows more."""

    def _policies_in_force(self) -> tuple[policy_set.PolicySet, list[str]]:
        archived = last_good.decode(next(iter(self._archive.items), None))
        found = snapshot.in_force(archived, self._policies.items)
        return found.current, [
            f"An edit of a policy is not in force: {problem}" for problem in found.problems.values()
        ]

    def _reports(self) -> dict[str, usage_reports.Usage]:
        now = datetime.datetime.now(datetime.UTC)
        return {lease.metadata.name: usage for lease in self._leases.items if (usage := lease.usage(now))}

    def _notice_stale_reports(self) -> None:
        """A report grows old without any event."""
        fresh: set[str] = set()
        while not self._stopped.wait(_STALE_CHECK_SECONDS):
            before, fresh = fresh, set(self._reports())
            if fresh != before:
                self._changed()

    def _changed(self) -> None:
        with self._change:
            self.version += 1
            if all(source.settled for source in self._sources):
                self.ready.set()
            self._change.notify_all()


def read(
    api: kube.Client, gpuslice_namespace: str, own_namespace: str, scope: Scope = EVERYTHING
) -> model.Overview:
    """Raises `ApiError` if nodes or pods cannot be listed, unless that is for a lack of rights."""
    once = Live(api, gpuslice_namespace, own_namespace, scope)
    once.read()
    once.raise_failure()
    return once.overview()


def _pod_routes(chosen: str, own: str) -> list[list_watch.Route]:
    namespace = chosen or own
    refusal = list_watch.lacking(f"The pods of namespace {namespace} are not shown", "pods there")
    one = list_watch.Route(kube.namespaced(namespace, "pods"), refusal)
    effect = f"Pods outside namespace {own} are not shown, so what is free of a card is unknown"
    return (
        [one]
        if chosen
        else [list_watch.Route("/api/v1/pods", list_watch.lacking(effect, "pods in all namespaces")), one]
    )
