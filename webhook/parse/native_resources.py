"""Reads gpuslice's own resources from a container."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from gpuslice.api import names, records
from gpuslice.text import spelling, units
from webhook.model import pods, refusals
from webhook.parse import requested_amounts, typos

RESOURCES = (names.MEMORY, names.MEMORY_PERCENT, names.CORE, names.PERCENT, names.CARDS)

_AMOUNTS = (names.MEMORY, names.MEMORY_PERCENT, names.CORE, names.CARDS)  # in the order of `Totals`
_EXAMPLES = {names.MEMORY: "4Gi", names.CARDS: "2"}
_MAX_PERCENT = records.MAX_CARDS * requested_amounts.WHOLE_CARD


class Parsed(NamedTuple):
    """A request after parsing, however it was written."""

    totals: requested_amounts.Totals
    written: Mapping[str, str]  # the fields as they stand, for messages
    rewrites: Mapping[str, str | None]  # what makes them valid extended resources; None removes one
    warnings: tuple[str, ...]


class Field(NamedTuple):
    name: str
    text: str
    value: Fraction

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


def read(container: pods.Container) -> Parsed | None:
    """None if the container requests none of them."""
    fields = _fields(container)
    if not fields:
        return None
    amounts: dict[str, tuple[int, Field]] = {}
    rewrites: dict[str, str | None] = {}
    warnings = []
    for field in fields:
        name, amount = _amount(field)
        _set(amounts, name, amount, field)
        if field.value.denominator > 1:
            text = units.format_mib(amount) if name == names.MEMORY else str(amount)
            rewrites |= {field.name: None, name: text}
            if name != names.MEMORY and amount != field.value * (1 if name == field.name else 100):
                warnings.append(f"{field} is rounded down to {name}: {text}")
    if names.CARDS in container.limits and not any(field.name == names.CARDS for field in fields):
        warnings.append(f"{names.CARDS}: 0 is ignored; for no GPU, set the other amounts to 0 too")
    return Parsed(_combine(amounts), {field.name: field.text for field in fields}, rewrites, tuple(warnings))


def is_zero(quantity: object) -> bool:
    return same(quantity, 0)


def same(one: object, other: object) -> bool:
    """Whether two quantities are equal, as `1000` and the API server's `1k` are."""
    try:
        return units.parse_quantity(str(one).strip()) == units.parse_quantity(str(other).strip())
    except units.QuantityError:
        return False


def resources(wanted: requested_amounts.Totals) -> dict[str, str]:
    """Writes these amounts as gpuslice's own resources."""
    return {
        name: units.format_mib(amount) if name == names.MEMORY else str(amount)
        for name, amount in zip(_AMOUNTS, wanted, strict=True)
        if amount
    }


def stated(container: pods.Container, name: str) -> str:
    """A resource's amount, which limits and requests must agree on."""
    limit = container.amount(name)
    request = container.requests.get(name, limit)
    if limit != request and not same(limit, request):
        raise refusals.Refusal(
            f"{name} is {limit!s:.80} under limits but {request!s:.80} under requests; "
            "make them equal, or leave it out of requests"
        )
    return str(limit).strip()


def _fields(container: pods.Container) -> list[Field]:
    """Our resources that are not zero. The slot and the driver are skipped, as only the webhook sets them."""
    limits, requests = container.limits, container.requests
    fields = []
    for name in limits | requests:
        if name in names.NODE_RESOURCES or not (name in RESOURCES or typos.meant_for_us(name)):
            continue
        if is_zero(limits.get(name, 0)) and is_zero(requests.get(name, 0)):
            continue
        if name not in RESOURCES:
            raise refusals.Refusal(f"{spelling.quote(name)} is not a gpuslice resource; {_advice(name)}")
        field = parse(name, stated(container, name), _EXAMPLES.get(name, "30"))
        if name not in limits:
            raise refusals.Refusal(f"{field} is only under requests; put it under limits")
        fields.append(field)
    return fields


def _advice(name: str) -> str:
    # The shared prefix would make any two names look alike.
    meant = spelling.nearest(name.partition("/")[2], (own.removeprefix(names.PREFIX) for own in RESOURCES))
    return f"did you mean {names.PREFIX}{meant}?" if meant else f"use one of: {', '.join(RESOURCES)}"


def parse(name: str, text: str, example: str) -> Field:
    try:
        value = units.parse_quantity(text)
    except units.QuantityError:
        problem = f"{name}: {spelling.quote(text)} is not a Kubernetes quantity; write it like {example}"
        raise refusals.Refusal(problem) from None
    if value < 0:
        raise refusals.Refusal(f"{name}: {text} is negative; write an amount like {example}, or 0 for none")
    if value.denominator > 1:
        value = Fraction(math.ceil(value * 1000), 1000)  # as the API server rounds it
    return Field(name, text, value)


def _amount(field: Field) -> tuple[str, int]:
    """The resource that the field stands for, and how much of it in MiB, percent or cards."""
    if field.name == names.MEMORY:
        return field.name, to_mib(field)
    if field.name != names.CARDS:
        return field.name, to_percent(field, field.value)
    if field.value > records.MAX_CARDS:
        raise refusals.Refusal(f"{field} is too many; a container can have at most {records.MAX_CARDS} cards")
    if field.value.denominator == 1:
        return field.name, int(field.value)
    return names.PERCENT, to_percent(field, field.value * requested_amounts.WHOLE_CARD)


def to_mib(field: Field) -> int:
    if field.value < units.MIB:
        fix = f"did you mean {_likely_memory(field)}?"
        raise refusals.Refusal(f"{field} is less than 1Mi, as a plain number counts bytes; {fix}")
    mib = math.ceil(field.value / units.MIB)
    if mib > records.MAX_MIB:
        raise refusals.Refusal(f"{field} is more than any node has; check the unit, as in 4Gi")
    return mib


def _likely_memory(field: Field) -> str:
    # `512m` for `512Mi`, or `1.5` for `1.5Gi`: the API server spells both in m.
    if field.value.denominator > 1:
        return f"{field.value * 1000}Mi or {float(field.value):g}Gi"
    return f"{field.value}Mi or {field.value}Gi" if field.value < 256 else f"{field.value}Mi"


def to_percent(field: Field, percent: Fraction) -> int:
    if percent > _MAX_PERCENT:
        raise refusals.Refusal(f"{field} is more than {records.MAX_CARDS} cards; the most is {_MAX_PERCENT}")
    if percent >= 1:
        return int(percent)
    if percent != field.value:  # the field counts cards
        raise refusals.Refusal(f"{field} is less than 1% of a card; write at least 0.01")
    meant = max(1, int(percent * requested_amounts.WHOLE_CARD))
    raise refusals.Refusal(f"{field} is less than 1% of a card, as one card is 100; did you mean {meant}?")


def _set(amounts: dict[str, tuple[int, Field]], name: str, amount: int, field: Field) -> None:
    for resource in (names.CORE, names.MEMORY_PERCENT) if name == names.PERCENT else (name,):
        earlier_amount, earlier = amounts.setdefault(resource, (amount, field))
        if earlier_amount != amount:
            raise refusals.Refusal(
                f"{earlier} and {field} disagree about {resource.removeprefix(names.PREFIX)}; "
                f"keep one, or use {names.CORE} with {names.MEMORY_PERCENT}"
            )


def _combine(amounts: Mapping[str, tuple[int, Field]]) -> requested_amounts.Totals:
    if names.MEMORY in amounts and names.MEMORY_PERCENT in amounts:
        percent, field = amounts[names.MEMORY_PERCENT]
        fix = "keep one" if field.name == names.MEMORY_PERCENT else f"for compute use {names.CORE}: {percent}"
        raise refusals.Refusal(f"{amounts[names.MEMORY][1]} and {field} both set the memory; {fix}")
    return requested_amounts.Totals(*(amounts[name][0] if name in amounts else 0 for name in _AMOUNTS))
