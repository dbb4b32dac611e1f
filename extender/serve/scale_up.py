"""Keeps one placeholder pod for each node that the waiting pods need. It remembers nothing between rounds."""

import logging
import threading
from collections.abc import Callable, Sequence

from extender.allocator import snapshots
from extender.autoscaling import placeholders, planning
from extender.scheduler import coscheduling, cycle
from gpuslice.api import names, node_groups, objects
from gpuslice.k8s import informer, kube
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

_ROUND_SECONDS = 5.0
_PLACEHOLDERS = kube.namespaced(names.PLACEHOLDER_NAMESPACE, "pods")
_UNSCHEDULED = {"fieldSelector": "spec.nodeName=,status.phase=Pending"}
# Marks the pods of a DaemonSet, which Cluster Autoscaler copies to the nodes that it imagines.
_OF_DAEMON_SET = "pod-template-generation"


class Controller:
    def __init__(
        self,
        api: kube.Client,
        scheduler: cycle.Scheduler,
        groups: Sequence[node_groups.NodeGroup],
        image: str,
        active: Callable[[], bool] = lambda: True,
        claim_obstacle: Callable[[objects.Pod], str | None] = lambda _: None,
    ) -> None:
        self._api, self._claim_obstacle = api, claim_obstacle
        self._scheduler = scheduler
        self._groups = groups
        self._image = image
        self._active = active

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("asking for nodes", self.step, stopped, _ROUND_SECONDS).start()

    def step(self) -> None:
        if not self._active():
            return
        unscheduled = informer.list_all(self._api, "/api/v1/pods", planning.Pod, _UNSCHEDULED)
        nodes = self._needed([pod for pod in unscheduled if planning.could_use_a_node(pod)])
        wanted = placeholders.manifests(nodes, self._image)
        query = {"labelSelector": names.PLACEHOLDER}
        existing = {
            pod.metadata.name: pod
            for pod in informer.list_all(self._api, _PLACEHOLDERS, objects.Object, query)
        }
        for name in existing.keys() - wanted.keys():
            self._api.delete_pod(existing[name].metadata)
        for node, (name, manifest) in zip(nodes, wanted.items(), strict=True):
            if name not in existing:
                with kube.ignoring(409):
                    self._api.create(_PLACEHOLDERS, manifest)
                    self._announce(node.pods[0], name)

    def _needed(self, waiting: list[planning.Pod]) -> list[planning.NewNode]:
        if not waiting:
            return []
        cluster = self._scheduler.snapshot()
        # A gang that lacks members would leave the new nodes idle.
        reasons = self._scheduler.waiting_reasons()
        skipped = cluster.ledger.claims.keys() | {
            uid for uid, code in reasons.items() if code == coscheduling.INCOMPLETE
        }
        skipped |= {
            pod.metadata.uid for pod in waiting if pod.spec.has_our_claims and self._claim_obstacle(pod)
        }
        nodes = planning.plan(
            cluster, (pod for pod in waiting if pod.metadata.uid not in skipped), self._groups
        )
        for name, node in cluster.ledger.nodes.items():
            if any(group.has(node.labels) for new in nodes for group in new.groups):
                self._mark_if_in_use(cluster, name)
        return nodes

    def _mark_if_in_use(self, cluster: snapshots.Snapshot, node: str) -> None:
        pods = {uid: claim for uid, claim in cluster.ledger.pods_on(node).items() if claim.cards != {}}
        staying = [
            (uid, claim)
            for uid, claim in pods.items()
            if not claim.ending and _OF_DAEMON_SET not in dict(claim.labels)
        ]
        if staying and not any((names.OCCUPIES_NODE, "true") in claim.labels for _, claim in staying):
            uid, claim = staying[0]
            with kube.ignoring(404, 409, 422):
                path = kube.pod_path(objects.Metadata(claim.name, claim.namespace))
                self._api.patch(path, {"metadata": {"uid": uid, "labels": {names.OCCUPIES_NODE: "true"}}})

    def _announce(self, pod: planning.Pod, placeholder: str) -> None:
        text = f"No card has room, so pod {names.PLACEHOLDER_NAMESPACE}/{placeholder} asks for a new node"
        log.info("%s", text, extra=logs.about(pod))
        self._api.event(
            "Pod", pod.metadata, reason="NodeRequested", message=text, source=names.EXTENDER, warning=False
        )
