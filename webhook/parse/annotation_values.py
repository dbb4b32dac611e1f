"""Reads amounts and lists as people type them in annotations."""

import re
from collections.abc import Iterator, Mapping

from gpuslice.api import names
from gpuslice.text import spelling, units
from webhook.model import pods, refusals
from webhook.parse import native_resources

LONGEST_ANNOTATION = 4096

_KEYS = tuple(name.removeprefix(names.PREFIX) for name in native_resources.RESOURCES)
_DECIMAL_SIZE = re.compile(r"[\d.]+[MGT]")


def text(annotations: Mapping[str, str], name: str) -> str:
    value = annotations.get(name, "")
    if len(value) > LONGEST_ANNOTATION:
        raise refusals.of_annotation(name, value, f"is too long; use at most {LONGEST_ANNOTATION} characters")
    return value.strip()


def pairs(value: str, example: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in filter(None, map(str.strip, value.split(","))):
        key, _, amount = map(str.strip, item.partition("="))
        if not key or not amount:
            raise refusals.Refusal(f"{spelling.quote(item)} is not name=value; write a list like {example!r}")
        if key in seen:
            raise refusals.Refusal(f"{spelling.quote(key)} is given twice; keep one")
        seen.add(key)
        yield key, amount


def as_fraction(amount: str) -> str:
    """Turns `50%` into a quantity of cards."""
    return amount.removesuffix("%").rstrip() + "e-2" if amount.endswith("%") else amount


def request(value: str) -> native_resources.Parsed | None:
    """Reads `memory=12Gi,core=60` by the rules of the native resources."""
    limits: pods.Quantities = {}
    warnings = []
    for key, amount in pairs(value, "memory=12Gi,core=60"):
        word = key.lower().removeprefix(names.PREFIX)
        if word not in _KEYS:
            raise refusals.Refusal(
                f"{spelling.quote(key)} is not a known amount; {spelling.advice(word, _KEYS)}"
            )
        name, quantity = _resource(names.PREFIX + word, amount)
        if name in limits:
            raise refusals.Refusal(f"{name} is given twice; keep one")
        limits[name] = quantity
        if name == names.MEMORY and quantity != amount and _DECIMAL_SIZE.fullmatch(quantity):
            warnings.append(
                f"{amount} is read as {quantity} in powers of 1000, a little less than {quantity}i"
            )
    reading = native_resources.read(pods.Container(resources=pods.Resources(limits=limits)))
    return reading and reading._replace(warnings=(*warnings, *reading.warnings))


def states_core(value: str) -> bool:
    """Whether a valid request gives the compute, even as 0."""
    keys = {names.PREFIX + key.lower().removeprefix(names.PREFIX) for key, _ in pairs(value, "")}
    return names.CORE in keys


def _resource(name: str, amount: str) -> tuple[str, str]:
    if name == names.CARDS:
        return name, as_fraction(amount)
    if name == names.MEMORY and not amount.endswith("%"):
        check_not_milli(amount)
        return name, units.size_as_quantity(amount)
    return names.MEMORY_PERCENT if name == names.MEMORY else name, amount.removesuffix("%").rstrip()


def check_not_milli(size: str) -> None:
    """Other tools write MiB as `m`, which Kubernetes reads as thousandths."""
    if match := re.fullmatch(r"(\d+) *m", size):
        raise refusals.Refusal(
            f"in Kubernetes, m means thousandths and not megabytes; did you mean {match[1]}Mi?"
        )
