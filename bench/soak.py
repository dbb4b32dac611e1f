"""Pods come and go on the real kubelet and on stand-in nodes while things break. A checker keeps count."""

import collections
import contextlib
import json
import math
import re
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import click
import yaml

from bench.soaking import checker, faults, load
from bench.support import memory, scale
from deploy.local import cluster, layout
from deploy.local.gpu_node import card_files
from gpuslice.k8s import kube

_CARD_MIB = 16 * 1024
_NODES = {layout.NODE: 2, "node-2": 12, "node-3": 12, "node-4": 12}  # cards on each
_SETTLE_SECONDS = 150  # without progress; the extender reserves for an unanswered Binding for 70 s
_PODS_PER_ROUND = 2500
_STALL_SECONDS = 300
_MOST_GROWTH = 1.1
_FORCE = {"gracePeriodSeconds": "0"}


def _cards(node: str) -> card_files.Cards:
    return [
        {"model": "Tesla T4", "memory": f"{_CARD_MIB}Mi", "uuid": f"GPU-{node}-{n}"}
        for n in range(_NODES[node])
    ]


def _route_through_proxy(local: cluster.Cluster) -> int:
    state, port = local.processes.state, local.processes.port()
    local.processes.launch(
        "proxy", [sys.executable, "-m", "bench.soaking.proxy", str(port), state.inner_kubeconfig]
    )
    config = yaml.safe_load(state.parts_kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{port}"}
    state.write(state.parts_kubeconfig.name, yaml.safe_dump(config))
    for component in ("extender", "agent"):
        local.kill(component)
        local.start(component)
    return port


def _remaining(find: Callable[[], set[str]]) -> set[str]:
    """Returns what `find` still finds once its result has stopped shrinking, or at once if it is empty."""
    fewest, since = math.inf, time.monotonic()
    while found := find():
        if len(found) < fewest:
            fewest, since = len(found), time.monotonic()
        if time.monotonic() - since > _SETTLE_SECONDS:
            break
        time.sleep(0.5)
    return found


class _Soak:
    def __init__(self, local: cluster.Cluster, seed: int) -> None:
        self._local = local
        port = _route_through_proxy(local)
        for node in list(_NODES)[1:]:
            local.add_node(node, _cards(node))
        local.wait_ready()
        self.checker = checker.Checker(
            {
                str(card["uuid"]): (node, load.REAL if node == layout.NODE else load.STANDIN, _CARD_MIB)
                for node in _NODES
                for card in _cards(node)
            }
        )
        self.load = load.Load(local.api, self.checker, seed)
        self.faults = faults.Faults(local, self.load, {node: _cards(node) for node in _NODES}, port, seed)
        for node in _NODES:
            self.faults.label(node)
        self.stuck: set[str] = set()
        self.leaked: set[str] = set()
        self.waiting_when_settled: list[int] = []
        self.seconds_to_settle: list[float] = []
        self.memory_mib: dict[str, list[int]] = collections.defaultdict(list)

    def run_load(self, pods: int, fault_count: int) -> None:
        """Runs until that many pods and faults have been made, and half as many pods were checked."""

        def to_do() -> int:
            with self.load.lock:
                made, verified = self.load.created.total(), self.checker.verified.copy()
            unchecked = max(pods // 2 - verified.total(), 0) + (not verified[load.REAL])
            return max(pods - made, 0) + unchecked + max(fault_count - self.faults.done.total(), 0)

        def inject() -> None:
            while (done := self.faults.done.total()) < fault_count:
                if done / fault_count <= self.load.created.total() / pods + 0.02:
                    self.faults.inject()
                time.sleep(0.1)

        with futures.ThreadPoolExecutor(1) as pool:
            injecting = pool.submit(inject)
            progress = (to_do(), time.monotonic())
            try:
                while left := to_do():
                    self.load.step()
                    progress = (left, time.monotonic()) if left < progress[0] else progress
                    if injecting.done():
                        injecting.result()
                    if time.monotonic() - progress[1] > _STALL_SECONDS:
                        raise click.ClickException(
                            f"the soak made no progress for {_STALL_SECONDS} s, after the faults "
                            f"{dict(self.faults.done)} and checking the pods {dict(self.checker.verified)}"
                        )
            finally:
                fault_count = 0
            injecting.result()

    def settle(self) -> None:
        """Fills the cluster, so that some pods must wait, and then changes nothing more."""
        self.load.fill()
        self.leaked |= _remaining(self._leaked)  # first, since a reservation keeps pods waiting until it ends
        began = time.monotonic()
        self.stuck |= _remaining(self._stuck)
        self.seconds_to_settle.append(round(time.monotonic() - began, 1))
        self.waiting_when_settled.append(len(self.load.waiting()))
        for component in faults.OUR_COMPONENTS:
            self.memory_mib[component].append(memory.resident_mib(self._local, component))
        click.echo(f"{self.load.created.total()} pods, {self.faults.done.total()} faults", err=True)

    def empty(self) -> None:
        def is_empty() -> bool:
            with contextlib.suppress(kube.ApiError):  # deleting them all may outlast the call
                return not (self._local.api.delete(scale.PODS, _FORCE)["items"] or self.load.pods())
            return False

        self._local.processes.wait("the pods to go", is_empty)
        self.leaked |= _remaining(self._leaked)

    def _stuck(self) -> set[str]:
        with self.load.lock:
            return self.checker.stuck()

    def _leaked(self) -> set[str]:
        claims = json.loads(self._local.get("extender", "/ledger"))["claims"]
        with self.load.lock:
            return self.checker.leaked(claims)


def run(seed: int, pods: int, fault_count: int) -> dict[str, Any]:
    options = cluster.Options(cards=_cards(layout.NODE), chart=False)
    with cluster.running(options) as local, contextlib.closing((soak := _Soak(local, seed)).load):
        began, rounds = time.monotonic(), -(-pods // _PODS_PER_ROUND)
        for number in range(1, rounds + 1):
            # A restart would hide any growth, so in the second half our components are only paused.
            soak.faults.spare_our_components = number > max(rounds // 2, 1)
            soak.run_load(pods * number // rounds, fault_count * number // rounds)
            soak.settle()
        soak.empty()
    refusals = (re.sub(r"\S*\d\S*", "N", text)[:160] for text in soak.checker.refused_by_kubelet.values())
    return {
        "benchmark": "soak",
        "seed": seed,
        "realKubelet": local.real_kubelet,
        "seconds": round(time.monotonic() - began),
        "pods": soak.load.created.total(),
        "podsVerified": soak.checker.verified,
        "faults": soak.faults.done.total(),
        "faultsByKind": soak.faults.done,
        "refusedByKubelet": len(soak.checker.refused_by_kubelet),
        "refusals": collections.Counter(refusals),
        "waitingAtCalm": soak.waiting_when_settled,
        "secondsToSettle": soak.seconds_to_settle,
        "memoryMiB": soak.memory_mib,
        "memoryGrowth": round(
            max(samples[-1] / samples[max(rounds // 2, 1) - 1] for samples in soak.memory_mib.values()), 2
        ),
        "wrongCard": len(soak.checker.wrong_card),
        "wrongCards": soak.checker.evidence,
        "overCommitted": len(soak.checker.over_committed),
        "leaked": len(soak.leaked),
        "stuck": len(soak.stuck),
    }


@click.command(help=__doc__)
@click.option("--seed", type=int, default=1)
@click.option("--pods", type=click.IntRange(min=1), default=10_000)
@click.option(
    "--faults", "fault_count", type=click.IntRange(min=0), help="One for each 50 pods, if not given."
)
def command(seed: int, pods: int, fault_count: int | None) -> None:
    result = run(seed, pods, pods // 50 if fault_count is None else fault_count)
    click.echo(json.dumps(result))
    if result["memoryGrowth"] > _MOST_GROWTH or any(
        result[count] for count in ("wrongCard", "overCommitted", "leaked", "stuck")
    ):
        sys.exit(1)
