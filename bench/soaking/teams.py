"""The soak's teams: three queues, whose ReplicaSets of single pods and of gangs come and go."""

import collections
import contextlib
import itertools
import random
import time

from bench.soaking import checker, faults, load
from gpuslice.api import names
from gpuslice.k8s import kube

GUARANTEES = {"team-a": 8, "team-b": 8, "team-c": 8}  # of the 36 cards of the stand-in nodes
FAULTS = (
    *(faults.BETWEEN_BINDINGS, "watch cut", "scheduler killed", "API overloaded"),
    *(faults.BETWEEN_BINDINGS, "watch expired", "extender killed", "apiserver paused"),
)
_HALVES = "team-c"  # only one team's pods share cards, so that every guarantee can always be met
_LIVE_SETS = 12
_TICK_SECONDS = 0.25


class Teams:
    def __init__(self, api: kube.Client, card_mib: int, seed: int) -> None:
        self.created: collections.Counter[str] = collections.Counter()  # pods, and gangs
        self._api, self._card_mib = api, card_mib
        self._rng, self._serial = random.Random(seed), itertools.count()
        self._live: list[tuple[str, str]] = []  # namespaces and names, the oldest first
        head = "apiVersion: gpuslice.io/v1\nkind: Queue\nminRuntime: 1s"
        data = {
            team: f"{head}\nname: {team}\nmatch: {{namespaces: [{team}]}}\nguarantee: {{cards: {cards}}}"
            for team, cards in GUARANTEES.items()
        }
        policies = {"metadata": {"name": "teams", "labels": {names.POLICY: "true"}}, "data": data}
        api.create(kube.namespaced(names.NAMESPACE, "configmaps"), policies)
        for team in GUARANTEES:
            api.create("/api/v1/namespaces", {"metadata": {"name": team}})

    def step(self) -> None:
        with contextlib.suppress(kube.ApiError):  # the API server is down
            if len(self._live) < _LIVE_SETS:
                team, size = self._rng.choice(list(GUARANTEES)), self._rng.randint(2, 6)
                self.add(team, size, gang=self._rng.random() < 0.7)
            else:
                self._remove(self._live[self._rng.randrange(_LIVE_SETS // 2)])
        time.sleep(_TICK_SECONDS)

    def add(self, team: str, size: int, *, gang: bool) -> None:
        name = f"set-{next(self._serial)}"
        template = load.template(self._card_mib // (2 if team == _HALVES else 1))
        template["metadata"]["labels"]["set"] = name
        template["metadata"]["annotations"] |= {checker.GANG_SIZE: str(size)} if gang else {}
        spec = {"replicas": size, "selector": {"matchLabels": {"set": name}}, "template": template}
        self._live.append((team, name))  # first, as a call without an answer may have landed
        self._api.create(_path(team), {"metadata": {"name": name}, "spec": spec})
        self.created.update(pods=size, gangs=gang)

    def remove(self, teams: tuple[str, ...] = tuple(GUARANTEES)) -> None:
        for found in [found for found in self._live if found[0] in teams]:
            self._remove(found)

    def _remove(self, found: tuple[str, str]) -> None:
        with kube.ignoring(404):
            self._api.delete(f"{_path(found[0])}/{found[1]}", {"propagationPolicy": "Background"})
        self._live.remove(found)


def _path(team: str) -> str:
    return f"/apis/apps/v1/namespaces/{team}/replicasets"
