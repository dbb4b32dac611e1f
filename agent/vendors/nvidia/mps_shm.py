"""Mounts the /dev/shm of MPS on the node, with a size, so that no client can fill the node's /run."""

import ctypes
import logging
import os
import pathlib
import time

from agent.vendors.nvidia import mps_daemon, mps_files

log = logging.getLogger(__name__)

_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
_REMOUNT = 32
_PAUSE_SECONDS = 0.25


def mount(directory: pathlib.Path, size_mib: int) -> None:
    """One that is there is only resized: running containers have it mounted, and must go on sharing it."""
    shm = directory / mps_files.SHM
    if shm.is_mount():
        try:
            _mount(shm, _REMOUNT, f"size={size_mib}m")
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            log.warning("%s keeps its size (%s); check whether it holds over %d MiB", shm, reason, size_mib)
    else:
        _wait_for_older_agent(directory)
        shm.mkdir(parents=True, exist_ok=True)
        _mount(shm, 0, f"size={size_mib}m,mode=1777")
    mps_files.open_to_containers(shm)


def _wait_for_older_agent(directory: pathlib.Path) -> None:
    """Its daemons use the plain directory, which the mount would hide from their next clients."""

    def running() -> bool:
        uuids = mps_files.cards_with(directory, "pipe")
        return any(mps_daemon.Daemon(directory / uuid, uuid).alive for uuid in uuids)

    if running():
        log.info("an older agent still runs MPS daemons on this node; waiting for it to be replaced")
        while running():
            time.sleep(_PAUSE_SECONDS)


def _mount(path: pathlib.Path, flags: int, options: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    all_flags = ctypes.c_ulong(flags | _NOSUID_NODEV_NOEXEC)
    if libc.mount(b"shm", bytes(path), b"tmpfs", all_flags, options.encode()):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot mount {path}: {os.strerror(code)}; it takes a privileged container")
