"""The whole extender, asked through its routes, over the fake API server."""

import time

import msgspec

from extender.serve import main, routes
from gpuslice.api import names

NODES, PODS, NAMESPACES = "/api/v1/nodes", "/api/v1/pods", "/api/v1/namespaces"
POLICIES = f"{NAMESPACES}/system/configmaps"
HANG_SECONDS = 120  # only ends a test that has already failed
running = []


def until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def policy_map(body, name="policies"):
    text = f"apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: policy\n{body}\n"
    return {"metadata": {"name": name, "labels": {names.POLICY: ""}}, "data": {"policy.yaml": text}}


class Served:
    def __init__(self, api, *, wait=True, **options):
        self.api = api
        self.service = main.Service(api.client, "system", **options)
        running.append(self.service)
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
