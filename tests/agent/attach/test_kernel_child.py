"""The process of a stand-in container. It holds no tests: it runs the lines of Python that they send."""

import ctypes
import errno
import mmap
import os
import stat
import sys
from pathlib import Path

from deploy.local.sandbox import linux

libc = ctypes.CDLL(None, use_errno=True)


def enter(root: Path, shared_dev: str) -> None:
    """Take a root with nothing but a /dev, in a mount namespace of our own."""
    linux.unshare(linux.NEW_MOUNTS)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    linux.mount("tmpfs", root, "tmpfs")
    (root / "dev").mkdir()
    if shared_dev:
        linux.mount(shared_dev, root / "dev", flags=linux.BIND)
    else:
        linux.mount("tmpfs", root / "dev", "tmpfs")
    os.chroot(root)
    os.chdir("/")


def node(path: str, major: int, minor: int) -> None:
    os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(major, minor))


def map_only(path: str) -> None:
    """Python's mmap would keep a descriptor."""
    descriptor = os.open(path, os.O_RDONLY)
    size, offset = ctypes.c_size_t(mmap.PAGESIZE), ctypes.c_long(0)
    assert libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, offset) != -1
    os.close(descriptor)


def main() -> None:
    import threading  # nothing can be imported from the new root

    names = {**globals(), "threading": threading}
    for line in sys.stdin:
        try:
            exec(line, names)
            print("ok", flush=True)
        except OSError as error:
            print(errno.errorcode[error.errno or 0], flush=True)


if __name__ == "__main__":
    main()
