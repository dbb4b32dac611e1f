"""The cluster's own cgroups. Inside its namespaces they are the root, so it can touch no others."""

import dataclasses
import errno
import os
import re
import time
from pathlib import Path, PurePosixPath

from deploy.local import messages

V2_CONTROLLERS = frozenset({"cpu", "memory", "pids"})
OUR_NAME = re.compile(r"gpuslice-\w{8}")
EMPTYING_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    controllers: str  # As /proc/self/cgroup has them: "cpu,cpuacct", "name=systemd", or "" for v2.
    parent: Path  # Where the cluster's group goes.


def discover() -> list[Hierarchy]:
    return hierarchies(Path("/proc/self/cgroup").read_text(), Path("/proc/self/mountinfo").read_text())


def hierarchies(membership: str, mountinfo: str) -> list[Hierarchy]:
    """Choose a parent in each hierarchy, as near to the caller as can be, so its limits still bind."""
    found = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if place := _locate(controllers, PurePosixPath(path), mountinfo):
            found[controllers] = place
    if any("memory" in controllers.split(",") for controllers in found):
        return [Hierarchy(controllers, own) for controllers, (_, own) in found.items() if controllers]
    if "" not in found:
        raise messages.Unavailable("no cgroup file system with a memory controller is mounted")
    return [Hierarchy("", _delegating_ancestor(*found[""]))]


def _locate(controllers: str, path: PurePosixPath, mountinfo: str) -> tuple[Path, Path] | None:
    """Return a hierarchy's mount point, and the directory of `path` below it."""
    for line in mountinfo.splitlines():
        mount, _, source = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, options = source.split()[0], source.split()[-1].split(",")
        is_v1_match = kind == "cgroup" and set(controllers.split(",")) <= set(options)
        if (is_v1_match if controllers else kind == "cgroup2") and path.is_relative_to(root):
            return Path(point), Path(point) / path.relative_to(root)
    return None


def _delegating_ancestor(top: Path, own: Path) -> Path:
    # On v2 a group that holds processes, as the caller's does, cannot give controllers to a child.
    for group in (own, *own.parents):
        if group.is_relative_to(top):
            enabled = (group / "cgroup.subtree_control").read_text().split()
            if V2_CONTROLLERS.issubset(enabled):
                return group
    raise messages.Unavailable(
        f"no cgroup at or above {own} has {', '.join(sorted(V2_CONTROLLERS))} in cgroup.subtree_control"
    )


def create(hierarchy: Hierarchy, name: str) -> Path:
    """Make a new group. It is an error if it exists, so a group that we remove is always ours."""
    group = hierarchy.parent / name
    group.mkdir()
    return group


def join(hierarchy: Hierarchy, name: str) -> None:
    group = hierarchy.parent / name
    if "cpuset" in hierarchy.controllers.split(","):
        for setting in ("cpuset.cpus", "cpuset.mems"):  # A v1 cpuset starts empty and takes no process.
            (group / setting).write_text((hierarchy.parent / setting).read_text())
    (group / "cgroup.procs").write_text("0")


def delegate(root: Path) -> None:
    """On v2, move this process into a leaf, so that the groups of containers can have controllers."""
    leaf = root / "daemons"
    leaf.mkdir()
    (leaf / "cgroup.procs").write_text("0")
    available = (root / "cgroup.controllers").read_text().split()
    (root / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def remove(group: Path) -> None:
    """Remove a group from `create` and all below it. Nothing is killed: a group in use stays."""
    if not OUR_NAME.fullmatch(group.name):
        raise messages.ClusterError(f"{group} is not a local cluster's cgroup, so it stays")
    deadline = time.monotonic() + EMPTYING_SECONDS
    while group.exists():
        try:
            for directory, _, _ in os.walk(group, topdown=False):
                Path(directory).rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
