"""Allows and denies devices on cgroup v2, where every attached program must agree.

One more program could only restrict, so each is swapped for a copy that begins with our prefix.
"""

import contextlib
import os
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from agent.attach import bpf, bpf_allow
from agent.cgroup import cgroup_tree
from agent.model.devices import DeviceError

_SYSTEMD = b"sd_devices"  # it keeps one program of this name for each unit


class _Attached(NamedTuple):
    path: Path
    group: int
    flags: int
    descriptor: int
    name: bytes
    ours: bool
    allowed: frozenset[tuple[int, int]]  # by our prefix
    original: bytes


def grant(group: Path, numbers: Set[tuple[int, int]]) -> None:
    """All programs change, or none."""
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
        lacking = [program for program in _programs(group, opened) if not numbers <= program.allowed]
        copies = [_copy(program, program.allowed | numbers, opened) for program in lacking]
        for program, copy in zip(lacking, copies, strict=True):
            _swap(program, copy)
            undo.callback(bpf.attach, program.group, program.descriptor, program.flags, copy)
        undo.pop_all()
    if lacking:
        _drop_stale(group)


def revoke(group: Path, numbers: Set[tuple[int, int]]) -> None:
    """What the runtime's own program allows stays allowed."""
    with contextlib.ExitStack() as opened:
        for program in _programs(group, opened):
            if program.allowed & numbers:
                _swap(program, _copy(program, program.allowed - numbers, opened))
    _drop_stale(group)


def _drop_stale(group: Path) -> None:
    """On a reload systemd attaches a new program, and cannot detach the old one, which we replaced."""
    with contextlib.ExitStack() as opened:
        programs = list(_programs(group, opened))
        for index, program in enumerate(programs):
            if program.ours and any(_supersedes(later, program) for later in programs[index + 1 :]):
                with contextlib.suppress(FileNotFoundError):
                    bpf.detach(program.group, program.descriptor)


def _supersedes(later: _Attached, ours: _Attached) -> bool:
    same_source = later.original == ours.original or later.name == ours.name == _SYSTEMD
    return later.group == ours.group and same_source and later.allowed <= ours.allowed


def _programs(top: Path, opened: contextlib.ExitStack) -> Iterator[_Attached]:
    for path in cgroup_tree.subtree(top):
        try:
            yield from _programs_of(path, opened)
        except OSError as error:
            if path.exists():
                raise DeviceError(
                    f"cannot read the device programs of {path}: {error.strerror}. "
                    "The agent must be privileged"
                ) from error


def _programs_of(path: Path, opened: contextlib.ExitStack) -> Iterator[_Attached]:
    with contextlib.ExitStack() as brief:  # a container may have many groups without a program
        group = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        brief.callback(os.close, group)
        flags, ids = bpf.attached(group)
        if ids:
            opened.push(brief.pop_all())
    for program_id in ids:
        try:
            descriptor = bpf.open_program(program_id)
        except FileNotFoundError:  # detached meanwhile
            continue
        opened.callback(os.close, descriptor)
        name, code = bpf.read(descriptor)
        allowed, original = bpf_allow.split(code)
        yield _Attached(path, group, flags, descriptor, name, original != code, allowed, original)


def _copy(program: _Attached, allowed: Set[tuple[int, int]], opened: contextlib.ExitStack) -> int:
    if not bpf_allow.can_copy(program.original):
        raise DeviceError(
            f"cannot copy a device program of {program.path}: it uses maps or calls, "
            "or the kernel hides it, as it does with net.core.bpf_jit_harden=2"
        )
    try:
        copy = bpf.load(bpf.Program(program.name, bpf_allow.join(allowed, program.original)))
    except OSError as error:
        raise DeviceError(
            f"the kernel refuses a copy of a device program of {program.path}: {error.strerror}"
        ) from error
    opened.callback(os.close, copy)
    if bpf_allow.split(bpf.read(copy).code)[0] != allowed:  # such a grant could never be found and revoked
        raise DeviceError(
            f"the kernel rewrites our copy of a device program of {program.path}, "
            "as it does with net.core.bpf_jit_harden=2"
        )
    return copy


def _swap(program: _Attached, copy: int) -> None:
    try:
        bpf.attach(program.group, copy, program.flags, program.descriptor)
    except OSError as error:
        raise DeviceError(
            f"cannot replace a device program of {program.path}: {error.strerror}. "
            "That takes Linux 5.6, and a program that is not held by a BPF link"
        ) from error
