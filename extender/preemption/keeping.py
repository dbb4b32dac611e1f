"""Chooses the cards to keep for a pod or gang that has waited long: those that are nearest to free."""

import functools
from collections.abc import Collection

import numpy as np

from extender.allocator import gang_placement, kept_room, snapshots
from extender.framework import node_arrays, pod_requests
from extender.preemption import planning, victims
from extender.score import strategies

_NODES_TRIED = 32


def choose(
    cluster: planning.Cluster,
    job: planning.Job,
    budgets: planning.Budgets,
    ahead: Collection[str],
    lasting: Collection[str] = (),
) -> kept_room.Kept | None:
    """None if it would not fit beside the `lasting` pods, or if its quota or limit is in the way."""
    rules = cluster.rules(job, recalls=True)
    yielding = [
        uid
        for uid, claim in rules.claims.items()
        if job.may_evict
        and claim.cards
        and rules.level(uid) is not None
        and victims.allowed(rules, [uid], budgets)
    ]
    base = cluster.snapshot.fork().remove(*yielding)
    base.kept = None
    # The strategy does not matter here, and this one needs no tables.
    members = [
        member._replace(request=member.request._replace(demand=member.request.demand.for_feasibility()))
        for member in job.members
    ]
    outcome = gang_placement.place_all(
        base, members, job.need, functools.partial(_clear, job.uids.union(lasting))
    )
    if not (outcome.choices and outcome.trial):
        return None
    cards: dict[str, set[str]] = {}
    for uid, choice in outcome.choices.items():
        cards.setdefault(choice.node, set()).update(outcome.trial.ledger.claims[uid].cards or ())
    return kept_room.Kept(
        job.name,
        job.uids,
        {node: tuple(sorted(uuids)) for node, uuids in sorted(cards.items())},
        job.pod.spec.priority,
        job.guaranteed,
        max(base.accounts.need(member.request.demand).cards for member in job.members),
        job.may_evict,
        frozenset(base.ledger.claims.keys() - outcome.trial.ledger.claims.keys()),
        frozenset(ahead),
    )


def _clear(
    staying: Collection[str],
    trial: snapshots.Snapshot,
    request: pod_requests.Request,
    rows: node_arrays.Indexes,
) -> bool:
    """Takes away the pods of the least used cards that would do."""
    demand, ledger = trial.within_quota(request).demand, trial.ledger
    fleet = ledger.fleet()
    view = fleet.view(rows)
    suitable = view.open & view.accepted_by(demand.selectors)
    suitable &= view.size_mib >= min(part.ask.memory_mib for part in demand.parts)
    load = np.where(suitable, strategies.card_fill(view, view.free), np.inf)
    by_node = np.sort(load, axis=0)[: demand.width].sum(axis=0)
    for index in np.argsort(by_node, kind="stable")[: _NODES_TRIED + len(staying)].tolist():
        if not np.isfinite(by_node[index]):
            break
        node = fleet.names[rows[index]]
        cards = fleet.node(node).cards
        uuids = [cards[n].card.uuid for n in np.argsort(load[: len(cards), index], kind="stable").tolist()]
        others = {uid: claim.cards or {} for uid, claim in ledger.pods_on(node).items() if uid not in staying}
        cases = [
            (node, [uid for uid, held in others.items() if not held.keys().isdisjoint(uuids[:count])])
            for count in range(demand.width, len(uuids) + 1)
        ]
        for (_, gone), fits in zip(cases, trial.fits_without(demand, cases, with_host=True), strict=True):
            if fits:
                trial.remove(*gone)
                return True
    return False
