"""What a remedy is, and how the least amount that helps is found."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from cli.diagnose import cases
from gpuslice.api import records


class Change(records.Value, frozen=True):
    text: str
    patch: dict[str, Any] | None = None  # a strategic merge patch for the pod's manifest
    command: str = ""
    policy: dict[str, Any] | None = None  # the kind and name of a policy, and the fields to set
    checked: bool = True  # whether the extender's code has confirmed that it helps


class Remedy(NamedTuple):
    kind: str  # a plan has at most one of each
    cost: float  # how much it asks of people; about 1 for the most that one change can
    change: Change
    after: cases.Case | None  # None if what follows cannot be told


def cost_of_cuts(parts_kept: Sequence[float]) -> float:
    """Few programs run on under a quarter of what they asked for, so such a cut comes last."""
    deepest = min(parts_kept)
    return 1 - deepest + 0.05 * len(parts_kept) + (deepest < 0.25)


def nearest(
    now: int, farthest: int, at: Callable[[int], cases.Case | None], codes: Collection[str]
) -> int | None:
    """The amount nearest to `now` at which the pod fits or, failing that, meets none of these obstacles."""

    def fits(case: cases.Case) -> bool:
        return case.obstacle is None

    def gets_past(case: cases.Case) -> bool:
        return case.obstacle is None or case.obstacle.code not in codes

    for helps in (fits, gets_past):
        bad, good = now, farthest
        if not ((case := at(good)) and helps(case)):
            continue
        while abs(good - bad) > 1:
            middle = (good + bad) // 2
            bad, good = (bad, middle) if (case := at(middle)) and helps(case) else (middle, good)
        return good
    return None
