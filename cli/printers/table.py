"""Aligned columns, as kubectl prints them. Every cell passes through `text.plain` here."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import click

from cli.printers import text

_GAP = "  "
_NARROWEST_LAST_COLUMN = 30


class Row(NamedTuple):
    key: tuple[str, ...]  # what the row is about, from one moment of a watch to the next
    cells: Sequence[str]
    colour: str = ""


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Row]
    footer: Sequence[str] = ()


class Layout:
    """Columns only ever widen, so that the rows that a watch appends stay under their header."""

    def __init__(self, *, colour: bool = False) -> None:
        self._colour = colour
        self._widths: list[int] = []

    def lines(self, rows: Sequence[Row], columns: int | None = None) -> list[str]:
        """With `columns`, the last cell is cut to fit a terminal that wide."""
        if not rows:
            return []
        cells = [[text.plain(cell) for cell in row.cells] for row in rows]
        widths = [max(map(_width, column)) for column in zip(*cells, strict=True)][:-1]
        self._widths = [max(pair) for pair in zip(widths, self._widths or widths, strict=True)]
        room = columns and max(columns - sum(self._widths) - len(_GAP) * len(widths), _NARROWEST_LAST_COLUMN)
        lines = []
        for row, (*first, last) in zip(rows, cells, strict=True):
            padded = [
                cell + " " * (width - _width(cell)) for cell, width in zip(first, self._widths, strict=True)
            ]
            line = _GAP.join(
                [*padded, f"{last[: room - 3]}..." if room and len(last) > room else last]
            ).rstrip()
            lines.append(click.style(line, fg=row.colour) if self._colour and row.colour else line)
        return lines


@functools.lru_cache(maxsize=4096)
def _width(cell: str) -> int:
    if cell.isascii() or max(cell) < "\u2e80":  # the wide scripts begin there
        return len(cell)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in cell)
