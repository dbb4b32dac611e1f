"""Pods come and go on the real kubelet and on stand-in nodes while things break. A checker keeps count."""

import collections
import contextlib
import json
import re
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import click
import yaml

from bench import memory, scale
from bench.soaking import checker, faults, load
from deploy.local import cardfiles, cluster, layout

_CARD_MIB = 16 * 1024
_NODES = {layout.NODE: 2, "node-2": 12, "node-3": 12, "node-4": 12}  # cards on each
_CALM_SECONDS = 30
_DOUBT_SECONDS = 80  # the extender keeps the hold of an unanswered Binding for 70 s
_PODS_BETWEEN_CALMS = 2500
_STALL_SECONDS = 120
_MOST_GROWTH = 1.1


def _cards(node: str) -> cardfiles.Cards:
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


def _lasting(find: Callable[[], set[str]], seconds: float) -> set[str]:
    """What is still found after that long. It is over as soon as nothing is."""
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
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
        self.memory_mib: dict[str, list[int]] = collections.defaultdict(list)

    def storm(self, pods: int, fault_count: int) -> None:
        """Until there have been that many pods and faults in all."""

        def inject() -> None:
            while (done := self.faults.done.total()) < fault_count:
                if done / fault_count <= self.load.created.total() / pods + 0.02:
                    self.faults.inject()
                time.sleep(0.1)

        with futures.ThreadPoolExecutor(1) as pool:
            injecting = pool.submit(inject)
            progress = (0, time.monotonic())
            try:
                while (made := self.load.created.total()) < pods or not injecting.done():
                    self.load.step()
                    progress = (made, time.monotonic()) if made > progress[0] else progress
                    if injecting.done():
                        injecting.result()
                    if time.monotonic() - progress[1] > _STALL_SECONDS:
                        raise click.ClickException(f"no pod could be created for {_STALL_SECONDS} s")
            finally:
                fault_count = 0
            injecting.result()

    def calm(self) -> None:
        """Fills the cluster, so that some pods must wait, and then changes nothing more."""
        self._local.wait_ready()
        self.load.fill()
        time.sleep(1)  # for the checker to have seen the room that was made
        self.stuck |= _lasting(self._stuck, _CALM_SECONDS)
        self.leaked |= _lasting(self._leaked, _DOUBT_SECONDS)
        self.waiting_at_calm.append(len(self.load.waiting()))
        for part in faults.OUR_PARTS:
            self.memory_mib[part].append(memory.resident_mib(self._local, part))
        click.echo(f"{self.load.created.total()} pods, {self.faults.done.total()} faults", err=True)

    def empty(self) -> None:
        self._local.api.text(scale.PODS, {"gracePeriodSeconds": "0"}, method="DELETE")
        self._local.processes.wait("the pods to go", lambda: not self.load.pods())
        self.leaked |= _lasting(self._leaked, _DOUBT_SECONDS)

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
