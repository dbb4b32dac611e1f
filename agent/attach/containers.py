"""Adds devices to a running container or removes them, and finds the processes that use them."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterator
from pathlib import Path

from agent.attach import cgroup_v1, cgroup_v2, device_nodes, processes
from agent.cgroup import cgroup_tree
from agent.model.devices import Device, DeviceError
from gpuslice.api import records


class Container:
    def __init__(self, group: Path, unified: bool) -> None:
        self.group = group
        self._rules = cgroup_v2 if unified else cgroup_v1

    def match(self, wanted: Collection[Device], unwanted: Collection[Device]) -> None:
        """Give it the nodes and rules of `wanted`, and take those of `unwanted`. A number in both stays.

        The rule is what guards a device, so it is the first to go and the last to come.
        """
        for device in (*wanted, *unwanted):
            if "/" in device.name or device.name in ("", ".", ".."):
                raise DeviceError(f"{device.name!r} is not a name in /dev")
        with _explained("change the container's devices"):
            self._rules.revoke(self.group, _numbers(unwanted) - _numbers(wanted))
            with self._first_process() as process, contextlib.ExitStack() as undo:
                if process is None:
                    if wanted:
                        raise DeviceError("the container has ended")
                    return
                device_nodes.remove(process, [device for device in unwanted if device not in wanted])
                if wanted:
                    device_nodes.make(process, wanted, undo)
                    self._rules.grant(self.group, _numbers(wanted))
                undo.pop_all()

    def users(self, devices: Collection[Device], also: Collection[int] = ()) -> list[records.User]:
        """Its processes that have one of `devices` open or mapped, or whose PID on the node is in `also`."""
        with _explained("list the container's processes"):
            pids = cgroup_tree.pids(self.group)
            using = [pid for pid in sorted(pids) if _uses(pid, devices, also)]
            if not using:
                return []
            depth = next(filter(None, map(processes.numbering, processes.oldest_first(pids))), [])
            return [user for pid in using if (user := processes.describe(pid, len(depth)))]

    def end(self, devices: Collection[Device], also: Collection[int] = ()) -> None:
        """Kill the processes that `users` lists. It does not wait for them."""
        with _explained("end the container's processes"):
            for pid in cgroup_tree.pids(self.group):
                with contextlib.suppress(ProcessLookupError):
                    handle = os.pidfd_open(pid)
                    try:
                        # If the PID passes to another process from here on, the signal reaches nobody.
                        if _uses(pid, devices, also) and pid in cgroup_tree.pids(self.group):
                            signal.pidfd_send_signal(handle, signal.SIGKILL)
                    finally:
                        os.close(handle)

    @contextlib.contextmanager
    def _first_process(self) -> Iterator[int | None]:
        """An open /proc/PID. The oldest, since later processes may have moved to a root of their own."""
        for pid in processes.oldest_first(cgroup_tree.pids(self.group)):
            for thread in processes.threads(pid):
                with contextlib.ExitStack() as opened:
                    try:
                        process = os.open(f"/proc/{pid}/task/{thread}", os.O_RDONLY | os.O_DIRECTORY)
                        opened.callback(os.close, process)
                        os.readlink("root", dir_fd=process)
                    except (FileNotFoundError, ProcessLookupError):
                        continue
                    if pid in cgroup_tree.pids(self.group):  # unlike a PID, the directory is not reused
                        yield process
                        return
        yield None


class Containers:
    """Finds the node's containers. `cgroup_root` is its /sys/fs/cgroup."""

    def __init__(self, cgroup_root: Path) -> None:
        self._unified = (cgroup_root / "cgroup.controllers").exists()
        self._top = cgroup_root if self._unified else cgroup_root / "devices"
        self._known: dict[tuple[str, str], Container] = {}

    def find(self, container_id: str, pod_uid: str) -> Container | None:
        """None if no process runs in it. The ID may have the runtime before it, as in a pod's status."""
        key = (container_id.rpartition("://")[2], pod_uid)
        with _explained("find the container"):
            if (known := self._known.get(key)) and cgroup_tree.pids(known.group):
                return known
            self._known = {
                other: kept for other, kept in self._known.items() if other != key and kept.group.exists()
            }
            if not self._top.is_dir():  # or else every container would seem to have closed its cards
                raise DeviceError(f"the node's cgroups are not mounted at {self._top}")
            if group := cgroup_tree.locate(self._top, *key):
                self._known[key] = Container(group, self._unified)
            return self._known.get(key)


def _uses(pid: int, devices: Collection[Device], also: Collection[int]) -> bool:
    return pid in also or processes.holds(pid, _numbers(devices))


def _numbers(devices: Collection[Device]) -> frozenset[tuple[int, int]]:
    return frozenset((device.major, device.minor) for device in devices)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(f"cannot {action}: {error}") from error
