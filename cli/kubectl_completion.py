"""`kubectl_complete-gpuslice`: kubectl passes the words so far, and reads choices and then a directive."""

import sys
from collections.abc import Sequence

from click import shell_completion

from cli import main as cli_main
from cli.printers import text

_FILES, _NO_FILES = ":0", ":4"


def answer(words: Sequence[str]) -> list[str]:
    *before, last = words or [""]
    completer = shell_completion.ShellComplete(cli_main.main, {}, "gpuslice", "")
    items = completer.get_completions(before, last)
    if any(item.type != "plain" for item in items):
        return [_FILES]
    choices = (f"{item.value}\t{text.plain(item.help or '')}".rstrip() for item in items)
    return [*choices, _NO_FILES]


def main() -> None:
    print(*answer(sys.argv[1:]), sep="\n")
