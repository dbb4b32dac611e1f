"""Reads, loads and attaches the eBPF programs that are the device rules of cgroup v2."""

import ctypes
import struct
from typing import NamedTuple

from agent.attach import syscalls

OVERRIDE = 1
MULTI = 2

_REPLACE = 4
_LOAD, _ATTACH, _DETACH, _OPEN, _INFO, _QUERY = 5, 8, 9, 13, 15, 16
_PROGRAM_TYPE = 15  # BPF_PROG_TYPE_CGROUP_DEVICE
_ATTACH_TYPE = 6  # BPF_CGROUP_DEVICE
_MOST_PROGRAMS = 64  # in one group: the kernel's limit
_INFO_LAYOUT = struct.Struct("=20xI8xQ24x16s")  # of bpf_prog_info: the code's size and address, and the name


class Program(NamedTuple):
    name: bytes
    code: bytes  # as the verifier left it; empty if the kernel hides it


def attached(group: int) -> tuple[int, list[int]]:
    """The flags of a group's own programs, and their IDs, oldest first."""
    ids = (ctypes.c_uint32 * _MOST_PROGRAMS)()
    # Newer kernels answer in fields beyond the ones that we use.
    request = _buffer("=II8xQI36x", group, _ATTACH_TYPE, ctypes.addressof(ids), len(ids))
    _call(_QUERY, request)
    flags, count = struct.unpack_from("=12xI8xI", request.raw)
    return flags, list(ids[:count])


def open_program(program_id: int) -> int:
    return _call(_OPEN, _buffer("=I8x", program_id))


def read(program: int) -> Program:
    size, _, name = _info(program, 0, 0)
    code = ctypes.create_string_buffer(size)
    shown, address, _ = _info(program, size, ctypes.addressof(code))
    return Program(name.rstrip(b"\0"), code.raw if shown and address else b"")


def load(program: Program) -> int:
    code = ctypes.create_string_buffer(program.code, len(program.code))
    terms = ctypes.create_string_buffer(b"Apache")  # matters only to programs that call helpers
    fields = (_PROGRAM_TYPE, len(code) // 8, ctypes.addressof(code), ctypes.addressof(terms), program.name)
    return _call(_LOAD, _buffer("=IIQQ24x16s", *fields))


def attach(group: int, program: int, flags: int, replacing: int | None = None) -> None:
    """A swap is atomic. Without MULTI a group has one program, and attaching always replaces it."""
    swap = (flags | _REPLACE, replacing) if flags & MULTI and replacing is not None else (flags, 0)
    _call(_ATTACH, _buffer("=5I", group, program, _ATTACH_TYPE, *swap))


def detach(group: int, program: int) -> None:
    _call(_DETACH, _buffer("=3I", group, program, _ATTACH_TYPE))


def _info(program: int, size: int, address: int) -> tuple[int, int, bytes]:
    info = _buffer(_INFO_LAYOUT.format, size, address, b"")
    _call(_INFO, _buffer("=IIQ", program, len(info), ctypes.addressof(info)))
    size, address, name = _INFO_LAYOUT.unpack(info.raw)
    return size, address, name


def _buffer(layout: str, *fields: int | bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *fields), struct.calcsize(layout))


def _call(command: int, request: ctypes.Array[ctypes.c_char]) -> int:
    return syscalls.call("bpf", command, request, len(request))
