"""Amounts, bars and ages as the text of a cell. What is not known is a question mark."""

import datetime
import functools
from collections.abc import Iterable
from typing import NamedTuple

UNKNOWN, NONE = "?", "-"
BLOCKS, ASCII = "█░", "#."
_BAR = 8


class Look(NamedTuple):
    wide: bool = False
    marks: str = ASCII  # a bar's full and empty parts
    namespaces: bool = False  # whether pods are of more than one
    totals: bool = True

    def bar(self, amount: int | None, whole: int, *, complete: bool = True) -> str:
        """Only nothing looks empty, and only everything looks full."""
        if amount is None:
            return UNKNOWN * _BAR
        if amount <= 0 or amount >= whole:
            full = _BAR if amount > 0 else 0
        else:
            full = min(max(round(_BAR * amount / whole), 1), _BAR - 1)
        return self.marks[0] * full + (self.marks[1] if complete else UNKNOWN) * (_BAR - full)


@functools.lru_cache(maxsize=4096)
def size(mib: int | None) -> str:
    if mib is None:
        return UNKNOWN
    if mib < 1024:
        return f"{mib}Mi" if mib else "0"
    return f"{mib / 1024:.1f}".removesuffix(".0") + "Gi"


def percent(amount: int | None) -> str:
    return UNKNOWN if amount is None else f"{amount}%"


def portion(amount: int | None, whole: int) -> str:
    return percent(None if amount is None or not whole else round(100 * amount / whole))


def at_least(amount: str, complete: bool) -> str:
    if complete:
        return amount
    return UNKNOWN if amount in ("0", "0%") else f">={amount}"


def total(amounts: Iterable[int | None]) -> int | None:
    """Unknown if any part is."""
    parts = list(amounts)
    return None if None in parts else sum(part or 0 for part in parts)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def age(created: str, now: datetime.datetime) -> str:
    try:
        return duration((now - datetime.datetime.fromisoformat(created)).total_seconds())
    except ValueError:
        return UNKNOWN


def duration(elapsed: float) -> str:
    seconds = max(int(elapsed), 0)
    for letter, unit in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit:
            return f"{seconds // unit}{letter}"
    return f"{seconds}s"
