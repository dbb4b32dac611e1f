"""Measures the use of simulated cards. A process uses one for as long as its command line says so.

Any process can read another's command line, so this needs no right beyond seeing the node's processes.
"""

import os
import pathlib
import re
from collections.abc import Sequence

from agent.cgroup import cgroup_paths
from agent.model import cards

MARK = "simulated-gpu-use"  # as an argument, followed by a card's UUID, MiB and a percent of compute

_USE = re.compile(rb"\0%b\0([\w.-]+)\0(\d{1,9})\0(\d{1,3})\0\Z" % MARK.encode())


class Meter:
    def __init__(self, proc: pathlib.Path = cgroup_paths.PROC) -> None:
        self._proc = proc

    def processes(self, uuids: Sequence[str]) -> dict[str, list[cards.Process]]:
        found: dict[str, list[cards.Process]] = {uuid: [] for uuid in uuids}
        for pid in filter(str.isdecimal, os.listdir(self._proc)):  # noqa: PTH208 - a Path is slow here
            use = _USE.search(cgroup_paths.read(int(pid), "cmdline", self._proc) or b"")
            if use and (uuid := use[1].decode()) in found:
                found[uuid].append(cards.Process(int(pid), int(use[2]), int(use[3])))
        return found
