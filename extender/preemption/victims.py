"""Chooses the pods to evict so that another fits on a node. It works on a fork, and needs no lock."""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from extender.allocator import snapshots
from extender.cache import reservations
from extender.framework import node_info, pod_info, pod_requests
from extender.preemption import disruption_budgets, eligibility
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
    rules: eligibility.Rules | None = None  # without them, priority alone counts

    def priorities(self, uids: Iterable[str]) -> list[int]:
        """That of a borrower is below all others."""
        return [self.rules.level(uid) or 0 if self.rules else self.tenants[uid].priority for uid in uids]

    def up_to(self, priority: int) -> "Candidate":
        lower = (its <= priority for its in self.priorities(self.candidates))
        return self._replace(candidates=list(itertools.compress(self.candidates, lower)))

    def with_gangs(self, uids: Iterable[str]) -> dict[str, pod_info.Claim]:
        """A gang goes whole, also from other nodes."""
        if not self.rules:
            return {uid: self.tenants[uid] for uid in uids}
        return {uid: self.rules.claims[uid] for uid in self.rules.with_gangs(uids)}

    def preference(self, uids: Sequence[str]) -> tuple[float, ...]:
        """Lower is better. The first is the number of victims."""
        return self.rules.preference(uids) if self.rules else (len(uids), sum(self.priorities(uids)))


class Plan(NamedTuple):
    choice: pod_info.Choice
    victims: dict[str, pod_info.Claim]
    leaving: dict[str, pod_info.Claim]


def candidates(
    snapshot: snapshots.Snapshot,
    pod: objects.Pod,
    victims_by_node: Mapping[str, Sequence[str]],
    reserved: Mapping[str, reservations.Kind],
    rules: eligibility.Rules | None = None,
) -> Iterator[Candidate]:
    rules = rules or eligibility.Rules(snapshot, pod, reserved)
    for name in sorted(snapshot.ledger.nodes.keys() & victims_by_node):
        node, pods = snapshot.ledger.nodes[name], snapshot.ledger.pods_on(name)
        lower = [uid for uid, claim in pods.items() if claim.cards and rules.level(uid) is not None]
        nominated = [uid for uid in lower if reserved.get(uid) is reservations.Kind.NOMINATED]
        leaving = [uid for uid in victims_by_node[name] if uid in pods]
        leaving += [uid for uid in lower if pods[uid].ending or uid in nominated]
        yield Candidate(
            name, node, pods, [uid for uid in lower if uid not in leaving], leaving, nominated, rules
        )


def choose(
    demand: pod_requests.Demand,
    scenes: Iterable[Candidate],
    policies: policy_set.PolicySet,
    disruption: Sequence[disruption_budgets.Budget],
    *,
    with_host: bool = False,  # kube-scheduler has not found CPU and memory on these nodes
) -> Plan | None:
    """The plan whose highest victim is lowest; of those, the one with the fewest, then the lowest in sum."""
    search = _Search(snapshots.Snapshot(lambda: policies), demand.for_feasibility(), disruption, with_host)
    nodes = [search.without_protected(node) for node in scenes]
    # Where the pods are few and large, few need to go.
    nodes.sort(
        key=lambda node: (
            _pods_per_card(node),
            min((node.preference([uid]) for uid in node.candidates), default=()),
        )
    )
    if plan := search.best_plan([node._replace(candidates=[]) for node in nodes]):
        return plan
    for priority in sorted({priority for node in nodes for priority in node.priorities(node.candidates)}):
        affected = [node.up_to(priority) for node in nodes if priority in node.priorities(node.candidates)]
        if plan := search.best_plan(affected):
            return plan
    return None


def allowed(
    rules: eligibility.Rules, uids: Iterable[str], budgets: Sequence[disruption_budgets.Budget]
) -> bool:
    """Whether the guarantees and the disruption budgets let these go, beside those that are taken."""
    going = rules.with_gangs((*uids, *rules.taken))
    running = [
        rules.claims[uid] for uid in going if rules.reserved.get(uid) is not reservations.Kind.NOMINATED
    ]
    return rules.keep_guarantees(
        uid for uid in going if not rules.claims[uid].ending
    ) and disruption_budgets.allow(budgets, [claim for claim in running if not claim.ending])


def _pods_per_card(node: Candidate) -> float:
    return len(node.with_gangs(uid for uid, claim in node.tenants.items() if claim.cards)) / max(
        len(node.node.cards), 1
    )


class _Search:
    """Asks the snapshot whether the demand would fit with some pods gone."""

    def __init__(
        self,
        snapshot: snapshots.Snapshot,
        demand: pod_requests.Demand,
        budgets: Sequence[disruption_budgets.Budget],
        with_host: bool,
    ) -> None:
        self._snapshot, self._demand, self._budgets, self._with_host = snapshot, demand, budgets, with_host

    def without_protected(self, node: Candidate) -> Candidate:
        return node._replace(candidates=[uid for uid in node.candidates if self._allowed(node, [uid])])

    def best_plan(self, nodes: Sequence[Candidate]) -> Plan | None:
        found = ((node, uids) for node in self._promising(nodes) if (uids := self._fewest(node)) is not None)
        if not (options := list(itertools.islice(found, _NODES_COMPARED))):
            return None
        node, uids = min(options, key=lambda option: option[0].preference(option[1]))
        victims, leaving = node.with_gangs(uids), {uid: node.tenants[uid] for uid in node.leaving}
        leaving |= node.with_gangs(node.nominated)
        emptied = self._snapshot.fork([node.name]).remove(*victims, *leaving)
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
        left, enough = _SUBSETS_PER_NODE, list[Sequence[str]]()
        for size in range(len(node.candidates) + 1):
            every = (uids for group in self._groups(node) for uids in itertools.combinations(group, size))
            subsets = list(itertools.islice(every, left + 1))
            left -= len(subsets)
            if left < 0:
                return min(enough, key=node.preference, default=None) or self._by_reprieving(node)
            subsets = [uids for uids in subsets if self._allowed(node, uids)]
            enough += itertools.compress(subsets, self._fits([(node, uids) for uids in subsets]))
            if any(len(node.with_gangs(uids)) <= size for uids in enough):  # a gang may be more than that
                break
        return min(enough, key=node.preference, default=None)

    def _groups(self, node: Candidate) -> list[Sequence[str]]:
        """A pod that needs one card, and has its CPU and memory, is helped only by the pods of one card."""
        free = self._snapshot.ledger.fleet().node(node.name).host
        if self._demand.max_cards > 1 or (self._with_host and any(map(int.__lt__, free, self._demand.host))):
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
        if node.rules:
            return allowed(node.rules, (*uids, *node.leaving), self._budgets)
        going = [node.tenants[uid] for uid in (*uids, *node.leaving) if uid not in node.nominated]
        return disruption_budgets.allow(self._budgets, [claim for claim in going if not claim.ending])

    def _fits(self, cases: Sequence[tuple[Candidate, Sequence[str]]]) -> list[bool]:
        gone = [(node.name, {*node.with_gangs(uids), *node.leaving}) for node, uids in cases]
        return self._snapshot.fits_without(self._demand, gone, with_host=self._with_host)
