"""Chooses the pods to evict so that a more important one fits. It works on a copy, and needs no lock."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from extender.allocator import allocate
from extender.cache import nominations
from extender.framework import node_arrays, node_info, pod_info, pod_requests
from extender.preemption import disruption_budgets
from extender.score import forecasts
from policies.api import policy_set

_SUBSETS_PER_NODE = 700
_NODES_AT_ONCE = 256
_NODES_COMPARED = 12


class Scene(NamedTuple):
    """One node as it stands."""

    name: str
    node: node_info.Node
    tenants: Mapping[str, pod_info.Claim]
    candidates: Sequence[str]  # the UIDs that may be evicted
    leaving: Sequence[str]  # those ending anyway, the scheduler's own victims, and lower nominations


class Plan(NamedTuple):
    choice: allocate.Choice
    victims: dict[str, pod_info.Claim]
    leaving: dict[str, pod_info.Claim]


def choose(
    demand: pod_requests.Demand,
    scenes: Iterable[Scene],
    policies: policy_set.PolicySet,
    disruption: Sequence[disruption_budgets.Budget],
) -> Plan | None:
    """The plan whose highest victim is lowest; of those, the one with the fewest, then the lowest in sum."""
    trial = _Trial(demand, policies, disruption)
    scenes = [trial.without_protected(scene) for scene in scenes]
    levels = {scene.tenants[uid].priority for scene in scenes for uid in scene.candidates}
    for level in (None, *sorted(levels)):
        narrowed = [
            scene._replace(candidates=[] if level is None else _up_to(level, scene))
            for scene in scenes
            if level is None or level in _priorities(scene, scene.candidates)
        ]
        # Where the tenants are few and large, few need to go.
        narrowed.sort(key=lambda scene: len(scene.tenants) / max(len(scene.node.cards), 1))
        found = ((scene, trial.fewest(scene)) for scene in trial.hopeful(narrowed))
        options = list(
            itertools.islice(((scene, uids) for scene, uids in found if uids is not None), _NODES_COMPARED)
        )
        if options:
            scene, uids = min(options, key=lambda option: (len(option[1]), sum(_priorities(*option))))
            return trial.plan(scene, uids)
    return None


def _priorities(scene: Scene, uids: Iterable[str]) -> list[int]:
    return [scene.tenants[uid].priority for uid in uids]


def _up_to(level: int, scene: Scene) -> list[str]:
    return [uid for uid in scene.candidates if scene.tenants[uid].priority <= level]


class _Trial:
    """Asks the real fit what would happen with some tenants gone."""

    def __init__(
        self,
        demand: pod_requests.Demand,
        policies: policy_set.PolicySet,
        disruption: Sequence[disruption_budgets.Budget],
    ) -> None:
        self._demand = msgspec.structs.replace(demand, strategy="binpack")
        self._policies = policies
        self._disruption = disruption
        self._fleet = node_arrays.Fleet()
        self._placer = allocate.Placer(self._fleet, forecasts.Forecast())

    def without_protected(self, scene: Scene) -> Scene:
        return scene._replace(candidates=[uid for uid in scene.candidates if self._affordable(scene, [uid])])

    def hopeful(self, scenes: Sequence[Scene]) -> Iterator[Scene]:
        """The nodes that would fit with all their candidates gone."""
        for start in range(0, len(scenes), _NODES_AT_ONCE):
            some = scenes[start : start + _NODES_AT_ONCE]
            yield from itertools.compress(some, self._fits([(scene, scene.candidates) for scene in some]))

    def fewest(self, scene: Scene) -> Sequence[str] | None:
        left = _SUBSETS_PER_NODE
        for size in range(len(scene.candidates) + 1):
            subsets = list(itertools.islice(self._subsets(scene, size), left + 1))
            left -= len(subsets)
            if left < 0:
                return self._by_sparing(scene)
            subsets = [each for each in subsets if self._affordable(scene, each)]
            if enough := list(itertools.compress(subsets, self._fits([(scene, each) for each in subsets]))):
                return min(enough, key=lambda each: sum(_priorities(scene, each)))
        return None

    def plan(self, scene: Scene, uids: Sequence[str]) -> Plan:
        self._fits([(scene, uids)])
        choice = self._placer.choice(self._demand, int(self._fleet.rows(["0"])[0]))._replace(node=scene.name)
        return Plan(choice, *({uid: scene.tenants[uid] for uid in each} for each in (uids, scene.leaving)))

    def _groups(self, scene: Scene) -> list[Sequence[str]]:
        """A pod that needs one card is helped only by the tenants of one card."""
        if self._demand.max_cards > 1:
            return [scene.candidates]
        by_card = collections.defaultdict(list)
        for uid in scene.candidates:
            for uuid in scene.tenants[uid].cards or ():
                by_card[uuid].append(uid)
        return list(by_card.values()) or [[]]

    def _subsets(self, scene: Scene, size: int) -> Iterator[Sequence[str]]:
        return itertools.chain.from_iterable(
            itertools.combinations(each, size) for each in self._groups(scene)
        )

    def _by_sparing(self, scene: Scene) -> Sequence[str] | None:
        """Where there are too many subsets: take all, then spare one by one, high and small first."""

        def worth(uid: str) -> tuple[int, int]:
            claim = scene.tenants[uid]
            return -claim.priority, sum(load.memory_mib for load in (claim.cards or {}).values())

        options = []
        for group in self._groups(scene):
            going = list(group)
            if not self._fits([(scene, going)])[0]:
                continue
            for uid in sorted(group, key=worth):
                rest = [other for other in going if other != uid]
                going = rest if self._fits([(scene, rest)])[0] else going
            options += [going] if self._affordable(scene, going) else []
        return min(options, key=len, default=None)

    def _affordable(self, scene: Scene, uids: Sequence[str]) -> bool:
        going = [scene.tenants[uid] for uid in (*uids, *scene.leaving) if not nominations.is_key(uid)]
        return disruption_budgets.allow(self._disruption, [claim for claim in going if not claim.ending])

    def _fits(self, cases: Sequence[tuple[Scene, Sequence[str]]]) -> list[bool]:
        """Each case becomes a node of a scratch fleet, so that one pass judges them all."""
        for number, (scene, going) in enumerate(cases):
            gone = {*going, *scene.leaving}
            staying = (claim for uid, claim in scene.tenants.items() if uid not in gone)
            self._fleet.put(str(number), node_info.count(scene.node, staying, self._policies))
        rows = self._fleet.rows([str(number) for number in range(len(cases))])
        fits: list[bool] = np.isfinite(self._placer.costs(self._demand, rows)).tolist()
        return fits
