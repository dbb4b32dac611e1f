"""Turns the first process of a new PID namespace into a machine of its own for the kubelet."""

import os
import shutil
import socket
import stat
from collections.abc import Sequence
from pathlib import Path

from deploy.local import layout, messages, programs
from deploy.local.sandbox import cgroups, linux

# The kubelet and containerd have paths below these built in.
PRIVATE_DIRECTORIES = (Path("/run"), Path("/var/lib"), Path("/var/log"))
# The node needs what the host has in these, but for the entries named here, which are its own.
SHADOWED_DIRECTORIES = {Path("/dev"): "nvidia*", Path("/etc"): "cdi", Path("/home"): "kubernetes"}
_MARK = Path("/run/gpuslice-local-node")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# No namespace covers these, and the kubelet overwrites any that differs from what it wants.
KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def enter(hierarchies: Sequence[cgroups.Hierarchy], group_name: str) -> None:
    if os.getpid() != 1:
        raise messages.ClusterError("only the first process of a new PID namespace may set up the node")
    for hierarchy in hierarchies:
        cgroups.join(hierarchy, group_name)
    linux.unshare(
        linux.NEW_MOUNTS | linux.NEW_CGROUPS | linux.NEW_HOSTNAME | linux.NEW_IPC | linux.NEW_NETWORK
    )
    # First of all, or the mounts below would reach the host.
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    socket.sethostname(layout.NODE)
    linux.mount("proc", "/proc", "proc")
    for directory in PRIVATE_DIRECTORIES:
        linux.mount("tmpfs", directory, "tmpfs", options="mode=755")
    for directory, own in SHADOWED_DIRECTORIES.items():
        _shadow(directory, own)
    _MARK.touch()
    _mount_cgroups(hierarchies)
    _mask_sysctls()
    # Volumes need shared mounts. They are shared anew, with no tie to the host.
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.SHARED)
    _set_up_network()


def is_inside() -> bool:
    return _MARK.exists()


def _shadow(directory: Path, own: str) -> None:
    """Cover the directory with a tmpfs of the same entries, so that a new entry never reaches the host."""
    draft = Path("/run/shadow")
    draft.mkdir()
    linux.mount("tmpfs", draft, "tmpfs", options="mode=755")
    for entry in set(directory.iterdir()) - set(directory.glob(own)):
        found, copy = entry.lstat(), draft / entry.name
        if stat.S_ISDIR(found.st_mode):
            copy.mkdir()
            linux.mount(entry, copy, flags=linux.BIND | linux.RECURSIVE)
        elif stat.S_ISLNK(found.st_mode):
            copy.symlink_to(entry.readlink())  # shutil refuses a link to a pipe, which /dev/stderr can be
        elif stat.S_ISREG(found.st_mode):
            shutil.copy(entry, copy)
        else:
            os.mknod(copy, found.st_mode, found.st_rdev)
            copy.chmod(stat.S_IMODE(found.st_mode))
    linux.mount(draft, directory, flags=linux.MOVE)
    draft.rmdir()


def _mount_cgroups(hierarchies: Sequence[cgroups.Hierarchy]) -> None:
    linux.detach(CGROUP_ROOT)
    linux.mount("sysfs", "/sys", "sysfs")
    if not hierarchies[0].controllers:
        linux.mount("cgroup2", CGROUP_ROOT, "cgroup2")
        cgroups.delegate(CGROUP_ROOT)
        return
    linux.mount("tmpfs", CGROUP_ROOT, "tmpfs", options="mode=755")
    for hierarchy in hierarchies:
        name = hierarchy.controllers.removeprefix("name=")
        options = name if name == hierarchy.controllers else f"none,{hierarchy.controllers}"
        (CGROUP_ROOT / name).mkdir()
        linux.mount("cgroup", CGROUP_ROOT / name, "cgroup", options=options)
        if "," in name:
            for controller in name.split(","):
                (CGROUP_ROOT / controller).symlink_to(name)


def _mask_sysctls() -> None:
    for name, value in KUBELET_SYSCTLS.items():
        setting, mask = Path("/proc/sys", name), Path("/run/sysctl", name)
        if setting.exists():
            mask.parent.mkdir(parents=True, exist_ok=True)
            mask.write_text(f"{value}\n")
            linux.mount(mask, setting, flags=linux.BIND)


def _set_up_network() -> None:
    # A bridge with no ports gives the node an address and a default route that lead nowhere.
    commands = f"""
        link set lo up
        link add name node0 up type bridge
        address add {layout.NODE_ADDRESS}/{"64 nodad" if layout.IPV6 else 24} dev node0
        address add {layout.API_SERVICE_ADDRESS} dev node0 {"nodad" * layout.IPV6}
        route add {layout.EVERYWHERE} dev node0
    """
    programs.run(["ip", "-batch", "-"], "ip could not set up the node's network", input=commands.strip())
