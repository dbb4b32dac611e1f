"""The system calls that Python 3.11 lacks."""

import ctypes
import os
from pathlib import Path

NEW_MOUNTS = 0x00020000
NEW_CGROUPS = 0x02000000
NEW_HOSTNAME = 0x04000000
NEW_IPC = 0x08000000
NEW_PIDS = 0x20000000
NEW_NETWORK = 0x40000000

BIND = 1 << 12
MOVE = 1 << 13
RECURSIVE = 1 << 14
PRIVATE = 1 << 18
SHARED = 1 << 20

_DETACH = 2
_SET_PARENT_DEATH_SIGNAL = 1
_libc = ctypes.CDLL(None, use_errno=True)


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mount {source} on {target}")


def detach(target: str | Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def signal_when_parent_ends(number: int) -> None:
    _check(_libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(number)), "prctl")


def _check(result: int, action: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{action}: {os.strerror(code)}")
