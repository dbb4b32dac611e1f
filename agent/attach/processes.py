"""Reads a container's processes from /proc. Any of them may end at any moment."""

import contextlib
import os
import re
from collections.abc import Iterator, Set

from agent.attach import syscalls
from agent.cgroup import cgroup_paths
from gpuslice.api import records

_ENDED = (FileNotFoundError, ProcessLookupError)


def oldest_first(pids: Set[int]) -> list[int]:
    started = [(int(start), pid) for pid in pids if (start := cgroup_paths.state_and_start(pid)[1])]
    return [pid for _, pid in sorted(started)]


def threads(pid: int) -> list[int]:
    """The first may have exited while the others go on."""
    return [int(name) for name in _names(f"/proc/{pid}/task")]


def numbering(pid: int) -> list[int]:
    """Its PID in each of its namespaces, outermost first."""
    found = re.search(rb"^NSpid:(.*)$", cgroup_paths.read(pid, "status") or b"", re.MULTILINE)
    return [int(number) for number in found[1].split()] if found else []


def describe(pid: int, depth: int) -> records.User | None:
    """`depth` is that of the container's PID namespace: the process may be in one further down."""
    numbers, name = numbering(pid)[: depth or None], cgroup_paths.read(pid, "comm")
    if not numbers or name is None:
        return None
    printable = re.sub(rb"[^ -~]", b"?", name.removesuffix(b"\n")).decode()
    return records.User(numbers[-1], printable or "?")


def holds(pid: int, numbers: Set[tuple[int, int]]) -> bool:
    """Whether it has one of these character devices open or mapped."""
    if not numbers:
        return False
    tables: list[int] = []  # a thread can have descriptors of its own
    for thread in threads(pid):
        if not any(syscalls.share_descriptors(thread, other) for other in tables):
            tables.append(thread)
    return any(_has_open(thread, numbers) or _has_mapped(thread, numbers) for thread in tables)


def _has_open(thread: int, numbers: Set[tuple[int, int]]) -> bool:
    for name in _names(f"/proc/{thread}/fd"):
        if _device(f"/proc/{thread}/fd/{name}") in numbers:
            flags = re.search(rb"flags:\s*(\d+)", cgroup_paths.read(thread, f"fdinfo/{name}") or b"")
            if flags and not int(flags[1], 8) & os.O_PATH:  # that only names the node
                return True
    return False


def _has_mapped(thread: int, numbers: Set[tuple[int, int]]) -> bool:
    return any(_device(f"/proc/{thread}/map_files/{span}") in numbers for span in _mapped_files(thread))


def _mapped_files(thread: int) -> Iterator[str]:
    """One range of addresses for each file."""
    seen = {(b"00:00", b"0")}
    for line in (cgroup_paths.read(thread, "maps") or b"").split(b"\n")[:-1]:
        span, _, _, filesystem, inode = line.split(maxsplit=5)[:5]
        if (filesystem, inode) not in seen:
            seen.add((filesystem, inode))
            yield "-".join(f"{int(address, 16):x}" for address in span.split(b"-"))


def _device(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):  # closed meanwhile, or on a file system that is broken
        return syscalls.character_device(path)
    return None


def _names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)  # noqa: PTH208 - a Path is slow here
    except _ENDED:
        return []
