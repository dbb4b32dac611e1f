"""Reads fields as their dialect's declaration says, into native totals."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import records
from gpuslice.text import units
from webhook.dialects import declarations
from webhook.model import refusals
from webhook.parse import native_resources, requested_amounts

_Role = declarations.Role
_WHOLE = requested_amounts.WHOLE_CARD
_SIZE_SUFFIX = re.compile(r"([KMGTPE]i|[MGTPE])$")  # not `k`: that is the API server's spelling of 1000
_USUAL_MIB = range(64, 512 * 1024)  # outside it, the writer probably had another unit in mind


class _Given(NamedTuple):
    amount: int  # in MiB, percent or cards
    field: native_resources.Field


def read(dialect: declarations.Dialect, written: Mapping[str, str]) -> native_resources.Reading:
    """The totals are all zero if the fields ask for no GPU."""
    warnings: list[str] = []
    fields = [
        native_resources.parse(name, text, dialect.fields[name].value) for name, text in written.items()
    ]
    wanted = _totals(dialect, fields, warnings)
    return native_resources.Reading(wanted, written, {}, tuple(warnings))


def _totals(
    dialect: declarations.Dialect, fields: list[native_resources.Field], warnings: list[str]
) -> requested_amounts.Totals:
    zeros = {dialect.fields[field.name]: field for field in fields if not field.value}
    asked = [field for field in fields if field.value and dialect.fields[field.name] is not _Role.PRIORITY]
    if not asked:
        return requested_amounts.Totals()
    if _Role.CARDS in zeros and not dialect.cards_stand_alone:
        warnings.append(f"{zeros[_Role.CARDS]} means no GPU, so {asked[0]} is dropped")
        return requested_amounts.Totals()
    count = dialect.field_for(_Role.CARDS)
    if dialect.cards_stand_alone and any(field.name == count for field in asked):
        if len(asked) > 1:
            raise refusals.Refusal(f"{count} asks for whole cards, which takes no other amount; keep one")
        if asked[0].value.denominator > 1:
            percent = _percent(asked[0], _WHOLE, warnings)
            return requested_amounts.Totals(memory_percent=percent, core=percent)
    given = _given(dialect, asked, warnings)
    if not given:
        return requested_amounts.Totals()
    all_memory = _Role.MEMORY_PERCENT in given and given[_Role.MEMORY_PERCENT].amount == _WHOLE
    _keep_one_memory(dialect, given, warnings)
    order = (_Role.MEMORY, _Role.MEMORY_PERCENT, _Role.CORE, _Role.CARDS)
    wanted = requested_amounts.Totals(*(given[role].amount if role in given else 0 for role in order))
    _check_complete(dialect, wanted)
    no_memory = not (wanted.memory_mib or wanted.memory_percent)
    if (
        dialect.all_memory_takes_all_compute
        and (all_memory or no_memory)
        and _Role.CORE not in {*given, *zeros}
    ):
        wanted = wanted._replace(core=_WHOLE)
    return (_from_per_card if dialect.per_card else _from_total)(dialect, wanted, given, warnings)


def _given(
    dialect: declarations.Dialect, fields: list[native_resources.Field], warnings: list[str]
) -> dict[_Role, _Given]:
    given: dict[_Role, _Given] = {}
    for field in fields:
        for role, amount in _amounts(dialect, field, warnings).items():
            earlier = given.setdefault(role, _Given(amount, field))
            if earlier.amount != amount:
                raise refusals.Refusal(f"{earlier.field} and {field} disagree; keep one")
    return given


def _amounts(
    dialect: declarations.Dialect, field: native_resources.Field, warnings: list[str]
) -> dict[_Role, int]:
    match role := dialect.fields[field.name]:
        case _Role.MEMORY:
            return {role: _mib(dialect, field, warnings)}
        case _Role.CARDS if field.value.denominator > 1 or field.value > records.MAX_CARDS:
            raise refusals.Refusal(f"{field} counts cards; write a whole number, up to {records.MAX_CARDS}")
        case _Role.CARDS:
            return {role: int(field.value)}
        case _Role.MEMORY_FRACTION if field.value >= 1:
            raise refusals.Refusal(
                f"{field} is not a fraction of one card; write one below 1, such as 0.5, "
                f"and for more cards add {dialect.field_for(_Role.CARDS)}"
            )
        case _Role.MEMORY_FRACTION:
            return {_Role.MEMORY_PERCENT: _percent(field, _WHOLE, warnings)}
        case _Role.MEMORY_PERCENT if field.value == dialect.unset_percent:
            warnings.append(f"{field} is read as not given, as in {dialect.name}")
            return {}
        case _Role.PERCENT:
            return dict.fromkeys((_Role.MEMORY_PERCENT, _Role.CORE), _percent(field, 1, warnings))
    return {role: _percent(field, 1, warnings)}


def _percent(field: native_resources.Field, scale: int, warnings: list[str]) -> int:
    percent = native_resources.to_percent(field, field.value * scale)
    if percent != field.value * scale:
        warnings.append(f"{field} is rounded down to {percent}%")
    return percent


def _mib(dialect: declarations.Dialect, field: native_resources.Field, warnings: list[str]) -> int:
    if dialect.unit_mib is None:
        return native_resources.to_mib(field)
    unit = units.format_mib(dialect.unit_mib)
    # The API server spells a size that is not whole bytes, such as 1.1Gi, in thousandths of a byte.
    if _SIZE_SUFFIX.search(field.text) or (field.text.endswith("m") and field.value >= units.MIB):
        if field.value < units.MIB:
            raise refusals.Refusal(f"{field} is a size below 1Mi; write one like 4Gi, or a count of {unit}")
        mib = native_resources.to_mib(field)
        warnings.append(f"{field} is read as a size, {units.format_mib(mib)}, not as a count of {unit}")
        return mib
    exact = field.value * dialect.unit_mib
    if exact < 1:
        raise refusals.Refusal(
            f"{field} counts {unit}, so it is below 1Mi; did you mean {field.value * 1000}Mi?"
        )
    if exact > records.MAX_MIB:
        raise refusals.Refusal(
            f"{field} counts {unit}, so it is more than any node has; write a size like 4Gi"
        )
    mib = math.ceil(exact)
    if mib not in _USUAL_MIB or field.value.denominator > 1:
        warnings.append(
            f"{field} counts {unit}, so it is read as {units.format_mib(mib)}; "
            "for another unit, write it, as in 4Gi"
        )
    return mib


def _keep_one_memory(dialect: declarations.Dialect, given: dict[_Role, _Given], warnings: list[str]) -> None:
    if _Role.MEMORY not in given or _Role.MEMORY_PERCENT not in given:
        return
    both = f"{given[_Role.MEMORY].field} and {given[_Role.MEMORY_PERCENT].field} both set the memory"
    if not dialect.winner:
        raise refusals.Refusal(f"{both}; keep one")
    warnings.append(f"{both}; {given[dialect.winner].field.name} wins, as in {dialect.name}")
    del given[_Role.MEMORY_PERCENT if dialect.winner is _Role.MEMORY else _Role.MEMORY]


def _check_complete(dialect: declarations.Dialect, wanted: requested_amounts.Totals) -> None:
    needs_both = dialect.part_needs_both and wanted.core < _WHOLE
    if (dialect.needs_memory or needs_both) and not (wanted.memory_mib or wanted.memory_percent):
        roles = (_Role.MEMORY, _Role.MEMORY_PERCENT, _Role.MEMORY_FRACTION)
        fields = " or ".join(filter(None, map(dialect.field_for, roles)))
        raise refusals.Refusal(f"{dialect.name} needs the memory too; add {fields}")
    if needs_both and not wanted.core:
        raise refusals.Refusal(f"{dialect.name} needs the compute too; add {dialect.field_for(_Role.CORE)}")


def _from_per_card(
    dialect: declarations.Dialect,
    wanted: requested_amounts.Totals,
    given: Mapping[_Role, _Given],
    warnings: list[str],
) -> requested_amounts.Totals:
    for role in (_Role.MEMORY_PERCENT, _Role.CORE) if wanted.cards > 1 else (_Role.MEMORY_PERCENT,):
        if role in given and given[role].amount > _WHOLE:
            raise refusals.Refusal(
                f"{given[role].field} is for each card; write at most {_WHOLE}, "
                f"and for more raise {dialect.field_for(_Role.CARDS)}"
            )
    if wanted.core > _WHOLE:
        warnings.append(_spills(given[_Role.CORE]))
        return wanted._replace(cards=0)
    if not (wanted.memory_mib or wanted.memory_percent):
        wanted = wanted._replace(memory_percent=dialect.default_memory_percent)
        if wanted.core < _WHOLE:
            warnings.append(
                f"with no memory given, it takes {wanted.memory_percent}% of a card's, as in {dialect.name}"
            )
    count = wanted.cards or 1
    if wanted.memory_mib * count > records.MAX_MIB:
        raise refusals.Refusal(
            f"{given[_Role.MEMORY].field} on {count} cards is more than any node has; ask for less"
        )
    return requested_amounts.Totals(
        wanted.memory_mib * count, wanted.memory_percent * count, wanted.core * count, wanted.cards
    )


def _from_total(
    dialect: declarations.Dialect,
    wanted: requested_amounts.Totals,
    given: Mapping[_Role, _Given],
    warnings: list[str],
) -> requested_amounts.Totals:
    if wanted.cards:
        return wanted
    percent = max(wanted.core, wanted.memory_percent)
    cards, remainder = divmod(percent, _WHOLE)
    if cards and remainder:
        warnings.append(_spills(given[_Role.CORE if percent == wanted.core else _Role.MEMORY_PERCENT]))
    elif cards and dialect.whole_cards_take_all_memory:
        if wanted.memory_mib:
            warnings.append(
                f"{given[_Role.MEMORY].field} sets no limit: whole cards come with all their memory"
            )
        return requested_amounts.Totals(cards=cards)
    elif cards > 1:
        return wanted._replace(cards=cards)
    return wanted


def _spills(given: _Given) -> str:
    cards, remainder = divmod(given.amount, _WHOLE)
    parts = " + ".join([f"{cards} x {_WHOLE}%"] + [f"{remainder}%"] * bool(remainder))
    return f"{given.field} is more than one card, and is read as {parts}, with the memory split likewise"
