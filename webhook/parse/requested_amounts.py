"""Splits the amounts that a container requests over its cards.

Every kind of request is first read into `Totals`, so the rules for splitting exist once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuslice.api import records
from gpuslice.text import units
from webhook.model import refusals

WHOLE_CARD = 100


class Totals(NamedTuple):
    """For all cards together. Zero means not given. At most one of the two kinds of memory is given."""

    memory_mib: int = 0
    memory_percent: int = 0
    core: int = 0
    cards: int = 0


def to_asks(totals: Totals) -> tuple[records.Ask, ...]:
    """What to request of each card. The parts of every amount add up to exactly that amount."""
    totals = with_implied_amounts(totals)
    weights = _weights(totals)
    memory = totals.memory_mib or totals.memory_percent
    if memory < len(weights):
        amount, least = (units.format_mib(memory), "Mi") if totals.memory_mib else (f"{memory}%", "%")
        raise refusals.Refusal(
            f"{amount} of memory cannot be split over {len(weights)} cards; "
            f"the amount is for all cards together, so request at least {len(weights)}{least}, or fewer cards"
        )
    cores = _split_percent(totals.core, weights, evenly=bool(totals.cards))
    if totals.memory_mib:
        mibs = _none_empty(apportion(memory, weights))
        return tuple(records.Ask(memory_mib=mib, core=core) for mib, core in zip(mibs, cores, strict=True))
    percents = _none_empty(_split_percent(memory, weights, evenly=bool(totals.cards)))
    return tuple(
        records.Ask(memory_percent=percent, core=core) for percent, core in zip(percents, cores, strict=True)
    )


def apportion(amount: int, weights: Sequence[int]) -> list[int]:
    """Whole parts in proportion to the weights. What is left over goes to those that rounding cut most."""
    whole = sum(weights)
    parts = [amount * weight // whole for weight in weights]
    most_cut_first = sorted(range(len(weights)), key=lambda index: -(amount * weights[index] % whole))
    for index in most_cut_first[: amount - sum(parts)]:
        parts[index] += 1
    return parts


def with_implied_amounts(totals: Totals) -> Totals:
    if totals.memory_mib or totals.memory_percent:
        return totals
    percent = totals.core or totals.cards * WHOLE_CARD
    return totals._replace(memory_percent=percent, core=percent)


def _weights(totals: Totals) -> list[int]:
    """How much of the request falls on each card."""
    percent = max(totals.core, totals.memory_percent)
    if not totals.cards:
        return _whole_cards_first(percent) or [WHOLE_CARD]
    if percent > totals.cards * WHOLE_CARD:
        raise refusals.Refusal(
            f"{percent}% does not fit on {totals.cards} card{'s' * (totals.cards > 1)}; request "
            f"{len(_whole_cards_first(percent))} cards, or at most {totals.cards * WHOLE_CARD}%"
        )
    return [WHOLE_CARD] * totals.cards


def _whole_cards_first(percent: int) -> list[int]:
    cards, remainder = divmod(percent, WHOLE_CARD)
    return [WHOLE_CARD] * cards + [remainder] * bool(remainder)


def _split_percent(percent: int, weights: Sequence[int], *, evenly: bool) -> list[int]:
    """150 is 100 + 50, unless the other percent needs more cards: then it follows that one."""
    parts = _whole_cards_first(percent)
    return parts if len(parts) == len(weights) and not evenly else apportion(percent, weights)


def _none_empty(parts: list[int]) -> list[int]:
    """A share without memory is of no use, so an empty part takes one unit from the largest."""
    while 0 in parts:
        parts[parts.index(max(parts))] -= 1
        parts[parts.index(0)] = 1
    return parts
