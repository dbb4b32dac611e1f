"""Checks on the node, without trusting the extender, that no share of a card is handed out twice."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from agent.model import allocations
from agent.prepare import dialect_env
from gpuslice.api import names, objects, pod_allocations, records
from gpuslice.text import spelling, units

_NAMED_PODS = 5
_RECREATE = "create the pod again, and if this repeats, tell your administrator"

Holding = Mapping[str, pod_allocations.CardAmount]


def grant(
    pod: objects.Pod,
    container: str,
    *,
    cards: Sequence[records.Card],
    pods: Iterable[objects.Pod],
    entries: Iterable[allocations.Entry],
    left_out: Iterable[records.LeftOut] = (),
    positions: Mapping[str, int] | None = None,
) -> allocations.Grant:
    """The container's shares, if its whole pod fits beside those of `pods` that have been served.

    What was served counts as the kubelet recorded it, unless the extender has marked it as resized.
    """
    try:
        placement = pod_allocations.placement_of(pod)
    except records.RecordError as error:
        raise allocations.Refusal(f"{error}; {_RECREATE}") from error
    for name, shares in placement.containers.items():
        if len({share.uuid for share in shares}) < len(shares):
            raise allocations.Refusal(
                f"the placement gives {spelling.quote(name)} one card twice; {_RECREATE}"
            )

    given: dict[str, dict[str, tuple[records.Share, ...]]] = collections.defaultdict(dict)
    pods = list(pods)
    by_uid = {other.metadata.uid: other for other in pods}
    for entry in entries:
        if entry.rightful:
            given[entry.uid][entry.container] = allocations.resized(entry.grant, by_uid.get(entry.uid)).shares
    for other in pods:  # The kubelet forgets an attach pod when it ends, while its card may still be open.
        if other.in_use and (attached := allocations.placement(other)):
            given[other.metadata.uid] = attached.containers
        elif other.metadata.uid != pod.metadata.uid and (
            slotless := set(other.gpu_containers) - set(other.slot_containers)  # it has no record of those
        ):
            placed = allocations.placement(other)
            given[other.metadata.uid] |= {name: placed.containers[name] for name in slotless if placed}
    uid = pod.metadata.uid
    wanted = _holding(pod, {**placement.containers, **given[uid]})
    held = {share.uuid for shares in given[uid].values() for share in shares}
    for card in left_out:
        if card.uuid in wanted and card.uuid not in held and pod.status.phase != "Running":
            raise allocations.Refusal(
                f"card {card.uuid} is not offered, so create the pod again: {card.reason}"
            )
    others = {
        other.key: _holding(other, given[other.metadata.uid])
        for other in pods
        if other.metadata.uid in given and other.metadata.uid != uid and not other.released
    }
    check(wanted, others | _from_other_tools(cards), cards, placement.overcommit)
    shares = placement.containers[container]
    compatible = dialect_env.variables(
        pod.metadata.annotations.get(names.INTENT, ""), container, shares, cards, positions
    )
    return allocations.Grant(
        uid=uid, container=container, shares=shares, compatible=tuple(compatible.items())
    )


def check(
    wanted: Holding,
    others: Mapping[str, Holding],
    cards: Sequence[records.Card],
    overcommit: Mapping[str, records.Limit] | None = None,
) -> None:
    """Refuses unless each wanted card is here and has room beside `others`, which are by pod name."""
    memory_mib = {card.uuid: card.memory_mib for card in cards}
    for uuid, load in wanted.items():
        if uuid not in memory_mib:
            raise allocations.Refusal(
                f"card {spelling.quote(uuid)} is not on this node, which has "
                f"{', '.join(memory_mib) or 'none'}; {_RECREATE}"
            )
        on_card = {key: holding[uuid] for key, holding in others.items() if uuid in holding}
        used = pod_allocations.total(on_card.values())
        limit = (overcommit or {}).get(uuid) or records.Limit(memory_mib[uuid], pod_allocations.WHOLE_CORE)
        if used.memory_mib + load.memory_mib > limit.memory_mib or used.core + load.core > limit.core:
            named = f" ({', '.join(sorted(on_card)[:_NAMED_PODS])})" if on_card else ""
            raise allocations.Refusal(
                f"the pod needs {_amount(load)} of card {uuid}, which has {_amount(limit)}, but other "
                f"pods{named} already hold {_amount(used)}; {_RECREATE}"
            )


def _amount(amount: pod_allocations.CardAmount | records.Limit) -> str:
    return f"{units.format_mib(amount.memory_mib)} and {amount.core}% of compute"


def _holding(pod: objects.Pod, shares: Mapping[str, tuple[records.Share, ...]]) -> Holding:
    placement = records.Placement({name: shares.get(name, ()) for name in pod.gpu_containers})
    return pod_allocations.held(placement, pod_allocations.stages(pod.spec))


def _from_other_tools(cards: Sequence[records.Card]) -> dict[str, Holding]:
    found: dict[str, dict[str, pod_allocations.CardAmount]] = collections.defaultdict(dict)
    for card in cards:
        for share in card.others:
            load = pod_allocations.CardAmount(share.memory_mib, share.core, 1)
            found[f"{share.pod}/{share.container}"][card.uuid] = load
    return dict(found)
