"""Puts a choice on standard output, once or at each change, and remarks on standard error."""

import json
import os
import shutil
import sys
from collections.abc import Sequence

import click
import msgspec

from cli.get import filters
from cli.printers import cells, table, text

_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Printer:
    def __init__(
        self, output: str | None, *, headers: bool, namespaces: bool, watch: bool, empty: str
    ) -> None:
        self._output, self._headers, self._watch, self._empty = output, headers, watch, empty
        self._terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        marks = cells.BLOCKS if _encodable(cells.BLOCKS) == cells.BLOCKS else cells.ASCII
        self._look = cells.Look(output == "wide", marks, namespaces, totals=headers)
        self._layout = table.Layout(colour=self._terminal and not os.environ.get("NO_COLOR"))
        self._remarks: Sequence[str] = ()
        self._document = ""
        self._printed: dict[tuple[str, ...], table.Row] | None = None

    def show(self, choice: filters.Choice, missing: Sequence[str]) -> bool:
        """Returns whether there was anything to show."""
        remarks = [f"Warning: {text.plain(problem)}" for problem in missing]
        if self._output in ("json", "yaml"):
            self._show_document(choice, missing)
            self._remark(remarks)
            return bool(choice.items)
        made = choice.table(self._look)
        if not made.rows and choice.known and not choice.absent:
            remarks += [self._empty, *made.footer[1:]]
        if self._watch and self._terminal:
            self._redraw(made, remarks)
        else:
            _write(self._changes(made) if self._watch else self._whole(made))
            self._remark(remarks)
        return bool(made.rows)

    def _remark(self, remarks: Sequence[str]) -> None:
        for remark in remarks:
            if remark not in self._remarks:
                click.echo(remark, err=True)
        self._remarks = remarks

    def _show_document(self, choice: filters.Choice, missing: Sequence[str]) -> None:
        content = msgspec.to_builtins({"items": choice.items, "missing": missing})
        if self._output == "json":
            document = json.dumps(content, indent=2)  # escapes all but printable ASCII
        else:
            import yaml

            dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
            document = yaml.dump(content, Dumper=dumper, sort_keys=False, explicit_start=self._watch).rstrip()
        if document != self._document:
            _write([document])
        self._document = document

    def _whole(self, made: table.Table) -> list[str]:
        if not made.rows:
            return []
        columns = shutil.get_terminal_size().columns if self._terminal and not self._look.wide else None
        if not self._headers:
            return self._layout.lines(made.rows, columns)
        lines = self._layout.lines([table.Row((), made.header), *made.rows], columns)
        return [*lines, "", *made.footer] if made.footer else lines

    def _redraw(self, made: table.Table, remarks: Sequence[str]) -> None:
        lines, height = self._whole(made), shutil.get_terminal_size().lines - 1
        kept = len(made.footer) if self._headers else 0
        if len(lines) + len(remarks) > height:
            room = max(height - len(remarks) - kept - 1, 1)
            hidden = len(made.rows) - room + self._headers
            lines = [
                *lines[:room],
                f"... and {hidden} more" if hidden > 0 else "",
                *lines[len(lines) - kept :],
            ]
        screen = "".join(f"{_CLEAR_LINE}{line}\n" for line in (*remarks, *lines))
        click.echo(_encodable(f"{_HOME}{_NO_WRAP}{screen}{_WRAP}{_CLEAR_BELOW}"), nl=False, color=True)

    def _changes(self, made: table.Table) -> list[str]:
        """The rows that are new, different or gone. A row's age alone is no difference."""
        if self._printed is None and not made.rows:
            return []
        header = [table.Row((), made.header)] if self._printed is None and self._headers else []
        before, self._printed = self._printed or {}, {row.key: row for row in made.rows}

        def lasting(row: table.Row) -> list[str]:
            return [
                cell
                for title, cell in zip(made.header, row.cells, strict=True)
                if title not in ("AGE", "IDLE")
            ]

        changed = [
            row for row in made.rows if row.key not in before or lasting(before[row.key]) != lasting(row)
        ]
        # A waiting pod's row gives way to those of its shares, whose keys begin with its own.
        going_on = self._printed.keys() | {key[:1] for key in self._printed}
        gone = [
            row._replace(cells=[*row.cells[:-1], "(gone)"])
            for key, row in before.items()
            if key not in going_on
        ]
        return self._layout.lines([*header, *gone, *changed])


def _encodable(line: str) -> str:
    encoding = sys.stdout.encoding or "ascii"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _write(lines: Sequence[str]) -> None:
    if lines:
        click.echo(_encodable("\n".join(lines)))
