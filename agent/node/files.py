"""Writes, locks and checks the files that the agent shares with other processes on the node."""

import fcntl
import logging
import os
import pathlib
import threading
from typing import BinaryIO

from agent.model import container_edits

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    draft = path.with_suffix(".new")
    draft.write_bytes(content)
    draft.replace(path)


def wait_for_lock(path: pathlib.Path, stopped: threading.Event, component: str) -> BinaryIO:
    """Closing the result frees the lock. If `stopped` is set first, the result is not locked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    if not _try_lock(file):
        log.warning("another %s holds %s; waiting for it to end", component, path)
        while not (stopped.wait(_RETRY_SECONDS) or _try_lock(file)):
            pass
    return file


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def can_open_driver(root: pathlib.Path) -> bool:
    """Where NVIDIA's runtime is in mode `legacy`, `systemctl daemon-reload` takes the devices away."""
    return os.access(root / container_edits.CONTROL[1:], os.R_OK | os.W_OK)
