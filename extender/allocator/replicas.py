"""Keeps the pods of one workload on different physical cards, so that one fault does not take them all."""

import msgspec

from extender.cache import ledgers
from extender.framework import pod_info, pod_requests
from gpuslice.api import records


def apart(
    demand: pod_requests.Demand, request: pod_requests.Request, ledger: ledgers.Ledger
) -> pod_requests.Demand:
    """A replica that is ending does not count, or a rollout would wait for its grace period."""
    metadata = request.pod.metadata
    if not (demand.parts and (workload := pod_info.workload_of(metadata))):
        return demand
    uuids = sorted(
        uuid
        for uid, claim in ledger.claims.items()
        if claim.workload == workload
        and claim.namespace == metadata.namespace
        and uid != metadata.uid
        and not claim.ending
        for uuid in _physical_cards(claim, ledger)
    )
    if not uuids:
        return demand
    if request.replicas == "apart":
        return msgspec.structs.replace(demand, no_replica=records.Selector(exclude_uuids=tuple(uuids)))
    return msgspec.structs.replace(demand, replica_cards=tuple(uuids))


def _physical_cards(claim: pod_info.Claim, ledger: ledgers.Ledger) -> set[str]:
    node = ledger.nodes.get(claim.node) if claim.parts else None
    parents = {card.uuid: card.uuids[-1] for card in (node.cards if node else ())}
    return {parents.get(uuid, uuid) for uuid in claim.cards or ()}
