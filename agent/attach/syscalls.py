"""Makes the system calls that Python lacks, by number, since not every C library has them either."""

import ctypes
import errno
import os
import platform
import stat
import struct

_NUMBERS = {
    "x86_64": {"bpf": 321, "kcmp": 312, "statx": 332},
    "aarch64": {"bpf": 280, "kcmp": 272, "statx": 291},
}.get(platform.machine(), {})
_WORKING_DIRECTORY = -100
_DONT_SYNC = 0x4000
_TYPE = 1
_FILES = 2
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char]) -> int:
    if name not in _NUMBERS:
        raise OSError(errno.ENOSYS, f"{name} is not known on {platform.machine()}")
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in (_NUMBERS[name], *arguments))
    result: int = _libc.syscall(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def character_device(path: str) -> tuple[int, int] | None:
    """Its major and minor, if it is one. Unlike stat, this never waits for a FUSE or NFS server."""
    answer = ctypes.create_string_buffer(256)
    call("statx", _WORKING_DIRECTORY, os.fsencode(path), _DONT_SYNC, _TYPE, answer)
    mode, major, minor = struct.unpack_from("=28xH98xII", answer.raw)
    return (major, minor) if stat.S_ISCHR(mode) else None


def share_descriptors(thread: int, other: int) -> bool:
    """False also where the kernel will not say."""
    try:
        return call("kcmp", thread, other, _FILES, 0, 0) == 0
    except OSError:
        return False
