"""The device nodes of simulated cards.

Each is a virtual console that nobody uses. Those open for real, do nothing, and are denied to a
container until its runtime allows them, as a card is.
"""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

MAJOR = 4
SHARED = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
MINORS = range(44)  # The N of /dev/nvidiaN. This leaves the first thirteen consoles to people.
MIG_RIGHTS = ("nvidia-caps/nvidia-cap1", "nvidia-caps/nvidia-cap2")  # Only for the Operator's own pods.
_LAST_CONSOLE = 63


def card(minor: int) -> str:
    return f"nvidia{minor}"


CONSOLES = {
    name: _LAST_CONSOLE - place for place, name in enumerate([*SHARED, *map(card, MINORS), *MIG_RIGHTS])
}


def are_available() -> bool:
    return all(Path(f"/sys/dev/char/{MAJOR}:{console}").exists() for console in CONSOLES.values())


def make(directory: Path, minors: Iterable[int]) -> None:
    for name in (*SHARED, *MIG_RIGHTS, *map(card, minors)):
        if not (node := directory / name).exists():
            node.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(node, stat.S_IFCHR, os.makedev(MAJOR, CONSOLES[name]))
            node.chmod(0o666)
