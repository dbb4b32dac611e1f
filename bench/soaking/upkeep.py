"""The soak's administrator, who resizes pods, drains cards and defragments, all at once."""

import collections
import contextlib
import itertools
import random
import threading
from collections.abc import Callable

import click

from bench.soaking import checker, load
from bench.support import scale
from cli.maintenance import cordons, defrag, drain, resize
from gpuslice.api import defrag_requests, names, objects
from gpuslice.k8s import kube

FAULTS = ("extender killed", "watch cut", "API overloaded", "extender killed", "watch expired")
LEAST = {"grown": 3, "shrunk": 3, "drained": 3, "moved": 3}

_SET = "/apis/apps/v1/namespaces/default/replicasets"
_RESIZED_CARDS = 4
_WAIT_SECONDS = 10


class Upkeep:
    """On the emptied cluster. Each stand-in card gets one small replica, so that none is whole."""

    def __init__(
        self,
        api: kube.Client,
        pods: load.Load,
        judge: checker.Checker,
        cards: dict[str, int],
        card_mib: int,
        seed: int,
    ) -> None:
        """`cards` has their number on each node."""
        self.done: collections.Counter[str] = collections.Counter()
        self.stopped = threading.Event()
        self._api, self._load, self._checker, self._cards, self._card_mib = api, pods, judge, cards, card_mib
        self._rng, self._serial = random.Random(seed), itertools.count()
        self._resized = [f"GPU-{next(iter(cards))}-{n}" for n in range(_RESIZED_CARDS)]
        template = load.template(card_mib // 4)
        template["metadata"]["annotations"][names.STRATEGY] = "spread"
        selector = {"matchLabels": template["metadata"]["labels"] | {"set": "small"}}
        template["metadata"]["labels"] = selector["matchLabels"]
        self._spec = {"replicas": sum(cards.values()), "selector": selector, "template": template}

    def start(self) -> None:
        self._api.create(_SET, {"metadata": {"name": "small"}, "spec": self._spec})

    def end(self) -> None:
        self._api.delete(f"{_SET}/small", {"propagationPolicy": "Background"})

    def is_running(self) -> bool:
        return len(self._running()) == self._spec["replicas"]

    def work(self) -> list[Callable[[], None]]:
        """Each goes on until `stopped` is set."""

        def repeated(step: Callable[[], None]) -> Callable[[], None]:
            def run() -> None:
                while not self.stopped.wait(0.2):
                    with contextlib.suppress(click.ClickException, kube.ApiError):
                        step()

            return run

        return list(map(repeated, (self._resize, self._resize, self._drain, self._defragment)))

    def _running(self) -> list[checker.Pod]:
        small = (pod for pod in self._load.pods() if pod["metadata"]["labels"].get("set") == "small")
        return [pod for pod in small if pod["status"].get("phase") == "Running"]

    def _resize(self) -> None:
        """Only on a few cards, as a resized pod is never moved."""
        on_those = [
            pod
            for pod in self._running()
            if any(f'"{uuid}"' in pod["metadata"]["annotations"][names.PLACEMENT] for uuid in self._resized)
        ]
        if not on_those:
            return
        metadata, mib = (
            self._rng.choice(on_those)["metadata"],
            self._rng.randint(1, self._card_mib // self._rng.choice((1, 4))),
        )
        pod = self._api.read(f"{scale.PODS}/{metadata['name']}", objects.Pod)
        with self._load.lock:
            self._checker.sizes_asked[pod.metadata.uid].add(mib)
        resize.resize(self._api, pod, None, mib, _WAIT_SECONDS)
        self.done["grown" if mib > self._card_mib // 4 else "shrunk"] += 1

    def _drain(self) -> None:
        node = self._rng.choice(list(self._cards))
        card = self._rng.choice(cordons.cards_of(self._api, node))
        cordons.cordon(self._api, names.NAMESPACE, card.uuid, dry_run=False)
        try:
            self.done["drained"] += len(
                list(drain.drain(self._api, node, [card], force=True, seconds=_WAIT_SECONDS))
            )
        finally:
            cordons.uncordon(self._api, names.NAMESPACE, card.uuid, dry_run=False)

    def _defragment(self) -> None:
        if not self._load.waiting():
            pod = load.template(self._card_mib)
            pod["metadata"]["name"] = f"whole-{next(self._serial)}"
            self._load.create(pod)
        outcomes = defrag.ask(self._api, names.NAMESPACE, defrag_requests.Request())
        self.done["moved"] += sum(len(outcome.moves) for outcome in outcomes)
