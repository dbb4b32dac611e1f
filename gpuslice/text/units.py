"""Kubernetes quantities, read exactly: a float would lose a byte here and a percent there."""

import functools
import re
from fractions import Fraction

from gpuslice.text import spelling

MIB = 2**20

_SUFFIXES: dict[str, Fraction] = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate([*"num", "", *"kMGTPE"], start=-3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}
# Digits and exponents are bounded, so that no input makes a huge number.
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE])?)", re.ASCII
)
_TYPED_SIZE = re.compile(r"([+-]?[\d.]+) *([kmgtpe])(i?)(b?)", re.ASCII | re.IGNORECASE)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d{{1,9}}(?:\.\d{{1,9}})?){unit})?" for unit in _SECONDS), re.ASCII)


class QuantityError(ValueError):
    """Text is not a Kubernetes quantity."""


@functools.lru_cache(maxsize=4096)
def parse_quantity(text: str) -> Fraction:
    """The value of `4Gi`, `500m`, `1k`, `1e3` and the like."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise QuantityError(f"{text!r} is not a quantity, such as 2, 0.5 or 4Gi")
    number, exponent, suffix = match.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix or ""])


def size_as_quantity(text: str) -> str:
    """`4 GiB` is `4Gi` and `4gb` is `4G`. Other text stays as it is, also `500m`, which is a half."""
    match = _TYPED_SIZE.fullmatch(text)
    if not match:
        return text
    number, letter, binary, byte = match.groups()
    if binary:
        return f"{number}{letter.upper()}i"
    if letter in "kK":
        return f"{number}e3" if byte else f"{number}k"
    return number + (letter if letter == "m" and not byte else letter.upper())


def format_count(mib: int, unit_mib: int) -> str:
    """How many units that is: `4`, or `0.5`."""
    return f"{mib / unit_mib:.3f}".rstrip("0").rstrip(".")


def format_mib(mib: int) -> str:
    """`4Gi` or `300Mi`: exact, and valid as a quantity."""
    return f"{mib // 1024}Gi" if mib and mib % 1024 == 0 else f"{mib}Mi"


def parse_seconds(text: str) -> int:
    """The seconds in `30s`, `2h`, `1h30m` and the like. Only 0 needs no unit."""
    match = _DURATION.fullmatch(text.replace(" ", ""))
    if text != "0" and not (match and any(match.groups())):
        hint = f"did you mean {text}s?" if text.isdecimal() else "write one such as 30s, 5m or 1h30m"
        raise QuantityError(f"{spelling.quote(text)} is not a duration; {hint}")
    counts = match.groups("0") if match else ()
    return round(sum(Fraction(count) * unit for count, unit in zip(counts, _SECONDS.values(), strict=False)))


def format_seconds(seconds: int) -> str:
    parts = []
    for letter, unit in _SECONDS.items():
        count, seconds = divmod(seconds, unit)
        parts.append(f"{count}{letter}" if count else "")
    return "".join(parts) or "0s"
