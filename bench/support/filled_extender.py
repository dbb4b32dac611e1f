"""The extender's real routes and ledger, filled from memory instead of from an API server."""

import gc
import random
import sys
import time
from typing import Any, cast
from wsgiref.types import WSGIApplication

import flask
import msgspec

from bench.support import scale, tenants
from extender.scheduler import cycle, long_searches
from extender.serve import evictor, main, routes
from gpuslice.api import names, objects, records
from gpuslice.k8s import kube
from gpuslice.server import addresses, wsgi
from policies.api import policy_set


class _Scheduler(cycle.Scheduler):
    """Notes what filter passes, as kube-scheduler would in order to bind it."""

    passed: tuple[tuple[str, str], ...] = ()

    def filter(self, pod: objects.Pod, *arguments: Any, **options: Any) -> cycle.Verdict:
        verdict = super().filter(pod, *arguments, **options)
        self.passed += tuple((pod.metadata.uid, node) for node in verdict.nodes[:1])
        return verdict


class _Filled:
    """Stands in for `main.Service`, whose work is the API server's side."""

    def __init__(self, nodes: int, pods: int) -> None:
        policies = policy_set.PolicySet()
        self.scheduler = _Scheduler(lambda: policies, defer_searches=True)
        self.preemptor = evictor.Preemptor(cast(kube.Client, None), self.scheduler, "bench")
        self._rng = random.Random(2)
        for number in range(nodes):
            node = scale.node(number)
            self.scheduler.put_node(msgspec.convert(node, objects.Node))
        self._live = []
        for body in tenants.bound(self._rng, nodes, pods):
            self.scheduler.put_pod(pod := msgspec.convert(body, objects.Pod))
            self._live.append(pod.metadata.uid)

    def behind(self) -> None:
        return None

    def change(self) -> dict[str, Any]:
        """What the watch would bring: the assumed pods are bound, and as many others end."""
        gc.unfreeze()  # a real extender fills its ledger after the server has frozen what it loaded
        passed, self.scheduler.passed = self.scheduler.passed, ()
        for uid, node in passed:
            pod, choice = self.scheduler.begin_bind(uid, node, time.monotonic())
            pod.spec.node_name = choice.node
            pod.metadata.annotations[names.PLACEMENT] = records.encode(choice.placement)
            self.scheduler.put_pod(pod)
            slot = self._rng.randrange(len(self._live))
            self.scheduler.remove_pod(objects.Object(objects.Metadata(uid=self._live[slot])))
            self._live[slot] = uid
        return {"pods": len(self._live)}


def _build(nodes: int, pods: int) -> WSGIApplication:
    sys.setswitchinterval(long_searches.SWITCH_SECONDS)
    filled = _Filled(nodes, pods)
    app = routes.create_app(cast(main.Service, filled))
    app.add_url_rule("/change", "change", lambda: flask.jsonify(filled.change()), methods=["POST"])
    return app


if __name__ == "__main__":
    port, node_count, pod_count = map(int, sys.argv[1:])
    wsgi.serve(lambda: _build(node_count, pod_count), addresses.Address("127.0.0.1", port), timeout=300)
