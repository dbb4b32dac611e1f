"""Finds the fewest pods to move so that a waiting pod or gang fits. Each of them must have a new place."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from extender.allocator import gang_placement, greedy, snapshots
from extender.framework import node_arrays, pod_info, pod_requests
from extender.preemption import disruption_budgets, planning, victims
from gpuslice.api import pod_allocations

MOST_MOVES = 4  # for one waiting pod

_SUBSETS_PER_CARD = 300
_OPTIONS_PER_CARD, _OPTIONS_PER_NODE = 4, 8
_OPTIONS_TRIED = 64

# From a pod's UID, the pod that its controller would make next. None if that is not known.
Replacement = Callable[[str], gang_placement.Member | None]
_Pods = tuple[str, ...]  # UIDs


class Move(NamedTuple):
    uid: str
    claim: pod_info.Claim
    replacement: gang_placement.Member
    choice: pod_info.Choice


class Plan(NamedTuple):
    preemption: planning.Preemption
    moves: list[Move]
    after: snapshots.Snapshot


def plan(
    cluster: planning.Cluster,
    job: planning.Job,
    replacement: Replacement,
    budgets: planning.Budgets,
    moved: Sequence[pod_info.Claim] = (),
) -> Plan | None:
    """It has no moves if the job fits once the ending pods have gone. `moved` count against the budgets."""
    search = _Search(cluster, job, replacement, budgets, moved)
    outcome = gang_placement.place_all(cluster.snapshot, job.members, job.need, search.clear)
    if not (outcome.choices and outcome.trial):
        return None
    moves = search.moves(outcome.trial)
    going = {move.uid: move.claim for move in moves}
    plans = [
        (member.request.pod, victims.Plan(choice, going, cluster.leaving({choice.node}, member.request)))
        for member in job.members
        if (choice := outcome.choices.get(member.uid))
    ]
    return Plan(planning.Preemption(job, plans, going, {}), moves, outcome.trial)


def blocking_budgets(
    cluster: planning.Cluster,
    job: planning.Job,
    replacement: Replacement,
    budgets: planning.Budgets,
    moved: Sequence[pod_info.Claim] = (),
) -> planning.Budgets:
    """For a job that has no plan: those without which it would have one."""
    found = plan(cluster, job, replacement, ()) if budgets else None
    going = [move.claim for move in found.moves] if found else []
    relevant = [budget for budget in budgets if any(map(budget.covers, going))]
    return disruption_budgets.blocking(relevant, [*moved, *going])


class _Search:
    def __init__(
        self,
        cluster: planning.Cluster,
        job: planning.Job,
        replacement: Replacement,
        budgets: planning.Budgets,
        moved: Sequence[pod_info.Claim],
    ) -> None:
        self._replacement, self._budgets, self._moved = replacement, budgets, moved
        claims, priority = cluster.snapshot.ledger.claims, job.pod.spec.priority
        targets = {claim.attachment.uid for claim in claims.values() if claim.attachment}
        self._movable = {
            uid: claim
            for uid, claim in claims.items()
            if claim.movable
            and claim.priority <= priority
            and uid not in cluster.reserved
            and uid not in targets
        }
        self._found: dict[str, Move] = {}  # the last place that was found for each

    def moves(self, trial: snapshots.Snapshot) -> list[Move]:
        return [move for uid, move in self._found.items() if uid not in trial.ledger.claims]

    def clear(
        self, trial: snapshots.Snapshot, request: pod_requests.Request, rows: node_arrays.Indexes
    ) -> bool:
        demand, ledger = trial.within_quota(request).demand, trial.ledger
        taken = [*self._moved, *(move.claim for move in self.moves(trial))]
        has_place = _place_finder(ledger.fleet())

        def allowed(uids: _Pods) -> bool:
            claims = [self._movable[uid] for uid in uids]
            relevant = [budget for budget in self._budgets if any(map(budget.covers, claims))]
            return disruption_budgets.allow(relevant, [*taken, *claims])

        options, view = [], ledger.fleet().view(rows)
        shortages = _shortages(view, demand)
        for column, row in enumerate(rows.tolist()):
            name, node = ledger.fleet().names[row], ledger.fleet().nodes[row]
            pods = {
                uid: claim
                for uid, claim in ledger.pods_on(name).items()
                if uid in self._movable and has_place(claim) and allowed((uid,))
            }
            for counts, short in shortages if pods else ():
                for uids in _for_cards(pods, node, short[:, :, column], counts):
                    if (enough := _with_host(uids, pods, node.host, demand.host)) and allowed(enough):
                        options.append(
                            (len(enough), sum(pods[uid].memory_mib for uid in enough), row, enough)
                        )
        best_first = sorted(set(options))[:_OPTIONS_TRIED]
        return any(self._move(trial, request, row, uids) for *_, row, uids in best_first)

    def _move(self, trial: snapshots.Snapshot, request: pod_requests.Request, row: int, uids: _Pods) -> bool:
        """Puts replacements in the pods' stead, or leaves the trial as it was."""
        booked, claims = [request.pod.metadata.uid], self._movable
        trial.remove(*uids)
        fits = bool(_place(trial, request, np.array([row])))
        for uid in sorted(uids, key=lambda uid: -claims[uid].memory_mib):
            member = self._replacement(uid) if fits else None
            if not (member and (choice := _place(trial, member.request, member.rows))):
                trial.remove(*booked)
                for back in uids:
                    trial.ledger.book(back, claims[back])
                return False
            booked.append(member.uid)
            self._found[uid] = Move(uid, claims[uid], member, choice)
        trial.remove(booked[0])
        return True


def _place(
    trial: snapshots.Snapshot, request: pod_requests.Request, rows: node_arrays.Indexes
) -> pod_info.Choice | None:
    try:
        return trial.place_among(request, rows)
    except pod_requests.Unplaceable:
        return None


def _place_finder(fleet: node_arrays.Fleet) -> Callable[[pod_info.Claim], bool]:
    """A glance at whether another card could take a pod, which in a full cluster ends the search."""
    view = fleet.view(np.arange(len(fleet.nodes)))
    free, sizes = view.free[:, view.open], view.size_mib[view.open]
    by_uuid = {state.card.uuid: state for node in fleet.nodes for state in node.cards}

    @functools.cache
    def cards_with_room(memory_mib: int, core: int, size_mib: int) -> int:
        needed = memory_mib * np.minimum(sizes / max(size_mib, 1), 1) - 1  # it may have asked for a percent
        memory, compute, containers = free
        return int(((memory >= needed) & (compute >= core) & (containers > 0)).sum())

    def has_place(claim: pod_info.Claim) -> bool:
        return all(
            uuid in by_uuid and cards_with_room(*load[:2], by_uuid[uuid].size_mib)
            for uuid, load in (claim.cards or {}).items()
        )

    return has_place


def _shortages(view: node_arrays.View, demand: pod_requests.Demand) -> list[tuple[range, node_arrays.Floats]]:
    """The numbers of cards to clear, with what each card lacks: for the largest share, and for all on one."""
    ask = demand.parts[0].ask
    suitable = view.open & view.accepted_by([*demand.selectors, *demand.narrowing, ask.select])
    suitable &= view.size_mib >= ask.memory_mib
    amounts = [(range(demand.width, demand.max_cards + 1), greedy.amount_of(view, ask))]
    if len(demand.running_asks) > demand.width:
        together = np.sum([greedy.amount_of(view, its) for its in demand.running_asks], axis=0)
        amounts.append((range(demand.width, demand.width + 1), together / demand.width))
    return [(counts, np.where(suitable, amount - view.free, np.inf)) for counts, amount in amounts]


def _for_cards(
    pods: Mapping[str, pod_info.Claim], node: node_arrays.NodeState, short: node_arrays.Floats, counts: range
) -> Iterator[_Pods]:
    """Sets of pods without which enough of the node's cards would have room."""
    by_card = [
        found
        for state, lacking in zip(node.cards, short.T.tolist(), strict=False)
        if (found := _for_card(pods, state, lacking))
    ]
    by_card.sort(key=lambda found: len(found[0]))
    for count in counts:
        if count == 1:
            yield from itertools.chain.from_iterable(by_card)
            continue
        for cards in itertools.islice(itertools.combinations(by_card, count), _OPTIONS_PER_NODE):
            yield tuple(sorted({uid for found in cards for uid in found[0]}))


def _for_card(
    pods: Mapping[str, pod_info.Claim], state: node_arrays.CardState, lacking: Sequence[float]
) -> list[_Pods]:
    """The fewest first, and then the smallest."""
    if max(lacking) <= 0:
        return [()]
    loads = {
        uid: _as_counted(claim.cards[state.card.uuid], state)
        for uid, claim in pods.items()
        if claim.cards and state.card.uuid in claim.cards
    }

    def is_enough(uids: Sequence[str]) -> bool:
        freed = pod_allocations.total(loads[uid] for uid in uids)
        return all(amount >= least for amount, least in zip(freed, lacking, strict=True))

    largest_first, found = sorted(loads, key=loads.__getitem__, reverse=True), list[_Pods]()
    for size in range(1, MOST_MOVES + 1) if is_enough(largest_first) else ():
        subsets = itertools.islice(itertools.combinations(largest_first, size), _SUBSETS_PER_CARD)
        new = [uids for uids in subsets if is_enough(uids) and not any(set(its) < set(uids) for its in found)]
        found += sorted(new, key=lambda uids: sum(loads[uid].memory_mib for uid in uids))
        if len(found) >= _OPTIONS_PER_CARD:
            break
    return [tuple(sorted(uids)) for uids in found[:_OPTIONS_PER_CARD]]


def _as_counted(load: pod_allocations.CardAmount, state: node_arrays.CardState) -> pod_allocations.CardAmount:
    """A whole card counts as all that may be granted of it."""
    whole = pod_requests.takes_whole_card(load.memory_mib, load.core, state.size_mib)
    return state.limit if whole else load


def _with_host(
    uids: _Pods,
    pods: Mapping[str, pod_info.Claim],
    free: pod_allocations.HostAmount,
    needed: pod_allocations.HostAmount,
) -> _Pods:
    """With more pods, until the node has the CPU and memory too. Empty if that takes too many."""
    going = list(uids)
    for index, least in enumerate(needed):
        rest = sorted(pods.keys() - going, key=lambda uid: (pods[uid].host[index], uid))
        while free[index] + sum(pods[uid].host[index] for uid in going) < least:
            if not rest:
                return ()
            going.append(rest.pop())
    return tuple(sorted(going)) if len(going) <= MOST_MOVES else ()
