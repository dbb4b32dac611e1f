"""How soon a real kube-scheduler binds a gang, and how soon a queue has its guarantee back."""

import collections
import functools
import json
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import click

from bench.support import scale
from deploy.local import cluster
from deploy.local.artifacts import images
from gpuslice.api import names
from gpuslice.k8s import kube

_TIMEOUT_SECONDS = 300
_FORCE = {"gracePeriodSeconds": "0"}
_ENDING_SECONDS = 2  # for which the victims go on running
_OWNER, _BORROWER = "owner", "borrower"


def _path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


def _pod(name: str, cards: int, gang: int = 0) -> scale.Manifest:
    container = {
        "name": "main",
        "image": images.NAME,
        "resources": {"limits": {names.CARDS: cards, "cpu": 4}},
    }
    annotations = {names.GANG: name.rpartition("-")[0], names.GANG_SIZE: str(gang)} if gang else {}
    return {"metadata": {"name": name, "annotations": annotations}, "spec": {"containers": [container]}}


class _Bench:
    """The nodes have no kubelet, so it ends the evicted pods itself."""

    def __init__(self, local: cluster.Cluster) -> None:
        self._api = local.api
        self._changes: queue.SimpleQueue[tuple[float, dict[str, Any]]] = queue.SimpleQueue()
        for name in (_OWNER, _BORROWER):
            local.api.create("/api/v1/namespaces", {"metadata": {"name": name}})
            account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
            local.processes.wait(
                "a service account", functools.partial(local.api.find, account, dict[str, Any])
            )
        threading.Thread(target=self._follow, daemon=True).start()

    def create(self, namespace: str, pods: Sequence[scale.Manifest]) -> None:
        scale.for_each(lambda pod: self._api.create(_path(namespace), pod), pods)

    def bind(self, namespace: str, pods: Sequence[scale.Manifest]) -> float:
        """The seconds from the creation of the first until the last is bound."""
        began = time.monotonic()
        self.create(namespace, pods)
        return self._bound(pods) - began

    def reclaim(self, pods: Sequence[scale.Manifest], victims: int) -> tuple[float, float]:
        """The seconds until all victims are evicted, and from their end until the last pod is bound."""
        began, evicted = time.monotonic(), set[str]()
        self.create(_OWNER, pods)
        while len(evicted) < victims:
            moment, pod = self._next_change()
            if pod["metadata"]["namespace"] == _BORROWER and pod["metadata"].get(
                "deletionGracePeriodSeconds"
            ):
                evicted.add(pod["metadata"]["name"])
        time.sleep(_ENDING_SECONDS)
        scale.for_each(lambda name: self._api.delete(f"{_path(_BORROWER)}/{name}", _FORCE), evicted)
        ended = time.monotonic()
        return moment - began, self._bound(pods) - ended

    def empty(self, namespace: str) -> None:
        self._api.text(_path(namespace), _FORCE, method="DELETE")

    def _bound(self, pods: Sequence[scale.Manifest]) -> float:
        unbound = {pod["metadata"]["name"] for pod in pods}
        while unbound:
            moment, pod = self._next_change()
            unbound.discard(pod["metadata"]["name"])
        return moment if pods else time.monotonic()

    def _next_change(self) -> tuple[float, dict[str, Any]]:
        try:
            return self._changes.get(timeout=_TIMEOUT_SECONDS)
        except queue.Empty:
            raise click.ClickException(f"no pod was bound or evicted for {_TIMEOUT_SECONDS} s") from None

    def _follow(self) -> None:
        query = {"watch": "true", "fieldSelector": "spec.nodeName!="}
        with kube.ignoring(0):  # the cluster has stopped
            for line in self._api.lines("/api/v1/pods", query, silence_seconds=_TIMEOUT_SECONDS):
                self._changes.put((time.monotonic(), json.loads(line)["object"]))


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=1), default=100)
@click.option("--members", type=click.IntRange(2, 1000), default=64, help="Each takes one card.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def command(nodes: int, members: int, rounds: int) -> None:
    if members > (cards := nodes * scale.CARDS_PER_NODE):
        raise click.UsageError(f"--members {members} is over the {cards} cards; add --nodes")
    seconds: dict[str, list[float]] = collections.defaultdict(list)
    with cluster.running(cluster.Options(node=False)) as local:
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        head = "apiVersion: gpuslice.io/v1\nkind: Queue\nminRuntime: 0\n"
        data = {
            f"{name}.yaml": f"{head}name: {name}\nmatch: {{namespaces: [{name}]}}\n{own}"
            for name, own in ((_OWNER, f"guarantee: {{cards: {members}}}"), (_BORROWER, ""))
        }
        policies = {"metadata": {"name": "queues", "labels": {names.POLICY: "true"}}, "data": data}
        local.api.create(f"/api/v1/namespaces/{names.NAMESPACE}/configmaps", policies)
        bench = _Bench(local)
        bench.bind(_BORROWER, [_pod(f"filler-{n}", 1) for n in range(cards - members)])
        for number in range(rounds):
            gang = [_pod(f"gang{number}-{n}", 1, members) for n in range(members)]
            seconds["gangBound"].append(bench.bind(_OWNER, gang))
            for case, size in (("Gang", members), ("Pods", 0)):
                bench.empty(_OWNER)
                bench.bind(_BORROWER, [_pod(f"for{case.lower()}{number}-{n}", 1) for n in range(members)])
                pods = [_pod(f"own{case.lower()}{number}-{n}", 1, size) for n in range(members)]
                evicted, back = bench.reclaim(pods, members)
                seconds[f"evictedFor{case}"].append(evicted)
                seconds[f"guaranteeBackFor{case}"].append(back)
            bench.empty(_OWNER)
            click.echo(", ".join(f"{name} {its[-1]:.1f} s" for name, its in seconds.items()), err=True)
    worst = {f"{name}Seconds": round(max(its), 1) for name, its in seconds.items()}
    click.echo(json.dumps({"benchmark": "gangs", "nodes": nodes, "members": members, **worst}))
