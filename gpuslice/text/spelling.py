"""Helps error messages name the word that was probably meant."""

import difflib
from collections.abc import Iterable, Sequence

_LONGEST_QUOTE = 80


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.casefold(): choice for choice in valid}
    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def advice(word: str, valid: Iterable[str]) -> str:
    """`did you mean 'spread'?`, or all the valid words when none is near."""
    choices = list(valid)
    meant = nearest(word, choices)
    return f"did you mean {meant!r}?" if meant else f"use one of: {', '.join(choices)}"


def quote(value: object) -> str:
    """A user's value, escaped and cut short for a message."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def listing(items: Sequence[str], most: int) -> str:
    """`a, b and c`, or `a, b and 5 more`."""
    shown = [*items[:most], *([f"{len(items) - most} more"] if len(items) > most else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
