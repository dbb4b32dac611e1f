"""Chooses the pods to evict so that one of higher priority fits. It works on a fork, and needs no lock."""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from extender.allocator import snapshots
from extender.cache import reservations
from extender.framework import node_info, pod_info, pod_requests
from extender.preemption import disruption_budgets
from gpuslice.api import objects
from policies.api import policy_set

_SUBSETS_PER_NODE = 700
_NODES_AT_ONCE = 256
_NODES_COMPARED = 12


class Candidate(NamedTuple):
    """A node on which pods might be evicted."""

    name: str
    node: node_info.Node
    tenants: Mapping[str, pod_info.Claim]  # its pods, by UID
    candidates: Sequence[str]  # the pods that may be evicted
    leaving: Sequence[str]  # pods that are ending anyway, kube-scheduler's own victims, and `nominated`
    nominated: Collection[str] = ()  # waiting pods of lower priority, which would only lose their reservation

    def priorities(self, uids: Iterable[str]) -> list[int]:
        return [self.tenants[uid].priority for uid in uids]

    def up_to(self, priority: int) -> "Candidate":
        return self._replace(
            candidates=[uid for uid in self.candidates if self.tenants[uid].priority <= priority]
        )


class Plan(NamedTuple):
    choice: pod_info.Choice
    victims: dict[str, pod_info.Claim]
    leaving: dict[str, pod_info.Claim]


def candidates(
    snapshot: snapshots.Snapshot,
    pod: objects.Pod,
    victims_by_node: Mapping[str, Sequence[str]],
    reserved: Mapping[str, reservations.Kind],
) -> Iterator[Candidate]:
    for name, node in sorted(snapshot.ledger.nodes.items()):
        pods = snapshot.ledger.pods_on(name)
        lower = [
            uid
            for uid, claim in pods.items()
            if claim.cards
            and claim.priority < pod.spec.priority
            and reserved.get(uid) is not reservations.Kind.ASSUMED
            and not claim.lingering
        ]
        nominated = [uid for uid in lower if reserved.get(uid) is reservations.Kind.NOMINATED]
        leaving = [uid for uid in victims_by_node[name] if uid in pods]
        leaving += [uid for uid in lower if pods[uid].ending or uid in nominated]
        yield Candidate(name, node, pods, [uid for uid in lower if uid not in leaving], leaving, nominated)


def choose(
    demand: pod_requests.Demand,
    scenes: Iterable[Candidate],
    policies: policy_set.PolicySet,
    disruption: Sequence[disruption_budgets.Budget],
) -> Plan | None:
    """The plan whose highest victim is lowest; of those, the one with the fewest, then the lowest in sum."""
    search = _Search(snapshots.Snapshot(lambda: policies), demand.for_feasibility(), disruption)
    nodes = [search.without_protected(node) for node in scenes]
    # Where the pods are few and large, few need to go.
    nodes.sort(key=lambda node: len(node.tenants) / max(len(node.node.cards), 1))
    if plan := search.best_plan([node._replace(candidates=[]) for node in nodes]):
        return plan
    for priority in sorted({priority for node in nodes for priority in node.priorities(node.candidates)}):
        affected = [node.up_to(priority) for node in nodes if priority in node.priorities(node.candidates)]
        if plan := search.best_plan(affected):
            return plan
    return None


class _Search:
    """Asks the snapshot whether the demand would fit with some pods gone."""

    def __init__(
        self,
        snapshot: snapshots.Snapshot,
        demand: pod_requests.Demand,
        budgets: Sequence[disruption_budgets.Budget],
    ) -> None:
        self._snapshot, self._demand, self._budgets = snapshot, demand, budgets

    def without_protected(self, node: Candidate) -> Candidate:
        return node._replace(candidates=[uid for uid in node.candidates if self._allowed(node, [uid])])

    def best_plan(self, nodes: Sequence[Candidate]) -> Plan | None:
        found = ((node, uids) for node in self._promising(nodes) if (uids := self._fewest(node)) is not None)
        if not (options := list(itertools.islice(found, _NODES_COMPARED))):
            return None
        node, uids = min(options, key=lambda option: (len(option[1]), sum(option[0].priorities(option[1]))))
        emptied = self._snapshot.fork([node.name]).remove(*uids, *node.leaving)
        victims, leaving = ({uid: node.tenants[uid] for uid in group} for group in (uids, node.leaving))
        choice = emptied.choose_cards(self._demand, node.name)
        return Plan(choice, victims, leaving) if choice else None

    def _promising(self, nodes: Sequence[Candidate]) -> Iterator[Candidate]:
        """The nodes where it would fit with every pod gone that may be evicted."""
        for start in range(0, len(nodes), _NODES_AT_ONCE):
            batch = nodes[start : start + _NODES_AT_ONCE]
            for node in batch:  # only now, since the search rarely gets to every node
                self._snapshot.ledger.replace_node(node.name, node.node, node.tenants)
            yield from itertools.compress(batch, self._fits([(node, node.candidates) for node in batch]))

    def _fewest(self, node: Candidate) -> Sequence[str] | None:
        left = _SUBSETS_PER_NODE
        for size in range(len(node.candidates) + 1):
            every = (uids for group in self._groups(node) for uids in itertools.combinations(group, size))
            subsets = list(itertools.islice(every, left + 1))
            left -= len(subsets)
            if left < 0:
                return self._by_reprieving(node)
            subsets = [uids for uids in subsets if self._allowed(node, uids)]
            if enough := list(itertools.compress(subsets, self._fits([(node, uids) for uids in subsets]))):
                return min(enough, key=lambda uids: sum(node.priorities(uids)))
        return None

    def _groups(self, node: Candidate) -> list[Sequence[str]]:
        """A pod that needs one card is helped only by evicting pods of one card."""
        if self._demand.max_cards > 1:
            return [node.candidates]
        by_card = collections.defaultdict(list)
        for uid in node.candidates:
            for uuid in node.tenants[uid].cards or ():
                by_card[uuid].append(uid)
        return list(by_card.values()) or [[]]

    def _by_reprieving(self, node: Candidate) -> Sequence[str] | None:
        """Where there are too many subsets: take all, then spare one by one, high and small first."""
        options = []
        for group in self._groups(node):
            going = list(group)
            if not self._fits([(node, going)])[0]:
                continue
            for uid in sorted(
                group, key=lambda uid: (-node.tenants[uid].priority, node.tenants[uid].memory_mib)
            ):
                rest = [other for other in going if other != uid]
                going = rest if self._fits([(node, rest)])[0] else going
            options += [going] if self._allowed(node, going) else []
        return min(options, key=len, default=None)

    def _allowed(self, node: Candidate, uids: Sequence[str]) -> bool:
        going = [node.tenants[uid] for uid in (*uids, *node.leaving) if uid not in node.nominated]
        return disruption_budgets.allow(self._budgets, [claim for claim in going if not claim.ending])

    def _fits(self, cases: Sequence[tuple[Candidate, Sequence[str]]]) -> list[bool]:
        gone = [(node.name, {*uids, *node.leaving}) for node, uids in cases]
        return self._snapshot.fits_without(self._demand, gone)
