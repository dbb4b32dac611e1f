"""A policy's quota: the most that a namespace may be granted at one time."""

import msgspec

from extender.cache import ledgers
from extender.framework import pod_info, pod_requests
from gpuslice.api import attachments, pod_allocations, records
from gpuslice.text import units
from policies.api import limits, schema


def within(
    demand: pod_requests.Demand,
    namespace: str,
    policy: schema.PlacementPolicy,
    ledger: ledgers.Ledger,
    uid: str | None = None,
) -> pod_requests.Demand:
    """Rules out the cards on which a percent of memory would come to more than the quota has left.

    What the pod of this `uid` holds already does not count against it.
    """
    if not demand.parts or (policy.quota.memory is None and policy.quota.core is None):
        return demand
    sizes = sorted(filter(None, ledger.fleet().sizes)) or [0]
    stages = demand.asks_by_stage

    def need(card_mib: int, part: float = 1) -> pod_allocations.CardAmount:
        memory = max(pod_requests.memory_on(asks, card_mib) for asks in stages)
        core = max(sum(pod_info.core_of_card(ask.core, part) for ask in asks) for asks in stages)
        return pod_allocations.CardAmount(memory, core)

    used, fleet = ledger.granted(namespace, uid), ledger.fleet()
    instances = [kind for kind in fleet.kinds if fleet.parts[kind.part] and demand.may_use(kind)]
    _check(need(sizes[0], min((kind.part for kind in instances), default=1)), used, namespace, policy)
    if (
        instances
        and policy.quota.core is not None
        and need(0).core > (left := max(policy.quota.core - used.core, 0))
    ):
        models = sorted({kind.model for kind in instances if need(0, kind.part).core <= left})
        demand = msgspec.structs.replace(demand, within_core_quota=records.Selector(models=tuple(models)))
    if policy.quota.memory is None:
        return demand
    left = policy.quota.memory - used.memory_mib
    largest = max(size for size in sizes if need(size).memory_mib <= left)
    if largest == sizes[-1]:
        return demand
    return msgspec.structs.replace(demand, parts=tuple(part.capped(largest) for part in demand.parts))


def check(claim: pod_info.Claim, policy: schema.PlacementPolicy, ledger: ledgers.Ledger) -> None:
    """Checks the cards that were chosen, whose amounts are now exact."""
    if claim.cards:
        _check(claim.counted, ledger.granted(claim.namespace), claim.namespace, policy)
    if claim.attachment:
        _check_attached(claim, claim.attachment, policy, ledger)


def _check_attached(
    claim: pod_info.Claim, target: records.Attachment, policy: schema.PlacementPolicy, ledger: ledgers.Ledger
) -> None:
    """A limit is for one container, however many attach pods it has."""
    shares = list(target.own)
    for pod in (claim, *ledger.pods_on(claim.node).values()):
        if (to := pod.attachment) and (to.uid, to.container) == (target.uid, target.container):
            shares += [
                records.Share(uuid, load.memory_mib, load.core) for uuid, load in (pod.cards or {}).items()
            ]
    asks = [records.Ask(share.memory_mib, core=share.core) for share in attachments.summed(shares)]
    if problem := limits.excess(asks, policy):
        raise pod_requests.Unplaceable(f"with what it has already, container {target.container!r} {problem}")


def _check(
    need: pod_allocations.CardAmount,
    used: pod_allocations.CardAmount,
    namespace: str,
    policy: schema.PlacementPolicy,
) -> None:
    for what, wanted, taken, quota, show in (
        ("memory", need.memory_mib, used.memory_mib, policy.quota.memory, units.format_mib),
        ("core", need.core, used.core, policy.quota.core, "{}%".format),
    ):
        if quota is not None and wanted and taken + wanted > quota:
            needs = f"the pod needs {show(wanted)} of " + (
                "memory" if what == "memory" else "a card's compute"
            )
            but = f"namespace {namespace} holds {show(taken)} of its {show(quota)}"
            alone = "; the pod alone is over the quota, so ask for less" * (wanted > quota)
            raise pod_requests.OverQuota(
                f"over the quota of policy {policy.name!r}: {needs}, and {but}{alone}", what
            )
