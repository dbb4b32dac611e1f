"""Builds the eBPF instructions that go before a runtime's device program, to allow our devices.

Jumps are relative, and register 1 (the request) is left alone, so what follows runs as it did.
"""

import struct
from collections.abc import Set

_INSTRUCTION = struct.Struct("<BBhi")  # operation, source and target register, offset, constant
_LOAD, _AND, _SKIP_UNLESS, _SET, _EXIT, _CALL, _WIDE = 0x61, 0x57, 0x55, 0xB7, 0x95, 0x85, 0x18
_LAST_REGISTER = 10
_CHARACTER = 2
_KIND_AND_MKNOD = 0x1FFFF  # of the request's first word; reading and writing are higher bits
_MARK = _INSTRUCTION.pack(_SET, 0, 0, int.from_bytes(b"gpus", "little"))


def join(numbers: Set[tuple[int, int]], original: bytes) -> bytes:
    """With no numbers the mark still goes in, so that the copy is known as ours."""
    return _MARK + b"".join(_allow(*number) for number in sorted(numbers)) + _MARK + original


def split(code: bytes) -> tuple[frozenset[tuple[int, int]], bytes]:
    """What our prefix allows, and the rest. The rest is all of it if the program is not ours."""
    size = len(_allow(0, 0))
    numbers = set()
    at = len(_MARK)
    while code.startswith(_MARK) and not code.startswith(_MARK, at) and at + size <= len(code):
        constants = [fields[3] for fields in _INSTRUCTION.iter_unpack(code[at : at + size])]
        numbers.add((constants[4], constants[6]))
        at += size
    ours = join(numbers, b"")
    return (frozenset(numbers), code[len(ours) :]) if code.startswith(ours) else (frozenset(), code)


def can_copy(code: bytes) -> bool:
    """Calls, maps and blinded constants are rewritten on loading, so a copy would mean something else."""
    return bool(code) and not any(
        operation == _CALL
        or (operation == _WIDE and registers >> 4)
        or max(registers >> 4, registers & 15) > _LAST_REGISTER
        for operation, registers, _, _ in _INSTRUCTION.iter_unpack(code)
    )


def _allow(major: int, minor: int) -> bytes:
    # Each test loads afresh. The verifier cuts branches that it can foresee, and `split` needs them all.
    steps = (
        (_LOAD, 0x12, 0, 0),
        (_AND, 2, 0, _KIND_AND_MKNOD),
        (_SKIP_UNLESS, 2, 6, _CHARACTER),
        (_LOAD, 0x12, 4, 0),
        (_SKIP_UNLESS, 2, 4, major),
        (_LOAD, 0x12, 8, 0),
        (_SKIP_UNLESS, 2, 2, minor),
        (_SET, 0, 0, 1),
        (_EXIT, 0, 0, 0),
    )
    return b"".join(_INSTRUCTION.pack(*step) for step in steps)
