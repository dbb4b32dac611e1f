"""Says where a pod stands in its queue, and what keeps it from evicting others."""

from collections.abc import Iterator, Mapping

from extender import public as extender
from gpuslice.text import spelling

_NAMED = 3


def amounts(bound: Mapping[str, float]) -> str:
    return " and ".join(extender.show_amount(field, amount) for field, amount in bound.items())


def lines(standing: extender.Standing, uid: str) -> Iterator[str]:
    if status := standing.queue:
        fields = {"cards", *status.guarantee, *(limit := extender.bound_of(status.queue.limit))}
        used = {field: amount for field, amount in status.used._asdict().items() if field in fields}
        yield (
            f"queue {status.queue.name!r} holds {amounts(used)}; "
            + (f"its guarantee is {amounts(status.guarantee)}" if status.guarantee else "it has no guarantee")
            + f", and its limit is {amounts(limit)}" * bool(limit)
        )
        yield "the pod is within the guarantee" if standing.guaranteed else "the pod would have to borrow"
    if ahead := standing.ahead:
        yield f"it is number {len(ahead) + 1} in line for freed room, after {spelling.listing(ahead, _NAMED)}"
    elif status:
        yield "it is first in line for freed room"
    if kept := standing.kept:
        whom = "it, as it" if uid in kept.members else f"{kept.name}, which"
        yield f"room on {spelling.listing(list(kept.cards), _NAMED)} is kept for {whom} has waited long"
    for budget in standing.budgets:
        yield f"it could evict other pods, but {budget.obstacle}"
    if standing.too_young:
        yield "it will evict other pods once they have run for their queue's minRuntime"
    if standing.unjudged:
        yield (
            "it evicts nobody on a node that lacks its CPU or memory, as gpuslice cannot tell whether its "
            "host port, ephemeral volume, ResourceClaim, required spread or pod affinity allows that node"
        )
