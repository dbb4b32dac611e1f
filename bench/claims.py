"""The same ResourceClaims on the same nodes: allocated by our extender, and by kube-scheduler itself.

Kubernetes 1.34 checks each card of a ResourceSlice against the room on the slice's first card
(kubernetes/kubernetes issue 133705), so here each card has a slice of its own.
"""

import collections
import json
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import click
import yaml

from bench.support import backlog, scale
from deploy.local import cluster
from gpuslice.api import names
from gpuslice.dra import resource_claims, resource_slices
from gpuslice.text import units

_CLAIMS = f"{resource_claims.API}/namespaces/default/resourceclaims"
_GUARD = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gpuslice-allocations"
_QUIET_SECONDS = 4
Share = tuple[int, int]  # GiB and core


def _shares(seed: int) -> Iterator[Share]:
    rng = random.Random(seed)
    while True:
        yield rng.choice([2, 4, 6, 12, 16]), rng.choice([0, 0, 10, 25, 50])


def _stock_profiles() -> dict[str, dict[str, Any]]:
    """Its defaults, which judge only a part of the nodes, and the scoring that packs nodes."""
    strategy = {"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": "MostAllocated"}}}
    unbalanced = {"score": {"disabled": [{"name": "NodeResourcesBalancedAllocation"}]}}
    return {"stock": {}, "stockPacking": {"pluginConfig": [strategy], "plugins": unbalanced}}


class _Contest:
    def __init__(self, local: cluster.Cluster) -> None:
        self._local, self._api, self._nodes = local, local.api, 0
        self._config = yaml.safe_load((local.processes.state.directory / "scheduler.yaml").read_text())
        self._hooks, self._guard = self._api.get(names.WEBHOOK_CONFIGURATIONS[0]), self._api.get(_GUARD)
        for part in ("scheduler", "default-scheduler"):
            local.stop(part)

    def grow_to(self, nodes: int) -> None:
        def add(number: int) -> None:
            node = self._api.create("/api/v1/nodes", scale.node(number))["metadata"]["name"]
            for index, card in enumerate(cards := scale.cards(number)):
                pool = {"name": node, "generation": 1, "resourceSliceCount": len(cards)}
                spec = {"driver": names.DRA_DRIVER, "nodeName": node, "pool": pool}
                body = {"metadata": {"name": f"{node}-{index}"}, "spec": spec}
                spec["devices"] = [resource_slices.device(card)]
                self._api.create(resource_slices.PATH, body)

        scale.for_each(add, range(self._nodes, nodes))
        self._nodes = nodes

    def rate(self, who: str, shares: list[Share]) -> float:
        self._begin(who, shares)
        rate = backlog.bind_rate(self._local, len(shares))
        self._end()
        return rate

    def allocated(self, who: str, seed: int) -> float:
        """The percent of memory that is granted when as much was asked for as the cards have."""
        total = sum(card.memory_mib for number in range(self._nodes) for card in scale.cards(number))
        shares, offered = list[Share](), _shares(seed)
        while sum(gib for gib, _ in shares) * 1024 < total:
            shares.append(next(offered))
        self._begin(who, shares)
        states, since = list[object](), time.monotonic()
        while time.monotonic() < since + _QUIET_SECONDS:
            time.sleep(0.5)
            pods = self._api.get(scale.PODS)["items"]
            now = [pod["spec"].get("nodeName", bool(pod["status"].get("conditions"))) for pod in pods]
            since = since if now == states and all(now) else time.monotonic()
            states = now
        granted = collections.Counter[str]()
        for claim in self._api.get(_CLAIMS)["items"]:
            for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", ()):
                granted[result["device"]] += int(units.parse_quantity(result["consumedCapacity"]["memory"]))
        self._end()
        return 100 * granted.total() / units.MIB / total

    def _begin(self, who: str, shares: list[Share]) -> None:
        """For the stock allocator nothing of gpuslice runs, and each claim has its finalizer already."""
        api, ours = self._api, who == "ours"
        api.patch(names.WEBHOOK_CONFIGURATIONS[0], {"webhooks": self._hooks["webhooks"] if ours else []})
        api.patch(_GUARD, {"spec": {"policyName": self._guard["spec"]["policyName"] if ours else "none"}})
        (self._local.start if ours else self._local.kill)("extender")
        time.sleep(1.5)  # for the API server to take up the rules

        def create(number: int) -> None:
            name, (gib, core) = f"p{number:05}", shares[number]
            metadata = {"name": name, "finalizers": [resource_claims.FINALIZER]}
            api.create(_CLAIMS, {"metadata": metadata, "spec": scale.claim_spec(f"{gib}Gi", core)})
            resources = {"requests": {"cpu": "500m", "memory": "2Gi"}, "claims": [{"name": "gpu"}]}
            spec = {
                "containers": [{"name": "main", "image": "none", "resources": resources}],
                "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            }
            api.create(scale.PODS, {"metadata": {"name": name}, "spec": spec})

        scale.for_each(create, range(len(shares)))
        config = self._config
        if ours:
            self._local.processes.wait("the extender", lambda: self._local.is_ready("extender"), "extender")
        else:
            kept = ("apiVersion", "kind", "clientConnection", "leaderElection")
            config = {key: config[key] for key in kept} | {"profiles": [_stock_profiles()[who]]}
        self._local.processes.state.write("scheduler.yaml", yaml.safe_dump(config))
        self._local.start("scheduler")

    def _end(self) -> None:
        self._local.stop("scheduler")
        self._api.text(scale.PODS, {"gracePeriodSeconds": "0"}, method="DELETE")
        self._api.text(_CLAIMS, method="DELETE")
        self._local.processes.wait(
            "the claims to go", lambda: not self._api.get(_CLAIMS, {"limit": "1"})["items"]
        )


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=1), default=200)
@click.option("--pods", type=click.IntRange(min=2), default=400)
@click.option("--filled-nodes", type=click.IntRange(min=1), default=12, help="The cluster that is filled up.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def command(nodes: int, pods: int, filled_nodes: int, rounds: int) -> None:
    rivals = ["ours", *_stock_profiles()]
    rates, filled = collections.defaultdict(list), collections.defaultdict(list)
    with cluster.running(cluster.Options(node=False, claims=True)) as local:
        contest = _Contest(local)
        contest.grow_to(filled_nodes)
        for seed in range(rounds):
            for who in rivals:
                filled[who].append(contest.allocated(who, seed))
                click.echo(f"{who}: {filled[who][-1]:.1f}% allocated", err=True)
        contest.grow_to(max(nodes, filled_nodes))
        for seed in range(rounds):
            shares = [share for share, _ in zip(_shares(seed), range(pods), strict=False)]
            for who in rivals:
                rates[who].append(contest.rate(who, shares))
                click.echo(f"{who}: {rates[who][-1]:.0f} pods a second", err=True)
    rate = {who: round(statistics.median(samples), 1) for who, samples in rates.items()}
    full = {who: round(statistics.mean(samples), 1) for who, samples in filled.items()}
    result = {
        "benchmark": "claims",
        "nodes": nodes,
        "podsPerSecond": rate,
        "ratio": round(rate["ours"] / max(rate[who] for who in rivals[1:]), 2),
        "allocated": full["ours"],
        "allocatedByStock": max(full[who] for who in rivals[1:]),
    }
    click.echo(json.dumps(result))
