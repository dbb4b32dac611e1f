"""The files through which the agent and the MPS pod talk. Either may be some releases older than the other.

    lock          held by the MPS pod for as long as it runs
    shm/          the /dev/shm of the daemons and their clients
    UUID/needed   the agent's request for a daemon on that card
    UUID/status   the MPS pod's answer
    UUID/pipe/    the daemon's sockets; of a card's files, containers get only this

Release 0.1.0 ran the daemons in the agent and wrote no request, so the MPS pod leaves its daemons alone.
"""

import contextlib
import fcntl
import os
import pathlib

import msgspec

LOCK = "lock"
SHM = "shm"
NEEDED = "needed"
STATUS = "status"

_LABEL = "security.selinux"
_FOR_CONTAINERS = b"system_u:object_r:container_file_t:s0"


class Status(msgspec.Struct, frozen=True):
    daemon: str = ""  # its identity, once it has answered
    answering: bool = False
    problem: str = ""  # with the fix
    failing: bool = False  # so often that no container should wait for it


def status(home: pathlib.Path) -> Status:
    try:
        return msgspec.json.decode((home / STATUS).read_bytes(), type=Status)
    except (OSError, msgspec.DecodeError):
        return Status()


def cards_with(directory: pathlib.Path, name: str) -> set[str]:
    """The UUIDs of the cards that have this file."""
    with contextlib.suppress(OSError):
        return {home.name for home in directory.iterdir() if home.name != SHM and exists(home / name)}
    return set()


def exists(path: pathlib.Path) -> bool:
    return os.access(path, os.F_OK)


def pod_runs(directory: pathlib.Path) -> bool:
    try:
        with (directory / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def open_to_containers(directory: pathlib.Path) -> None:
    """Under SELinux a client that cannot reach the pipe runs uncapped, so a failure here is an OSError."""
    try:
        label = os.getxattr(directory.parent, _LABEL)
    except OSError:
        return
    if b":" in label:  # a kernel with no policy loaded says `unlabeled`
        os.setxattr(directory, _LABEL, _FOR_CONTAINERS)
