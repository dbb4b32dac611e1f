"""Keeps a holder in the ledger after it has finished, for as long as its target has the card open.

The watch of all pods leaves out finished ones, so holders have a watch of their own, which has the last word.
"""

from extender.scheduler import cycle
from gpuslice.api import objects


class Holders:
    def __init__(self, scheduler: cycle.Scheduler) -> None:
        self._scheduler = scheduler
        self._bound: dict[str, objects.Pod] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._bound

    def put(self, pod: objects.Pod, /) -> None:
        with self._scheduler.lock:
            if pod.released:
                self.remove(pod)
            elif pod.spec.node_name:
                self._bound[pod.metadata.uid] = pod
                self._scheduler.put_pod(pod)

    def remove(self, pod: objects.Object, /) -> None:
        with self._scheduler.lock:
            self._bound.pop(pod.metadata.uid, None)
            self._scheduler.remove_pod(pod)

    def orphans(self) -> list[objects.Pod]:
        """Those that are deleted and whose node is gone, so that no agent will ever let them go."""
        with self._scheduler.lock:
            nodes = self._scheduler.ledger.nodes
            return [
                pod
                for pod in self._bound.values()
                if pod.in_use and pod.metadata.deletion_timestamp and pod.spec.node_name not in nodes
            ]
