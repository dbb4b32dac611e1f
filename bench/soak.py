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
from deploy.local.components import card_files
from gpuslice.k8s import kube

_CARD_MIB = 16 * 1024
_NODES = {layout.NODE: 2, "node-2": 12, "node-3": 12, "node-4": 12}  # cards on each
_CALM_SECONDS = 150  # without progress; the extender keeps the hold of an unanswered Binding for 70 s
_PODS_BETWEEN_CALMS = 2500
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
    for part in ("extender", "agent"):
        local.kill(part)
        local.start(part)
    return port


def _lasting(find: Callable[[], set[str]]) -> set[str]:
    """What is still found once it has stopped dwindling. It is over as soon as nothing is."""
    fewest, since = math.inf, time.monotonic()
    while found := find():
        if len(found) < fewest:
            fewest, since = len(found), time.monotonic()
        if time.monotonic() - since > _CALM_SECONDS:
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
        self.judge = checker.Checker(
            {
                str(card["uuid"]): (node, load.REAL if node == layout.NODE else load.STANDIN, _CARD_MIB)
                for node in _NODES
                for card in _cards(node)
            }
        )
        self.load = load.Load(local.api, self.judge, seed)
        self.faults = faults.Faults(local, self.load, {node: _cards(node) for node in _NODES}, port, seed)
        for node in _NODES:
            self.faults.label(node)
        self.stuck: set[str] = set()
        self.leaked: set[str] = set()
        self.waiting_at_calm: list[int] = []
        self.seconds_to_settle: list[float] = []
        self.memory_mib: dict[str, list[int]] = collections.defaultdict(list)

    def storm(self, pods: int, fault_count: int) -> None:
        """Until there have been that many pods and faults in all, and half as many pods were checked."""

        def to_do() -> int:
            with self.load.lock:
                made, verified = self.load.created.total(), self.judge.verified.copy()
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
                            f"{dict(self.faults.done)} and checking the pods {dict(self.judge.verified)}"
                        )
            finally:
                fault_count = 0
            injecting.result()

    def calm(self) -> None:
        """Fills the cluster, so that some pods must wait, and then changes nothing more."""
        self.load.fill()
        self.leaked |= _lasting(self._leaked)  # first, since a hold that is yet to end keeps pods waiting
        began = time.monotonic()
        self.stuck |= _lasting(self._stuck)
        self.seconds_to_settle.append(round(time.monotonic() - began, 1))
        self.waiting_at_calm.append(len(self.load.waiting()))
        for part in faults.OUR_PARTS:
            self.memory_mib[part].append(memory.resident_mib(self._local, part))
        click.echo(f"{self.load.created.total()} pods, {self.faults.done.total()} faults", err=True)

    def empty(self) -> None:
        def is_empty() -> bool:
            with contextlib.suppress(kube.ApiError):  # deleting them all may outlast the call
                return not (self._local.api.delete(scale.PODS, _FORCE)["items"] or self.load.pods())
            return False

        self._local.processes.wait("the pods to go", is_empty)
        self.leaked |= _lasting(self._leaked)

    def _stuck(self) -> set[str]:
        with self.load.lock:
            return self.judge.stuck()

    def _leaked(self) -> set[str]:
        claims = json.loads(self._local.get("extender", "/ledger"))["claims"]
        with self.load.lock:
            return self.judge.leaked(claims)


def run(seed: int, pods: int, fault_count: int) -> dict[str, Any]:
    options = cluster.Options(cards=_cards(layout.NODE), chart=False)
    with cluster.running(options) as local, contextlib.closing((soak := _Soak(local, seed)).load):
        began, rounds = time.monotonic(), -(-pods // _PODS_BETWEEN_CALMS)
        for number in range(1, rounds + 1):
            # A restart would hide any growth, so in the second half our parts are only paused.
            soak.faults.spare_our_parts = number > max(rounds // 2, 1)
            soak.storm(pods * number // rounds, fault_count * number // rounds)
            soak.calm()
        soak.empty()
    refusals = (re.sub(r"\S*\d\S*", "N", text)[:160] for text in soak.judge.refused_by_kubelet.values())
    return {
        "benchmark": "soak",
        "seed": seed,
        "realKubelet": local.real_kubelet,
        "seconds": round(time.monotonic() - began),
        "pods": soak.load.created.total(),
        "podsVerified": soak.judge.verified,
        "faults": soak.faults.done.total(),
        "faultsByKind": soak.faults.done,
        "refusedByKubelet": len(soak.judge.refused_by_kubelet),
        "refusals": collections.Counter(refusals),
        "waitingAtCalm": soak.waiting_at_calm,
        "secondsToSettle": soak.seconds_to_settle,
        "memoryMiB": soak.memory_mib,
        "memoryGrowth": round(
            max(each[-1] / each[max(rounds // 2, 1) - 1] for each in soak.memory_mib.values()), 2
        ),
        "wrongCard": len(soak.judge.wrong_card),
        "wrongCards": soak.judge.evidence,
        "overCommitted": len(soak.judge.over_committed),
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
