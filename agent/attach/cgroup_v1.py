"""Allows and denies devices on cgroup v1, where each group has a list."""

import errno
import os
from collections.abc import Set
from pathlib import Path

from agent.cgroup import cgroup_tree
from agent.model.devices import DeviceError

_EVERYTHING = "a"


def grant(group: Path, numbers: Set[tuple[int, int]]) -> None:
    for member, rules in _lists(group):  # parents first: a group can have only what its parent has
        for major, minor in sorted(numbers):
            covering = (f"{major}:{minor}", f"{major}:*", f"*:{minor}", "*:*")
            if not any({"r", "w"} <= set(rules.get(key, "")) for key in covering):
                _write(member / "devices.allow", f"c {major}:{minor} rw")


def revoke(group: Path, numbers: Set[tuple[int, int]]) -> None:
    for member, rules in _lists(group):
        for major, minor in sorted(numbers):
            if {"r", "w"} & set(rules.get(f"{major}:{minor}", "")):
                _write(member / "devices.deny", f"c {major}:{minor} rw")


def _lists(group: Path) -> list[tuple[Path, dict[str, str]]]:
    """Access to character devices, by `major:minor`. Nothing if the container may use every device."""
    found = []
    for member in cgroup_tree.subtree(group):
        try:
            rules = [line.split() for line in (member / "devices.list").read_text().splitlines()]
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENODEV):
                continue
            raise
        if any(kind == _EVERYTHING for kind, _, _ in rules):
            return []
        found.append((member, {key: access for kind, key, access in rules if kind == "c"}))
    return found


def _write(file: Path, rule: str) -> None:
    try:
        with os.fdopen(os.open(file, os.O_WRONLY), "wb", buffering=0) as opened:
            opened.write(rule.encode())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):  # the group has gone
            raise DeviceError(
                f"cannot write '{rule}' to {file}: {error.strerror}. The agent must be privileged, "
                "with the node's cgroups writable, and the groups above must allow the device"
            ) from error
