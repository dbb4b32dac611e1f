"""Reads those CEL selectors that can be said in gpuslice's own terms, and refuses the rest."""

import re
from collections.abc import Iterable

import msgspec

from gpuslice import errors
from gpuslice.api import names, records, selection
from gpuslice.text import spelling, units

_TEXT = r"""(?:"[^"\\&]*"|'[^'\\&]*')"""
_OURS = rf"""\[\s*["']{re.escape(names.DRA_DRIVER)}["']\s*\]"""
_ATTRIBUTE = rf"""device\.attributes{_OURS}(?:\.|\[["'])(model|uuid)(?:["']\])?"""
_MEMORY = rf"""device\.capacity{_OURS}(?:\.memory|\[["']memory["']\])"""
_QUANTITY = rf"\(\s*quantity\(\s*({_TEXT})\s*\)\s*\)"
_EQUALS = re.compile(rf"{_ATTRIBUTE}\s*(==|!=)\s*({_TEXT})")
_AMONG = re.compile(rf"{_ATTRIBUTE}\s+(in)\s*\[\s*({_TEXT}(?:\s*,\s*{_TEXT})*)\s*,?\s*\]")
_COMPARED = re.compile(rf"{_MEMORY}\.compareTo{_QUANTITY}\s*(>=|<=|==|>|<)\s*0")
_BOUNDED = re.compile(rf"{_MEMORY}\.is(Greater|Less)Than{_QUANTITY}")
_DRIVER = re.compile(rf"""device\.driver\s*==\s*["']{re.escape(names.DRA_DRIVER)}["']""")
_LONGEST = 10 * 1024  # as the API server allows
_FORMS = (
    f"join with && only tests like device.attributes['{names.DRA_DRIVER}'].model == 'NVIDIA A10', "
    "with ==, != or in on model or uuid, and like "
    f"device.capacity['{names.DRA_DRIVER}'].memory.compareTo(quantity('40Gi')) >= 0"
)


class ClaimError(errors.UserError):
    """gpuslice cannot serve the claim. The text names the field, the value and the fix."""


def read(expressions: Iterable[str]) -> records.Selector:
    found = records.Selector()
    for term in (term.strip() for expression in expressions for term in expression[:_LONGEST].split("&&")):
        while term.startswith("(") and term.endswith(")"):
            term = term[1:-1].strip()
        if match := _EQUALS.fullmatch(term) or _AMONG.fullmatch(term):
            found = _named(found, match[1], match[2], [text[1:-1] for text in re.findall(_TEXT, match[3])])
        elif match := _COMPARED.fullmatch(term):
            found = _sized(found, match[2], match[1][1:-1])
        elif match := _BOUNDED.fullmatch(term):
            found = _sized(found, ">" if match[1] == "Greater" else "<", match[2][1:-1])
        elif not _DRIVER.fullmatch(term):
            raise ClaimError(f"selectors: gpuslice cannot judge {spelling.quote(term)}; {_FORMS}")
    return found


def _named(selector: records.Selector, attribute: str, operator: str, values: list[str]) -> records.Selector:
    for value in values:
        if not selection.words(value) or re.search(r"[*?|]", value):
            raise ClaimError(
                f"selectors: {spelling.quote(value)} is no {attribute}; write it as `gpuslice nodes` does"
            )
    field = f"{'exclude_' * (operator == '!=')}{attribute}s"
    before = getattr(selector, field)
    if operator == "!=":
        values = [*before, *values]
    elif before and not (values := [value for value in values if value in before]):
        raise ClaimError(
            f"selectors: no {attribute} passes all of the tests; list the choices in one `in [...]`"
        )
    return msgspec.structs.replace(selector, **{field: tuple(values)})


def _sized(selector: records.Selector, operator: str, text: str) -> records.Selector:
    try:
        mib = units.parse_quantity(text) / units.MIB
    except units.QuantityError as error:
        raise ClaimError(f"selectors: {error}") from error
    least, most = selector.min_memory_mib, selector.max_memory_mib or records.MAX_MIB
    floor, ceiling = int(mib // 1), -int(-mib // 1)
    least = max(least, {">": floor + 1, ">=": ceiling, "==": ceiling}.get(operator, 0))
    most = min(most, {"<": ceiling - 1, "<=": floor, "==": floor}.get(operator, most))
    if most < max(least, 1):
        raise ClaimError(
            f"selectors: no card's memory is {operator} {text} and passes the rest; check the unit"
        )
    return msgspec.structs.replace(selector, min_memory_mib=least, max_memory_mib=most % records.MAX_MIB)
