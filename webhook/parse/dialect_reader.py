"""Translates the fields of any dialect into gpuslice's own amounts, by the dialect's declaration."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import records
from gpuslice.text import units
from webhook.dialects.declarations import Dialect, Role
from webhook.model import refusals
from webhook.parse import native_resources
from webhook.parse.native_resources import Field
from webhook.parse.requested_amounts import WHOLE_CARD, Totals

_SIZE_SUFFIX = re.compile(r"([KMGTPE]i|[MGTPE])$")  # not `k`: that is the API server's spelling of 1000
_USUAL_MIB = range(64, 512 * 1024)  # outside it, the writer probably had another unit in mind


class _Given(NamedTuple):
    amount: int  # in MiB, percent or cards
    field: Field


def read(dialect: Dialect, written: Mapping[str, str]) -> native_resources.Parsed:
    """The amounts are all zero if the fields request no GPU."""
    warnings: list[str] = []
    fields = [native_resources.parse(key, text, dialect.fields[key].value) for key, text in written.items()]
    wanted = _translate(dialect, fields, warnings)
    return native_resources.Parsed(wanted, written, {}, tuple(warnings))


def _translate(dialect: Dialect, fields: list[Field], warnings: list[str]) -> Totals:
    zeros = {dialect.fields[field.name]: field for field in fields if not field.value}
    nonzero = [field for field in fields if field.value and dialect.fields[field.name] is not Role.PRIORITY]
    if not nonzero:
        return Totals()
    if Role.CARDS in zeros and not dialect.cards_stand_alone:
        warnings.append(f"{zeros[Role.CARDS]} means no GPU, so {nonzero[0]} is ignored")
        return Totals()
    count = dialect.field_for(Role.CARDS)
    if dialect.cards_stand_alone and any(field.name == count for field in nonzero):
        if len(nonzero) > 1:
            raise refusals.Refusal(
                f"{count} requests whole cards, so no other amount can go with it; keep one"
            )
        if nonzero[0].value.denominator > 1:
            percent = _percent(nonzero[0], WHOLE_CARD, warnings)
            return Totals(memory_percent=percent, core=percent)
    given = _given(dialect, nonzero, warnings)
    if not given:
        return Totals()
    all_memory = Role.MEMORY_PERCENT in given and given[Role.MEMORY_PERCENT].amount == WHOLE_CARD
    _keep_one_memory(dialect, given, warnings)
    order = (Role.MEMORY, Role.MEMORY_PERCENT, Role.CORE, Role.CARDS)
    wanted = Totals(*(given[role].amount if role in given else 0 for role in order))
    _check_complete(dialect, wanted)
    no_memory = not (wanted.memory_mib or wanted.memory_percent)
    no_core = Role.CORE not in {*given, *zeros}
    if dialect.all_memory_takes_all_compute and (all_memory or no_memory) and no_core:
        wanted = wanted._replace(core=WHOLE_CARD)
    return (_from_per_card if dialect.per_card else _from_total)(dialect, wanted, given, warnings)


def _given(dialect: Dialect, fields: list[Field], warnings: list[str]) -> dict[Role, _Given]:
    given: dict[Role, _Given] = {}
    for field in fields:
        for role, amount in _amounts(dialect, field, warnings).items():
            earlier = given.setdefault(role, _Given(amount, field))
            if earlier.amount != amount:
                raise refusals.Refusal(f"{earlier.field} and {field} disagree; keep one")
    return given


def _amounts(dialect: Dialect, field: Field, warnings: list[str]) -> dict[Role, int]:
    match role := dialect.fields[field.name]:
        case Role.MEMORY:
            return {role: _mib(dialect, field, warnings)}
        case Role.CARDS if field.value.denominator > 1 or field.value > records.MAX_CARDS:
            raise refusals.Refusal(f"{field} counts cards; write a whole number, up to {records.MAX_CARDS}")
        case Role.CARDS:
            return {role: int(field.value)}
        case Role.MEMORY_FRACTION if field.value >= 1:
            raise refusals.Refusal(
                f"{field} is not a fraction of one card; write one below 1, such as 0.5, "
                f"and for more cards add {dialect.field_for(Role.CARDS)}"
            )
        case Role.MEMORY_FRACTION:
            return {Role.MEMORY_PERCENT: _percent(field, WHOLE_CARD, warnings)}
        case Role.MEMORY_PERCENT if field.value == dialect.unset_percent:
            warnings.append(f"{field} is treated as not set, as in {dialect.name}")
            return {}
        case Role.PERCENT:
            return dict.fromkeys((Role.MEMORY_PERCENT, Role.CORE), _percent(field, 1, warnings))
    return {role: _percent(field, 1, warnings)}


def _percent(field: Field, scale: int, warnings: list[str]) -> int:
    percent = native_resources.to_percent(field, field.value * scale)
    if percent != field.value * scale:
        warnings.append(f"{field} is rounded down to {percent}%")
    return percent


def _mib(dialect: Dialect, field: Field, warnings: list[str]) -> int:
    if dialect.unit_mib is None:
        return native_resources.to_mib(field)
    unit = units.format_mib(dialect.unit_mib)
    # The API server spells a size that is not whole bytes, such as 1.1Gi, in thousandths of a byte.
    if _SIZE_SUFFIX.search(field.text) or (field.text.endswith("m") and field.value >= units.MIB):
        if field.value < units.MIB:
            raise refusals.Refusal(f"{field} is less than 1Mi; write a size like 4Gi, or a count of {unit}")
        mib = native_resources.to_mib(field)
        warnings.append(f"{field} is read as a size, {units.format_mib(mib)}, not as a count of {unit}")
        return mib
    exact, counts = field.value * dialect.unit_mib, f"{field} counts in units of {unit}, so it is"
    if exact < 1:
        raise refusals.Refusal(f"{counts} less than 1Mi; did you mean {field.value * 1000}Mi?")
    if exact > records.MAX_MIB:
        raise refusals.Refusal(f"{counts} more than any node has; write a size like 4Gi")
    mib = math.ceil(exact)
    if mib not in _USUAL_MIB or field.value.denominator > 1:
        warnings.append(f"{counts} read as {units.format_mib(mib)}; to change that, write a size like 4Gi")
    return mib


def _keep_one_memory(dialect: Dialect, given: dict[Role, _Given], warnings: list[str]) -> None:
    if Role.MEMORY not in given or Role.MEMORY_PERCENT not in given:
        return
    both = f"{given[Role.MEMORY].field} and {given[Role.MEMORY_PERCENT].field} both set the memory"
    if not dialect.winner:
        raise refusals.Refusal(f"{both}; keep one")
    warnings.append(f"{both}; {given[dialect.winner].field.name} wins, as in {dialect.name}")
    del given[Role.MEMORY_PERCENT if dialect.winner is Role.MEMORY else Role.MEMORY]


def _check_complete(dialect: Dialect, wanted: Totals) -> None:
    needs_both = dialect.part_needs_both and wanted.core < WHOLE_CARD
    if (dialect.needs_memory or needs_both) and not (wanted.memory_mib or wanted.memory_percent):
        roles = (Role.MEMORY, Role.MEMORY_PERCENT, Role.MEMORY_FRACTION)
        fields = " or ".join(filter(None, map(dialect.field_for, roles)))
        raise refusals.Refusal(f"{dialect.name} needs the memory too; add {fields}")
    if needs_both and not wanted.core:
        raise refusals.Refusal(f"{dialect.name} needs the compute too; add {dialect.field_for(Role.CORE)}")


def _from_per_card(
    dialect: Dialect, wanted: Totals, given: dict[Role, _Given], warnings: list[str]
) -> Totals:
    for role in (Role.MEMORY_PERCENT, Role.CORE) if wanted.cards > 1 else (Role.MEMORY_PERCENT,):
        if role in given and given[role].amount > WHOLE_CARD:
            raise refusals.Refusal(
                f"{given[role].field} applies to each card; write at most {WHOLE_CARD}, "
                f"and for more cards raise {dialect.field_for(Role.CARDS)}"
            )
    if wanted.core > WHOLE_CARD:
        warnings.append(_spans_cards(given[Role.CORE]))
        return wanted._replace(cards=0)
    if not (wanted.memory_mib or wanted.memory_percent):
        wanted = wanted._replace(memory_percent=dialect.default_memory_percent)
        if wanted.core < WHOLE_CARD:
            default = f"{wanted.memory_percent}% of a card's memory"
            warnings.append(f"no memory is requested, so it gets {default}, as in {dialect.name}")
    count = wanted.cards or 1
    if wanted.memory_mib * count > records.MAX_MIB:
        memory = given[Role.MEMORY].field
        raise refusals.Refusal(f"{memory} on {count} cards is more than any node has; request less")
    return Totals(wanted.memory_mib * count, wanted.memory_percent * count, wanted.core * count, wanted.cards)


def _from_total(dialect: Dialect, wanted: Totals, given: dict[Role, _Given], warnings: list[str]) -> Totals:
    if wanted.cards:
        return wanted
    percent = max(wanted.core, wanted.memory_percent)
    cards, remainder = divmod(percent, WHOLE_CARD)
    if cards and remainder:
        warnings.append(_spans_cards(given[Role.CORE if percent == wanted.core else Role.MEMORY_PERCENT]))
    elif cards and dialect.whole_cards_take_all_memory:
        if wanted.memory_mib:
            warnings.append(f"{given[Role.MEMORY].field} is ignored: whole cards come with all their memory")
        return Totals(cards=cards)
    elif cards > 1:
        return wanted._replace(cards=cards)
    return wanted


def _spans_cards(given: _Given) -> str:
    cards, remainder = divmod(given.amount, WHOLE_CARD)
    parts = " + ".join([f"{cards} x {WHOLE_CARD}%"] + [f"{remainder}%"] * bool(remainder))
    return f"{given.field} is more than one card, and is read as {parts}, with the memory split to match"
