"""The whole extender, asked through its routes, over an API server that is held in memory."""

import collections
import queue
import time

import msgspec

from extender.serve import main, routes
from gpuslice.api import names
from gpuslice.k8s import kube

NODES, PODS, NAMESPACES = "/api/v1/nodes", "/api/v1/pods", "/api/v1/namespaces"
POLICIES = f"{NAMESPACES}/system/configmaps"
HANG_SECONDS = 60  # only ends a test that has already failed


def until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def policy_map(body):
    text = f"apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: policy\n{body}\n"
    return {"metadata": {"name": "policies", "uid": "policies"}, "data": {"policy.yaml": text}}


class Api(kube.Client):
    """`before[path]` is called with the body of each request for that path, and may block or raise."""

    def __init__(self):
        self.lists = collections.defaultdict(list)
        self.objects = {}
        self.before = {}
        self.writes = []
        self._changes = {path: queue.SimpleQueue() for path in (NODES, PODS, NAMESPACES, POLICIES)}

    def announce(self, path, item):
        self._changes[path].put(msgspec.json.encode({"type": "MODIFIED", "object": item}))

    def written(self, suffix):
        return [body for path, body in self.writes if path.endswith(suffix)]

    def read(self, path, kind, query=None):
        self.before.get(path, bool)(None)
        if query:
            holders = query.get("labelSelector") == names.HOLDER
            found = {"metadata": {"resourceVersion": "1"}, "items": [] if holders else self.lists[path]}
        elif not (found := self.objects.get(path)):
            raise kube.ApiError(404, f"{path} not found")
        return msgspec.json.decode(msgspec.json.encode(found), type=kind)

    def request(self, method, path, body=None, query=None, content_type=""):
        self.before.get(path, bool)(body)
        self.writes.append((path, body))

    def lines(self, path, query, *, silence_seconds):
        holders = query.get("labelSelector") == names.HOLDER
        return iter((queue.SimpleQueue() if holders else self._changes[path]).get, None)


class Served:
    def __init__(self, api, *, wait=True):
        self.api = api
        self.service = main.Service(api, "system")
        self.app = routes.create_app(self.service)
        if wait:
            until(lambda: not self.service.not_ready())

    def post(self, route, body):
        return self.app.test_client().post(route, json=msgspec.to_builtins(body))

    def filter(self, pod, nodes=("n",)):
        return self.post("/filter", {"Pod": pod, "NodeNames": nodes}).json

    def bind(self, pod, node="n"):
        metadata = msgspec.to_builtins(pod)["metadata"]
        body = {"PodName": metadata["name"], "PodNamespace": metadata["namespace"], "PodUID": metadata["uid"]}
        return self.post("/bind", {**body, "Node": node}).json

    def in_ledger(self):
        return sorted(claim["pod"] for claim in self.service.ledger_page()["claims"])
