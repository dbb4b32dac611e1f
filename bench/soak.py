"""Pods come and go on the real kubelet and on stand-in nodes while things break. A checker keeps count."""

import collections
import contextlib
import functools
import itertools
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

from bench.soaking import checker, faults, load, teams, upgrade, upkeep
from bench.support import processes, scale
from deploy.local import cluster, layout
from deploy.local.gpu_node import card_files
from gpuslice.api import names
from gpuslice.k8s import kube

_CARD_MIB = 16 * 1024
_NODES = {layout.NODE: 6, "node-2": 12, "node-3": 12, "node-4": 12}  # cards on each
_SETTLE_SECONDS = 150  # without progress; the extender reserves for an unanswered Binding for 70 s
_PODS_PER_ROUND = 2500
_STALL_SECONDS = 300
_MOST_GROWTH = 1.1
_ROOMS_FREED = 8  # one at a time in each calm period, to see who gets them
MUST_BE_ZERO = (
    "wrongCard",
    "overCommitted",
    "leaked",
    "stuck",
    "lostPods",
    "outOfOrder",
    "partialGang",
    "belowGuarantee",
)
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


def _stuck(pods: load.Load, judge: checker.Checker) -> set[str]:
    with pods.lock:
        return judge.stuck()


def _leaked(local: cluster.Cluster, pods: load.Load, judge: checker.Checker) -> set[str]:
    claims = json.loads(local.get("extender", "/ledger"))["claims"]
    with pods.lock:
        return judge.leaked(claims)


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
        self.load = load.Load(local.api, self.checker, seed, with_claims=True)
        self.faults = faults.Faults(local, self.load, {node: _cards(node) for node in _NODES}, port, seed)
        for node in _NODES:
            self.faults.label(node)
        self._stuck = functools.partial(_stuck, self.load, self.checker)
        self._leaked = functools.partial(_leaked, local, self.load, self.checker)
        self.stuck: set[str] = set()
        self.leaked: set[str] = set()
        self.out_of_order: set[str] = set()
        self.partial_gangs: set[str] = set()
        self.below_guarantee: set[str] = set()
        self.served_in_calm = 0
        self.waiting_when_settled: list[int] = []
        self.seconds_to_settle: list[float] = []
        self.memory_mib: dict[str, list[int]] = collections.defaultdict(list)

    def run_load(self, pods: int, fault_count: int) -> None:
        """Runs until that many pods and faults have been made, and half as many pods were checked."""

        def to_do() -> int:
            with self.load.lock:
                made, verified = self.load.created.total(), self.checker.verified.copy()
            unchecked = max(pods // 2 - verified.total(), 0) + (not verified[load.REAL])
            real = max(math.ceil(load.REAL_FRACTION * made) - self.load.created[load.REAL], 0)
            unchecked += real if made >= pods else 0
            self.load.only_real = made >= pods and real > 0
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
        self.leaked |= _remaining(self.load.check_claims)
        self._check_order()
        self.waiting_when_settled.append(len(self.load.waiting()))
        for component in faults.OUR_COMPONENTS:
            self.memory_mib[component].append(processes.resident_mib(self._local, component))
        click.echo(f"{self.load.created.total()} pods, {self.faults.done.total()} faults", err=True)

    def _check_order(self) -> None:
        running = (pod for pod in self.load.pods() if pod["status"].get("phase") == "Running")
        for pod in [pod for pod in running if pod["spec"]["nodeName"] != layout.NODE][:_ROOMS_FREED]:
            waited = {pod["metadata"]["uid"] for pod in self.load.waiting()}
            self.load.remove([pod])
            self.stuck |= _remaining(self._stuck)
            self.served_in_calm += len(waited) - len(self.load.waiting())
            with self.load.lock:
                self.out_of_order |= self.checker.passed_over(waited)

    def run_teams(self, seed: int, rounds: int) -> dict[str, int]:
        """On the emptied cluster. Each calm begins with one team's work gone, and its cards lent out."""
        api, work = self._local.api, teams.Teams(self._local.api, _CARD_MIB, seed)
        faults_before = self.faults.done.copy()
        for owner in itertools.islice(itertools.cycle(teams.GUARANTEES), rounds):
            with futures.ThreadPoolExecutor(1) as pool:
                injecting = pool.submit(lambda: list(map(self.faults.cause, teams.FAULTS)))
                while not injecting.done():
                    work.step()
                injecting.result()
            work.remove((owner,))
            for team in teams.GUARANTEES.keys() - {owner}:
                work.add(team, 40, gang=False)
            self._calm()
            work.add(owner, 5, gang=True)
            work.add(owner, 20, gang=False)
            self._calm()
            work.remove()
        self._local.processes.wait("the teams' pods to go", lambda: not self.load.pods())
        self.leaked |= _remaining(self._leaked)
        evictions = api.get("/api/v1/events", {"fieldSelector": "reason=Preempted"})["items"]
        done, self.faults.done = self.faults.done - faults_before, faults_before
        kills = done[faults.BETWEEN_BINDINGS]
        return {
            **work.created,
            "faults": done.total(),
            "killsBetweenBindings": kills,
            "evictions": len(evictions),
        }

    def run_upkeep(self, seed: int) -> dict[str, int]:
        """On the emptied cluster. It goes on after the faults until each kind of work has been done."""
        cards = {node: count for node, count in _NODES.items() if node != layout.NODE}
        work = upkeep.Upkeep(self._local.api, self.load, self.checker, cards, _CARD_MIB, seed)
        faults_before, wait = self.faults.done.copy(), self._local.processes.wait
        created_before = self.load.created.copy()
        work.start()
        wait("the replicas to run", work.is_running)
        with futures.ThreadPoolExecutor() as pool:
            working = list(map(pool.submit, work.work()))
            try:
                for kind in upkeep.FAULTS:
                    time.sleep(1)  # for work to be under way
                    self.faults.cause(kind)
                wait(
                    f"the upkeep to reach {upkeep.LEAST}",
                    lambda: work.done >= collections.Counter(upkeep.LEAST),
                )
            finally:
                work.stopped.set()
        for ended in working:
            ended.result()
        self.leaked |= _remaining(self._leaked)
        self.stuck |= _remaining(self._stuck)
        work.end()
        self.empty()
        done, self.faults.done = self.faults.done - faults_before, faults_before
        # Counted apart, since these never go to the real kubelet, and their number depends on timing.
        created, self.load.created = self.load.created - created_before, created_before
        return {**work.done, "pods": created.total(), "faults": done.total()}

    def _calm(self) -> None:
        def has_all_pods() -> bool:
            sets = self._local.api.get("/apis/apps/v1/replicasets")["items"]
            wanted = sum(
                its["spec"]["replicas"] for its in sets if its["metadata"]["namespace"] in teams.GUARANTEES
            )
            pods = self.load.pods()
            return len(pods) == wanted and all(pod["status"].get("conditions") for pod in pods)

        def faulty() -> set[str]:
            steady = has_all_pods()
            with self.load.lock:
                found = self.checker.partial_gangs() | self.checker.below_guarantee(teams.GUARANTEES)
            return found or (set() if steady else {"the teams' pods"})

        found = _remaining(faulty)
        self.stuck |= found & {"the teams' pods"}
        self.below_guarantee |= found & teams.GUARANTEES.keys()
        self.partial_gangs |= found - self.stuck - self.below_guarantee

    def empty(self) -> None:
        def is_empty() -> bool:
            with contextlib.suppress(kube.ApiError):  # deleting them all may outlast the call
                return not (self._local.api.delete(scale.PODS, _FORCE)["items"] or self.load.pods())
            return False

        self.checker.deleted_by_load.update(pod["metadata"]["uid"] for pod in self.load.pods())
        self._local.processes.wait("the pods to go", is_empty)
        self.leaked |= _remaining(self._leaked) | _remaining(self.load.check_claims)


def run_upgrade(seed: int) -> dict[str, Any]:
    """On a cluster of its own, where gpuslice runs as the chart's pods."""
    cards = _cards(layout.NODE)
    judge = checker.Checker(
        {str(card["uuid"]): (layout.NODE, load.REAL, _CARD_MIB) for card in cards}, first_release=True
    )
    with cluster.running(cluster.Options(cards=cards)) as local:
        upgrade.install_release(local, cards)
        local.api.patch(f"/api/v1/nodes/{layout.NODE}", {"metadata": {"labels": {checker.GROUP: load.REAL}}})
        with contextlib.closing(load.Load(local.api, judge, seed, only_real=True)) as pods:
            upgrade.under_load(local, pods)
            stuck = _remaining(functools.partial(_stuck, pods, judge))
            leaked = _remaining(functools.partial(_leaked, local, pods, judge))
    counts = (judge.wrong_card, judge.over_committed, leaked, stuck, judge.lost)
    return dict(zip(MUST_BE_ZERO, map(len, counts), strict=False)) | {
        "pods": pods.created.total(),
        "refusedByKubelet": len(judge.refused_by_kubelet),
        "evidence": [*judge.evidence, *judge.lost.values(), *judge.refused_by_kubelet.values()],
    }


def run(seed: int, pods: int, fault_count: int, *, plant_lost_pods: bool = False) -> dict[str, Any]:
    options = cluster.Options(cards=_cards(layout.NODE), chart=False, claims=True)
    with cluster.running(options) as local, contextlib.closing((soak := _Soak(local, seed)).load):
        began, rounds = time.monotonic(), -(-pods // _PODS_PER_ROUND)
        for number in range(1, rounds + 1):
            # A restart would hide any growth, so in the second half our components are only paused.
            soak.faults.spare_our_components = number > max(rounds // 2, 1)
            soak.run_load(pods * number // rounds, fault_count * number // rounds)
            soak.settle()
        soak.run_load(pods, fault_count)  # the real kubelet catches up with the pods that filled the others
        if plant_lost_pods:  # such init containers keep their slot, so the kubelet really ends their pods
            soak.empty()
            soak.faults.restart_kubelet_with_slow_agent({names.FRAMEWORKS: "pytorch"})
        soak.empty()
        of_upkeep = soak.run_upkeep(seed)
        of_teams = soak.run_teams(seed, rounds)
    refusals = (re.sub(r"\S*\d\S*", "N", text)[:160] for text in soak.checker.refused_by_kubelet.values())
    return {
        "benchmark": "soak",
        "seed": seed,
        "realKubelet": local.real_kubelet,
        "seconds": round(time.monotonic() - began),
        "pods": soak.load.created.total(),
        "realPods": soak.load.created[load.REAL] * local.real_kubelet,
        "podsWithClaims": soak.load.created_with_claims,
        "claimsVerified": len(soak.checker.claims_verified),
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
        "lostPods": len(soak.checker.lost),
        "losses": list(soak.checker.lost.values()),
        "lostToReboots": len(soak.checker.lost_to_reboots),
        "outOfOrder": len(soak.out_of_order),
        "servedInCalm": soak.served_in_calm,
        "upkeep": of_upkeep,
        "teams": of_teams,
        "partialGang": len(soak.partial_gangs),
        "belowGuarantee": len(soak.below_guarantee),
    }


@click.command(help=__doc__)
@click.option("--seed", type=int, default=1)
@click.option("--pods", type=click.IntRange(min=1), default=10_000)
@click.option(
    "--faults", "fault_count", type=click.IntRange(min=0), help="One for each 50 pods, if not given."
)
@click.option(
    "--upgrade/--no-upgrade", "with_upgrade", default=True, help="Also upgrade from the first release."
)
@click.option(
    "--plant-lost-pods", is_flag=True, help="End with a fault that loses pods, to show it is counted."
)
def command(
    seed: int, pods: int, fault_count: int | None, with_upgrade: bool = False, plant_lost_pods: bool = False
) -> None:
    result = run(
        seed, pods, pods // 50 if fault_count is None else fault_count, plant_lost_pods=plant_lost_pods
    )
    if with_upgrade and result["realKubelet"]:
        result["upgrade"] = run_upgrade(seed)
        for count in MUST_BE_ZERO:
            result[count] += result["upgrade"].get(count, 0)
    click.echo(json.dumps(result))
    if result["memoryGrowth"] > _MOST_GROWTH or any(result[count] for count in MUST_BE_ZERO):
        sys.exit(1)
