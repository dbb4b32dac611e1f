"""Makes and removes device nodes in a container's /dev, where nothing can be trusted.

Every step is relative to an open directory, and none follows a link.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from agent.model.devices import Device, DeviceError

_MODE = 0o666


def make(process: int, devices: Collection[Device], undo: contextlib.ExitStack) -> None:
    """`process` is an open /proc/PID. The removal of each new node is left with `undo`."""
    with _dev(process) as dev:
        if dev is None:
            raise DeviceError("the container's /dev is missing, or is not a directory")
        lacking = [device for device in devices if not _is_ready(dev, device)]
        if lacking and not _is_its_own(process, dev):
            raise DeviceError("the container's /dev is not a tmpfs of its own; mount no volume there")
        if os.fstatvfs(dev).f_flag & os.ST_NODEV:
            raise DeviceError("the container's /dev is mounted nodev, so no device in it can be opened")
        for device in lacking:
            with contextlib.suppress(FileExistsError):
                os.mknod(device.name, stat.S_IFCHR | _MODE, _number(device), dir_fd=dev)
                undo.callback(remove, process, [device])
            _open_to_all(dev, device)


def remove(process: int, devices: Collection[Device]) -> None:
    """Leaves what cannot be ours: other files, nodes mounted there, and all of a /dev that is shared."""
    with _dev(process) as dev:
        if dev is None:
            return
        present = [node for node in devices if (found := _look(dev, node)) and _is_ours(dev, found, node)]
        if present and _is_its_own(process, dev):
            for device in present:
                # A swap just now costs the container only a name in its own /dev.
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    os.unlink(device.name, dir_fd=dev)


@contextlib.contextmanager
def _dev(process: int) -> Iterator[int | None]:
    with contextlib.ExitStack() as opened:
        root = os.open("root", os.O_PATH | os.O_DIRECTORY, dir_fd=process)
        opened.callback(os.close, root)
        dev = None
        try:
            dev = os.open("dev", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=root)
            opened.callback(os.close, dev)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
        yield dev


def _is_its_own(process: int, dev: int) -> bool:
    """statfs would not do: it calls devtmpfs a tmpfs, and the node's /dev may really be one."""
    mount_id = re.findall(rb"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{dev}").read_bytes())[0]
    for fields in _mounts(f"/proc/self/fd/{process}"):
        if fields[0] == mount_id:
            whole_tmpfs = fields[3:5] == [b"/", b"/dev"] and fields[fields.index(b"-") + 1] == b"tmpfs"
            elsewhere = {mount[2] for owner in ("/proc/1", "/proc/self") for mount in _mounts(owner)}
            return whole_tmpfs and fields[2] not in elsewhere
    return False


def _mounts(process: str) -> list[list[bytes]]:
    return [line.split(b" ") for line in Path(process, "mountinfo").read_bytes().split(b"\n") if line]


def _is_ready(dev: int, device: Device) -> bool:
    found = _look(dev, device)
    if found is None:
        return False
    if not _is_device(found, device):
        raise _in_the_way(device)
    # A node that the runtime mounted there is the host's, and keeps its mode.
    return stat.S_IMODE(found.st_mode) == _MODE or not _is_ours(dev, found, device)


def _open_to_all(dev: int, device: Device) -> None:
    """The umask cuts mknod's mode, and other threads depend on it."""
    node = os.open(device.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=dev)
    try:
        if not _is_ours(dev, os.fstat(node), device):
            raise _in_the_way(device)
        Path(f"/proc/self/fd/{node}").chmod(_MODE)  # fchmod refuses O_PATH; this is the very same inode
    finally:
        os.close(node)


def _look(dev: int, device: Device) -> os.stat_result | None:
    try:
        return os.stat(device.name, dir_fd=dev, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _is_ours(dev: int, found: os.stat_result, device: Device) -> bool:
    return _is_device(found, device) and found.st_dev == os.fstat(dev).st_dev


def _is_device(found: os.stat_result, device: Device) -> bool:
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == _number(device)


def _number(device: Device) -> int:
    return os.makedev(device.major, device.minor)


def _in_the_way(device: Device) -> DeviceError:
    return DeviceError(f"/dev/{device.name} in the container is something else; remove it")
