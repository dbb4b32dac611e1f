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
    if any(each.type != "plain" for each in items):
        return [_FILES]
    choices = (f"{each.value}\t{text.plain(each.help or '')}".rstrip() for each in items)
    return [*choices, _NO_FILES]


def main() -> None:
    print(*answer(sys.argv[1:]), sep="\n")
