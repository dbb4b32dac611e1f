"""What a dialect does without being asked: its arrangement, its strategy and its variables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import records
from gpuslice.text import units
from webhook.dialects import declarations
from webhook.model import pods
from webhook.parse import requested_amounts


class Speaker(NamedTuple):
    """A container that asks in a dialect."""

    member: pods.Member
    dialect: declarations.Dialect
    written: Mapping[str, str]
    asks: tuple[records.Ask, ...]


def apply(intent: records.Intent, speakers: Sequence[Speaker]) -> records.Intent:
    """What the pod chose for itself stands."""
    strategy = next((each.dialect.strategy for each in speakers if each.dialect.strategy), None)
    return msgspec.structs.replace(
        intent,
        arrangement=intent.arrangement or ("together" if _share_cards(intent, speakers) else None),
        strategy=intent.strategy or strategy,
        variables={
            each.member.container.name: tuple(_variables(each, speakers))
            for each in speakers
            if each.dialect.variables
        },
    )


def warn(intent: records.Intent, speakers: Sequence[Speaker]) -> Iterator[str]:
    sharing = [each for each in speakers if each.dialect.one_card_for_the_pod]
    if len(sharing) < 2:
        return
    tool = sharing[0].dialect.name
    if intent.arrangement is None:
        yield f"{tool} keeps a pod on one card, but these containers cannot fit one, so each is placed alone"
    elif intent.arrangement == "together" and len(intent.containers) > len(sharing):
        yield f"{tool} keeps a pod on one card, so its other GPU containers go there too"


def _share_cards(intent: records.Intent, speakers: Sequence[Speaker]) -> bool:
    """Not if that could never fit, as with two containers of a whole card each."""
    if sum(each.dialect.one_card_for_the_pod for each in speakers) < 2:
        return False
    done_early = {each.member.container.name for each in speakers if each.member.role == "init container"}
    asks = [ask for name, its_asks in intent.containers.items() if name not in done_early for ask in its_asks]
    room = max(map(len, intent.containers.values())) * requested_amounts.WHOLE_CARD
    # Memory in MiB takes at least some percent of a card.
    return (
        sum(ask.core for ask in asks) <= room
        and sum(ask.memory_percent for ask in asks) + any(ask.memory_mib for ask in asks) <= room
    )


def _variables(speaker: Speaker, speakers: Sequence[Speaker]) -> Iterator[records.Variable]:
    dialect = speaker.dialect
    unit_mib = (dialect.variables_in_unit and dialect.unit_mib) or 1
    for variable in dialect.variables:
        if variable.fact == "podMemory":
            yield records.Variable(
                variable.name, text=units.format_count(_pod_mib(dialect, speakers), unit_mib)
            )
        elif variable.fact != "priority":
            yield msgspec.structs.replace(variable, unit_mib=unit_mib)
        elif priority := speaker.written.get(dialect.field_for(declarations.Role.PRIORITY) or ""):
            yield records.Variable(variable.name, text=priority)


def _pod_mib(dialect: declarations.Dialect, speakers: Sequence[Speaker]) -> int:
    """Containers that run at once add up, and an init container counts only if it needs more."""
    running, largest = 0, 0
    for each in speakers:
        if each.dialect is dialect:
            mib = sum(ask.memory_mib for ask in each.asks)
            largest = max(largest, mib)
            running += mib if each.member.role != "init container" else 0
    return max(running, largest)
