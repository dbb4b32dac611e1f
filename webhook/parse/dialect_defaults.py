"""Applies what a dialect's own tool did by default: its arrangement, its strategy and its variables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import records
from gpuslice.text import units
from webhook.dialects import declarations
from webhook.model import pods
from webhook.parse import requested_amounts


class Translated(NamedTuple):
    """A container whose request was written in a dialect."""

    member: pods.PodContainer
    dialect: declarations.Dialect
    written: Mapping[str, str]
    asks: tuple[records.Ask, ...]


def apply(intent: records.Intent, speakers: Sequence[Translated]) -> records.Intent:
    """A choice that the pod made itself wins over these defaults."""
    strategy = next(filter(None, (container.dialect.strategy for container in speakers)), None)
    return msgspec.structs.replace(
        intent,
        arrangement=intent.arrangement or ("together" if _share_cards(intent, speakers) else None),
        strategy=intent.strategy or strategy,
        variables={
            container.member.container.name: tuple(_variables(container, speakers))
            for container in speakers
            if container.dialect.variables
        },
    )


def warn(intent: records.Intent, speakers: Sequence[Translated]) -> Iterator[str]:
    sharing = [container.dialect.name for container in speakers if container.dialect.one_card_for_the_pod]
    if len(sharing) < 2:
        return
    tool = sharing[0]
    if intent.arrangement is None:
        yield f"{tool} keeps a pod on one card, but these containers cannot fit one, so each is placed alone"
    elif intent.arrangement == "together" and len(intent.containers) > len(sharing):
        yield f"{tool} keeps a pod on one card, so its other GPU containers go there too"


def _share_cards(intent: records.Intent, containers: Sequence[Translated]) -> bool:
    """Whether the containers go on the same cards. They do not if that could never fit."""
    if sum(container.dialect.one_card_for_the_pod for container in containers) < 2:
        return False
    members = (container.member for container in containers)
    done_early = {member.container.name for member in members if member.role == "init container"}
    asks = [ask for name, its_asks in intent.containers.items() if name not in done_early for ask in its_asks]
    room = max(map(len, intent.containers.values())) * requested_amounts.WHOLE_CARD
    # Memory in MiB takes at least some percent of a card.
    return (
        sum(ask.core for ask in asks) <= room
        and sum(ask.memory_percent for ask in asks) + any(ask.memory_mib for ask in asks) <= room
    )


def _variables(container: Translated, containers: Sequence[Translated]) -> Iterator[records.Variable]:
    dialect = container.dialect
    unit_mib = (dialect.variables_in_unit and dialect.unit_mib) or 1
    for variable in dialect.variables:
        if variable.fact == "podMemory":
            text = units.format_count(_pod_mib(dialect, containers), unit_mib)
            yield records.Variable(variable.name, text=text)
        elif variable.fact != "priority":
            yield msgspec.structs.replace(variable, unit_mib=unit_mib)
        elif priority := container.written.get(dialect.field_for(declarations.Role.PRIORITY) or ""):
            yield records.Variable(variable.name, text=priority)


def _pod_mib(dialect: declarations.Dialect, containers: Sequence[Translated]) -> int:
    """Containers that run at once add up, and an init container counts only if it needs more."""
    running, largest = 0, 0
    for container in containers:
        if container.dialect is dialect:
            mib = sum(ask.memory_mib for ask in container.asks)
            largest = max(largest, mib)
            running += mib if container.member.role != "init container" else 0
    return max(running, largest)
